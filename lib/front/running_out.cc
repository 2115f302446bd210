#include "lib/front/running_out.h"

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "lib/base/try.h"
#include "lib/front/process.h"
#include "usmm/text.h"

namespace usmm::internal {
namespace {

constexpr int kMostHandlerCalls = 64;
// Even after the wait limit, a fence on an idle stream gets the time that it needs.
constexpr std::chrono::milliseconds kShortestWait(1);

thread_local bool t_in_handler = false;

using Pools = std::vector<std::shared_ptr<PoolState>>;

bool DriverRefused(const Error& failure) { return !failure.message.empty(); }

// Other pools compete for the device, but not for this pool's cap.
Pools Rivals(PoolState& pool, const Error& failure) {
  if (!DriverRefused(failure)) return {};
  Pools pools = Process::Get().PoolsOn(pool.device().streams());
  std::erase_if(pools, [&](const auto& other) { return other.get() == &pool || other->IsGone(); });
  return pools;
}

bool TrimAll(const Pools& pools, bool may_wait) {
  bool released = false;
  for (const std::shared_ptr<PoolState>& pool : pools) {
    const Result<std::size_t> bytes = pool->allocator().Trim(0, may_wait);
    released |= bytes && *bytes > 0;
  }
  return released;
}

Points Awaited(PoolState& pool, const Pools& rivals) {
  Points awaited = pool.allocator().Awaited();
  for (const std::shared_ptr<PoolState>& rival : rivals) {
    for (Point& point : rival->allocator().Awaited()) awaited.push_back(std::move(point));
  }
  return awaited;
}

// The last try may free what the driver waits for the whole device to free.
Result<void*> TryLast(PoolState& pool, Request request, const Pools& rivals,
                      Clock::time_point deadline) {
  for (const std::shared_ptr<PoolState>& rival : rivals) {
    USMM_ASSIGN(const bool releasable, rival->AwaitReleasable(deadline));
    if (releasable) TrimAll({rival}, /*may_wait=*/true);
  }
  USMM_ASSIGN(const bool releasable, pool.AwaitReleasable(deadline));
  if (releasable) request.attempt = Request::Attempt::kMayWait;
  return pool.allocator().Allocate(request);
}

// Everything short of the handler, with the steps that do not block first.
Result<void*> Recover(PoolState& pool, const Request& request, Result<void*> block,
                      Clock::time_point deadline) {
  Allocator& allocator = pool.allocator();
  while (block.code() == ErrorCode::kOutOfMemory) {
    if (pool.Stats().live_bytes + request.bytes > pool.limit()) return block;
    const Pools rivals = Rivals(pool, block.error());
    pool.FinishParkedFrees();
    for (const std::shared_ptr<PoolState>& rival : rivals) rival->FinishParkedFrees();
    const bool in_time = Clock::now() < deadline;
    if (!TrimAll(rivals, /*may_wait=*/false) || !in_time) {
      if (void* ordered = allocator.AllocateBehindPending(request)) return ordered;
      const Points awaited = Awaited(pool, rivals);
      USMM_ASSIGN(const bool passed, AwaitAny(awaited, deadline));
      if (!passed || !in_time) {
        block = TryLast(pool, request, rivals, deadline);
        // That try may itself have set memory on its way back, which is worth one more round.
        if (!in_time || !awaited.empty() || allocator.Awaited().empty()) return block;
        continue;
      }
    }
    block = allocator.Allocate(request);
  }
  return block;
}

bool AskHandler(PoolState& pool, const Error& error) {
  const OutOfMemoryHandler handler = pool.handler();
  if (!handler || t_in_handler) return false;
  t_in_handler = true;
  const absl::Cleanup leave = [] { t_in_handler = false; };
  return handler(error);
}

Shortage CauseOf(const PoolState& pool, const PoolStats& stats, std::size_t bytes,
                 const Error& failure) {
  const bool capped = pool.max_size() == pool.limit();
  // What graphs hold is not free memory in pieces.
  const std::size_t cached =
      std::min(stats.cached_bytes,
               SaturatingSub(stats.cached_bytes + stats.pending_bytes, stats.graph_bytes));
  if (DriverRefused(failure)) {
    if (cached >= bytes) return Shortage::kFragmentation;
    // A vendor's pool keeps the cap too, and counts what it has reserved.
    return capped && stats.reserved_bytes + bytes > pool.limit() ? Shortage::kCap
                                                                 : Shortage::kDeviceFull;
  }
  if (pool.strategy() == Strategy::kArena && cached > 0 &&
      stats.reserved_bytes - cached + bytes <= pool.limit()) {
    return Shortage::kFragmentation;
  }
  return capped ? Shortage::kCap : Shortage::kDeviceFull;
}

}  // namespace

Result<void*> RunOut(PoolState& pool, Request request, const Error& failure) {
  request.attempt = Request::Attempt::kAgain;
  const Clock::time_point deadline = request.budget->Deadline();
  Result<void*> block = failure;
  for (int calls = 0;; ++calls) {
    block = Recover(pool, request, block, std::max(deadline, Clock::now() + kShortestWait));
    if (block.code() != ErrorCode::kOutOfMemory) return block;
    const Error error = ExplainShortage(pool, request.bytes, block.error());
    if (calls == kMostHandlerCalls || !AskHandler(pool, error)) return error;
    block = pool.allocator().Allocate(request);
  }
}

Error ExplainShortage(PoolState& pool, std::size_t bytes, const Error& failure) {
  const PoolStats stats = pool.Stats();
  Error error = failure;
  error.shortage = CauseOf(pool, stats, bytes, failure);
  error.requested_bytes = bytes;
  error.limit_bytes = pool.limit();
  error.live_bytes = stats.live_bytes;
  error.cached_bytes = stats.cached_bytes;
  error.pending_bytes = stats.pending_bytes;
  error.largest_free_bytes = pool.allocator().LargestFree();

  const std::string cap = absl::StrCat("its cap (max_size) of ", DescribeBytes(pool.limit()));
  std::string cause = "the device is full";
  if (error.shortage == Shortage::kCap) cause = "that would exceed " + cap;
  if (error.shortage == Shortage::kFragmentation) {
    cause = absl::StrCat(
        "fragmentation: its free memory lies between live blocks, and ",
        !DriverRefused(failure) && pool.max_size() > 0 ? "more would exceed " + cap : cause);
  }
  if (DriverRefused(failure)) absl::StrAppend(&cause, " (the driver: ", failure.message, ")");
  error.message =
      absl::StrCat("out of memory: ", DescribeBytes(bytes), " requested from ", pool.name(),
                   ", but ", cause, ". It has ", FormatSize(stats.live_bytes), " live, ",
                   FormatSize(stats.cached_bytes), " cached and ", FormatSize(stats.pending_bytes),
                   " pending; the largest free block is ", FormatSize(error.largest_free_bytes));
  if (stats.graph_bytes > 0) {
    absl::StrAppend(&error.message, ". Of the cached and pending memory, ",
                    FormatSize(stats.graph_bytes),
                    " is held by graphs: destroy some, or let them share a graph pool");
  }
  return error;
}

}  // namespace usmm::internal
