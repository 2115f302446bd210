#include "lib/base/thread_probe.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <string_view>
#include <thread>

namespace usmm::internal {

ThreadProbe ThreadProbe::OfThisThread() {
  ThreadProbe probe;
  probe.id_ = static_cast<int>(syscall(SYS_gettid));
  pthread_getcpuclockid(pthread_self(), &probe.clock_);
  return probe;
}

void ThreadProbe::AwaitBlocked(absl::FunctionRef<bool()> cancelled) const {
  constexpr std::chrono::microseconds kBetweenLooks(20);
  constexpr std::chrono::microseconds kSpinning(200);
  // A short sleep may be for a lock on the way. Without /proc, only the number of looks is left.
  constexpr int kLooksAsleep = 3;
  constexpr int kLooksUnknown = 200;

  if (cancelled()) return;
  const std::chrono::nanoseconds start = ProcessorTime();
  for (int looks = 0; ProcessorTime() - start < kSpinning;) {
    const State state = QueryState();
    looks = state == State::kRunnable ? 0 : looks + 1;
    if (looks >= (state == State::kAsleep ? kLooksAsleep : kLooksUnknown) || cancelled()) return;
    std::this_thread::sleep_for(kBetweenLooks);
  }
}

ThreadProbe::State ThreadProbe::QueryState() const {
  std::array<char, 64> text{};
  std::snprintf(text.data(), text.size(), "/proc/self/task/%d/stat", id_);
  const int file = open(text.data(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return State::kUnknown;
  const ssize_t length = read(file, text.data(), text.size());
  close(file);
  // "id (name) state ...", where the name may hold anything.
  const std::string_view line(text.data(), length > 0 ? static_cast<std::size_t>(length) : 0);
  const std::size_t name_end = line.rfind(')');
  if (name_end == std::string_view::npos || name_end + 2 >= line.size()) return State::kUnknown;
  const char state = line[name_end + 2];
  return state == 'R' ? State::kRunnable : State::kAsleep;
}

std::chrono::nanoseconds ThreadProbe::ProcessorTime() const {
  timespec time = {};
  clock_gettime(clock_, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace usmm::internal
