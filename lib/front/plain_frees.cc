#include "lib/front/plain_frees.h"

#include <algorithm>

#include "lib/base/host_heap.h"

namespace usmm::internal {
namespace {

// A batch closes after this many frees, or once it holds a share of the pool that would make it
// grow noticeably.
constexpr std::size_t kMostBatchedFrees = 256;
constexpr std::size_t kBatchesInPool = 16;

// Unfinished batches may hold this share of the pool, and these bytes in any case, before a request
// waits for them.
constexpr std::size_t kBacklogsInPool = 8;
constexpr std::size_t kFreeBacklog = 64 * kMiB;

}  // namespace

PlainFrees::PlainFrees(DeviceState& device, Kind kind, Allocator& allocator)
    : device_(device),
      kind_(kind),
      allocator_(allocator),
      mutex_(device.backend().survives_fork_and_exit()) {}

bool PlainFrees::Count(std::size_t bytes) {
  const auto bytes_of = [](std::uint64_t batch) {
    return batch % (std::uint64_t{1} << kCountShift);
  };
  const std::uint64_t batch = open_ += (std::uint64_t{1} << kCountShift) + bytes;
  if (batch >> kCountShift < kMostBatchedFrees &&
      (bytes_of(batch) < kFewestBatchedBytes ||
       bytes_of(batch) < allocator_.RoughReservedBytes() / kBatchesInPool)) {
    return false;
  }
  bool finished = false;
  IfHeapAllows([&] { finished = CloseBatch(bytes_of(open_.exchange(0))); });
  return finished;
}

// If anything fails here, the next batch covers these frees as well.
bool PlainFrees::CloseBatch(std::size_t bytes) {
  Points all_work;
  if (!device_.MarkAllWork(kind_, all_work)) return false;
  {
    const Lock lock(mutex_);
    unfinished_.Add(all_work, {}, bytes);
  }
  RequestFencesAndPoll(all_work);
  return Retire(/*device_is_idle=*/AllPassed(all_work));
}

bool PlainFrees::Retire(bool device_is_idle) {
  std::unique_lock lock(mutex_);
  const Deferred<Nothing>::Batches finished = unfinished_.Take(AllPassed);
  lock.unlock();
  if (finished.empty()) return false;
  if (!has_backlog()) tolerated_bytes_ = 0;
  allocator_.CollectPlainFrees(device_is_idle);
  return true;
}

Points PlainFrees::Oldest() {
  const Lock lock(mutex_);
  return unfinished_.batches().empty() ? Points() : unfinished_.batches().front().after;
}

void PlainFrees::AwaitRoom(WaitBudget& budget) {
  const auto will_pass = [](const Point& point) { return point.timeline->WillPass(point.tick); };
  while (has_backlog()) {
    const Points oldest = Oldest();
    // A capture can keep a batch from being fenced, and there is then nothing to wait for.
    if (!std::all_of(oldest.begin(), oldest.end(), will_pass)) return;
    const std::size_t backlog = unfinished_.bytes();
    const std::size_t allowed = std::max(
        {kFreeBacklog, allocator_.RoughReservedBytes() / kBacklogsInPool, tolerated_bytes_.load()});
    const bool waits = backlog > allowed && !DeviceStreams::InsideWork();
    const Result<bool> passed = AwaitAll(oldest, waits ? budget.Deadline() : kNoWait);
    if (!passed) return;  // The request meets the driver's failure itself, if that concerns it.
    if (!*passed) {
      // The work may be waiting for this very thread. Doubling keeps the number of such waits
      // small.
      if (waits) tolerated_bytes_ = 2 * backlog;
      return;
    }
    Retire(/*device_is_idle=*/false);
  }
}

}  // namespace usmm::internal
