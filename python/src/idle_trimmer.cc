#include "python/src/idle_trimmer.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <new>
#include <thread>

namespace usmm::python {
namespace {

using std::chrono::milliseconds;

// A loop whose steps are longer than the period takes back what a trim gave away. Each time that
// happens the period grows, until it covers a whole step.
constexpr milliseconds kShortestPeriod(250);
constexpr milliseconds kLongestPeriod(16'000);
constexpr int kPeriodGrowth = 4;
constexpr milliseconds kPeriodWithNoThread(1000);

// Keeps the threads out of the driver while the process exits.
constinit std::mutex trim_mutex;
constinit bool exiting = false;  // Guarded by trim_mutex.
constinit std::atomic<pid_t> process_with_threads = 0;

void StopTrimming() {
  // A forked child has none of the threads, and may have inherited the mutex locked.
  if (process_with_threads != getpid()) return;
  const std::lock_guard lock(trim_mutex);
  exiting = true;
}

void StopTrimmingAtExit() {
  if (process_with_threads.exchange(getpid()) != 0 || std::atexit(StopTrimming) == 0) return;
  process_with_threads = 0;
  throw std::bad_alloc();
}

}  // namespace

void IdleTrimmer::NoteRequest(std::size_t bytes) {
  if (!started_.load(std::memory_order_relaxed)) Start();
  const std::size_t live = pool_.stats().live_bytes;
  if (live < least_live_) least_live_ = live;
  if (live + bytes > most_live_) most_live_ = live + bytes;
}

void IdleTrimmer::FinishTrim() {
  if (!has_unfinished_trim()) return;
  try {
    const Result<std::size_t> released = pool_.Trim(left_to_keep_.exchange(kUnlimited));
    milliseconds pause(0);
    if (released && *released > 0) {
      finished_bytes_ += *released;
    } else {
      pause = std::clamp(2 * request_trim_pause_.load(), kShortestPeriod, kLongestPeriod);
    }
    request_trim_pause_ = pause;
    next_request_trim_ = Clock::now() + pause;
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the next period tries again.
  }
}

void IdleTrimmer::Start() {
  const Clock::time_point now = Clock::now();
  if (now < next_start_.load() || started_.exchange(true)) return;
  try {
    StopTrimmingAtExit();
    std::thread(&IdleTrimmer::Run, this).detach();
  } catch (const std::exception&) {
    next_start_ = now + kPeriodWithNoThread;
    LeaveToARequest(EndPeriod());
    started_ = false;
  }
}

void IdleTrimmer::Run() {
  milliseconds period = kShortestPeriod;
  milliseconds since_trim(0);
  std::size_t regrown_at = kUnlimited;  // The size at which half of the last trim has come back.
  std::size_t reserved = 0;             // At the last look.
  for (;;) {
    std::this_thread::sleep_for(period);
    since_trim += period;
    const std::lock_guard lock(trim_mutex);
    if (exiting) return;
    try {
      // If requests have trimmed since the last look, watch for regrowth after that too.
      if (const std::size_t released = finished_bytes_.exchange(0); released > 0) {
        regrown_at = reserved - std::min(reserved, released / 2);
        since_trim = {};
      }
      reserved = pool_.stats().reserved_bytes;
      if (reserved >= regrown_at) {
        period = std::min(period * kPeriodGrowth, kLongestPeriod);
        regrown_at = kUnlimited;
        continue;
      }
      if (since_trim >= kLongestPeriod && regrown_at != kUnlimited) {
        period = kShortestPeriod;
        regrown_at = kUnlimited;
      }
      if (const std::size_t released = TrimUnneeded(); released > 0) {
        regrown_at = pool_.stats().reserved_bytes + (released + 1) / 2;
        since_trim = {};
      }
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the next period tries again.
    }
  }
}

std::size_t IdleTrimmer::EndPeriod() {
  left_to_keep_ = kUnlimited;
  const PoolStats stats = pool_.stats();
  const std::size_t most = std::max(most_live_.exchange(stats.live_bytes), stats.live_bytes);
  const std::size_t least = std::min(least_live_.exchange(stats.live_bytes), stats.live_bytes);
  if (most >= stats.reserved_bytes) return kUnlimited;
  // Blocks that come and go also need the holes between them.
  const std::size_t keep = std::max(pool_.release_threshold(), most + (most - least) / 2);
  return stats.reserved_bytes > keep ? keep : kUnlimited;
}

std::size_t IdleTrimmer::TrimUnneeded() {
  const std::size_t keep = EndPeriod();
  if (keep == kUnlimited) return 0;
  const Result<std::size_t> released = pool_.TrimInBackground(keep);
  if (!released) return 0;
  // Memory that is neither live nor pending, and yet stayed, may be idle slabs.
  const PoolStats left = pool_.stats();
  if (*released == 0 && left.live_bytes + left.cached_bytes > keep) LeaveToARequest(keep);
  return *released;
}

void IdleTrimmer::LeaveToARequest(std::size_t keep) {
  if (Clock::now() >= next_request_trim_.load()) left_to_keep_ = keep;
}

}  // namespace usmm::python
