#include "lib/front/plain_frees.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "lib/base/host_heap.h"
#include "lib/base/try.h"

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

// Pieces of a stream's work could be waiting for each other, so only one waits at a time.
constinit std::atomic<bool> g_work_is_waiting = false;

bool CoversCaller(const Points& points) {
  return std::any_of(points.begin(), points.end(), [](const Point& point) {
    return !point.passed() && point.timeline->CoversCaller();
  });
}

bool IsOver(const Points& batch) {
  return std::all_of(batch.begin(), batch.end(),
                     [](const Point& point) { return point.passed() || point.timeline->IsLost(); });
}

}  // namespace

PlainFrees::PlainFrees(DeviceState& device, Kind kind, Allocator& allocator)
    : device_(device),
      kind_(kind),
      allocator_(allocator),
      mutex_(device.backend().survives_fork_and_exit()) {}

bool PlainFrees::Count(std::size_t bytes, const Points& after) {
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
  IfHeapAllows([&] { finished = CloseBatch(bytes_of(open_.exchange(0)), after); });
  return finished;
}

// If anything fails here, the next batch covers these frees as well.
bool PlainFrees::CloseBatch(std::size_t bytes, const Points& last_free) {
  Points all_work;
  if (!device_.MarkAllWork(kind_, /*freed=*/0, all_work)) return false;
  // A stream's work cannot wait for all work, which includes itself, and its frees wait for less.
  Points paced = CoversCaller(all_work) ? last_free : all_work;
  const auto is_graph = [](const Point& point) {
    return point.timeline->source() == Timeline::Source::kGraph;
  };
  paced.erase(std::remove_if(paced.begin(), paced.end(), is_graph), paced.end());
  {
    const Lock lock(mutex_);
    unfinished_.Add(paced, {}, bytes);
  }
  RequestFencesAndPoll(all_work);
  const bool finished = Retire();
  if (any_stranded_) (void)ReleaseStranded(kNoWait);
  return finished;
}

bool PlainFrees::Retire() {
  std::unique_lock lock(mutex_);
  const Deferred<Nothing>::Batches finished = unfinished_.Take(IsOver);
  lock.unlock();
  if (finished.empty()) return false;
  allocator_.CollectPlainFrees();
  any_stranded_ = allocator_.stranded_bytes() > 0;
  if (!has_backlog()) tolerated_bytes_ = 0;
  return true;
}

PlainFrees::Backlog PlainFrees::CallersBacklog() {
  Backlog backlog;
  const Lock lock(mutex_);
  for (const auto& [key, batch] : unfinished_.batches()) {
    if (CoversCaller(batch.after)) continue;
    if (backlog.bytes == 0) backlog.oldest = batch.after;
    backlog.bytes += batch.bytes;
  }
  return backlog;
}

Result<bool> PlainFrees::ReleaseStranded(Clock::time_point deadline) {
  USMM_ASSIGN(const bool idle, device_.streams().AwaitIdle(kind_, deadline));
  if (!idle) return false;
  // What cannot be freed now stays with the pool, and the next trim reports why.
  (void)allocator_.Trim(0, /*may_wait=*/true);
  any_stranded_ = false;
  return true;
}

Result<bool> PlainFrees::Pace(std::size_t backlog, WaitBudget& budget,
                              absl::FunctionRef<Result<bool>(Clock::time_point)> await) {
  const std::size_t allowed = std::max(
      {kFreeBacklog, allocator_.RoughReservedBytes() / kBacklogsInPool, tolerated_bytes_.load()});
  const bool inside_work = backlog > allowed && DeviceStreams::Runner() != nullptr;
  const bool waits = backlog > allowed && (!inside_work || !g_work_is_waiting.exchange(true));
  const absl::Cleanup end_turn = [&] {
    if (inside_work && waits) g_work_is_waiting = false;
  };
  Result<bool> done = await(waits ? budget.Deadline() : kNoWait);
  if (!waits) return done && *done;
  // The work may be waiting for this very thread. Doubling keeps the number of such waits small.
  if (done && !*done && Clock::now() >= budget.Deadline()) tolerated_bytes_ = 2 * backlog;
  return done;
}

Result<void> PlainFrees::AwaitRoom(WaitBudget& budget) {
  while (unfinished_.bytes() >= kFewestBatchedBytes) {
    const Backlog backlog = CallersBacklog();
    if (backlog.bytes == 0 || !AllCanPass(backlog.oldest)) break;
    const auto await = [&](Clock::time_point deadline) {
      return AwaitAll(backlog.oldest, deadline);
    };
    USMM_ASSIGN(const bool passed, Pace(backlog.bytes, budget, await));
    if (!passed) break;
    Retire();
  }
  if (!any_stranded_) return {};
  const auto release = [&](Clock::time_point deadline) { return ReleaseStranded(deadline); };
  USMM_TRY(Pace(allocator_.stranded_bytes(), budget, release));
  return {};
}

}  // namespace usmm::internal
