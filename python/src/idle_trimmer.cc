#include "python/src/idle_trimmer.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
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
    if (const Result<std::size_t> released = pool_.Trim(left_to_keep_.exchange(kUnlimited))) {
      finished_bytes_ += *released;
    }
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the next period tries again.
  }
}

void IdleTrimmer::Start() {
  if (started_.exchange(true)) return;
  try {
    if (std::atexit(StopTrimming) != 0) throw std::bad_alloc();
    process_with_threads = getpid();
    std::thread(&IdleTrimmer::Run, this).detach();
  } catch (...) {
    started_ = false;
    throw;
  }
}

void IdleTrimmer::Run() {
  milliseconds period = kShortestPeriod;
  milliseconds since_trim(0);
  std::size_t regrown_at = kUnlimited;  // Reserved bytes that show the last trim to be a mistake.
  std::size_t reserved = 0;             // At the last look.
  for (;;) {
    std::this_thread::sleep_for(period);
    since_trim += period;
    const std::lock_guard lock(trim_mutex);
    if (exiting) return;
    try {
      // A request's trim shows as a mistake in the same way as the thread's own.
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

std::size_t IdleTrimmer::TrimUnneeded() {
  left_to_keep_ = kUnlimited;
  const PoolStats stats = pool_.stats();
  const std::size_t most = std::max(most_live_.exchange(stats.live_bytes), stats.live_bytes);
  const std::size_t least = std::min(least_live_.exchange(stats.live_bytes), stats.live_bytes);
  if (most >= stats.reserved_bytes) return 0;
  // Blocks that come and go also need the holes between them.
  const std::size_t keep = std::max(pool_.release_threshold(), most + (most - least) / 2);
  if (stats.reserved_bytes <= keep) return 0;
  const Result<std::size_t> released = pool_.TrimInBackground(keep);
  // Cached memory that stayed lies in slabs. Pending memory is not worth a request's time.
  const PoolStats left = pool_.stats();
  if (released && *released == 0 && left.cached_bytes > 0 && left.pending_bytes == 0)
    left_to_keep_ = keep;
  return released ? *released : 0;
}

}  // namespace usmm::python
