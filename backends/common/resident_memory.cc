#include "backends/common/resident_memory.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <mutex>

#include "absl/strings/str_cat.h"
#include "backends/common/processors.h"
#include "lib/base/host_memory.h"
#include "lib/base/range.h"
#include "lib/base/system.h"
#include "lib/base/try.h"
#include "usmm/text.h"

namespace usmm::internal {
namespace {

constexpr std::size_t kMostThreads = 8;
// What a thread takes at a time. Zeroing it costs far more than starting the thread.
constexpr std::size_t kShareBytes = 4 * kHugePageBytes;

// Threads take shares until none is left, so the work gets done however few of them start.
struct Shares {
  volatile char* base;
  std::size_t bytes;
  std::atomic<std::size_t> next = 0;
};

void* TouchShares(void* argument) {
  Shares& shares = *static_cast<Shares*>(argument);
  const std::size_t page = system::PageSize();
  for (;;) {
    const std::size_t begin = shares.next.fetch_add(kShareBytes);
    if (begin >= shares.bytes) return nullptr;
    const std::size_t end = std::min(begin + kShareBytes, shares.bytes);
    // Every small page, as the system may have no huge one to give.
    for (std::size_t offset = begin; offset < end; offset += page) shares.base[offset] = 0;
  }
}

// The calling thread counts as one of `threads`. Nothing here throws.
void TouchEveryPage(void* base, std::size_t bytes, std::size_t threads) {
  Shares shares = {static_cast<char*>(base), bytes};
  // The helpers start with every signal blocked, so that the program's signals go to its threads.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::array<pthread_t, kMostThreads - 1> helpers{};
  std::size_t started = 0;
  while (started + 1 < threads &&
         pthread_create(&helpers[started], nullptr, TouchShares, &shares) == 0) {
    ++started;
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  TouchShares(&shares);
  for (std::size_t i = 0; i < started; ++i) pthread_join(helpers[i], nullptr);
}

// A page fault cannot fail: with no memory left, the kernel kills a process. So ask first, and
// leave room for the kernel's and the driver's page tables and for the program's next steps.
Result<void> CheckRoomFor(std::size_t bytes) {
  const std::size_t available = QueryHostMemory(system::PhysicalMemory()).available;
  const std::size_t margin = bytes / 128 + 32 * kMiB;
  if (bytes <= SaturatingSub(available, margin)) return {};
  return Error(ErrorCode::kOutOfMemory,
               absl::StrCat("cannot pin ", FormatSize(bytes), ": the host has ",
                            FormatSize(available), " available"));
}

}  // namespace

Result<void*> MapResident(std::size_t bytes) {
  const std::size_t threads = std::min({kMostThreads, UsableProcessors(), bytes / kShareBytes + 1});
  // One request at a time, or two could both count on the same free memory.
  static constinit std::mutex mutex;
  const std::lock_guard lock(mutex);
  USMM_TRY(CheckRoomFor(bytes));
  const std::size_t mapped = AlignUp(bytes, system::PageSize());
  USMM_ASSIGN(void* base, system::Map(mapped, kHugePageBytes));
  // After a fork, a write could otherwise give this process a copy that the device does not see.
  if (madvise(base, mapped, MADV_DONTFORK) != 0) {
    system::Unmap(base, mapped);
    return Error(ErrorCode::kUnsupported, "the system cannot keep memory from forked children");
  }
  system::PreferHugePages(base, mapped);
  TouchEveryPage(base, mapped, threads);
  return base;
}

}  // namespace usmm::internal
