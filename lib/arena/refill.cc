// What an arena does on a miss: it moves memory between its lanes and its heap, and grows.

#include <algorithm>
#include <mutex>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "lib/arena/arena.h"
#include "lib/arena/owner_map.h"
#include "lib/base/try.h"

namespace usmm::internal {
namespace {

// A lane borrows a share of what it holds, so that a run of small requests makes few misses.
constexpr std::size_t kLoansInLane = 8;
constexpr std::size_t kLargestLoan = 16 * kMiB;

constexpr std::size_t kManyBlocks = 256;

// The most that a lane keeps because it was seen to need it again.
constexpr std::size_t kLargestKeep = 2 * kMiB;

// The waste over the peak of live bytes that is cheaper to bear than page moves are.
constexpr std::size_t kToleratedShare = 7;
constexpr std::size_t kToleratedBytes = 64 * kMiB;
// Idle memory that fits no request, from which on growth comes in pages that are easy to move.
constexpr std::size_t kPiecesShare = 32;

std::size_t LoanFor(const Lane& lane) {
  return std::min(lane.held_bytes() / kLoansInLane, kLargestLoan);
}

// Whether usmm may have seen the last of a stream.
bool MayBeDead(const StreamState* stream) {
  return stream != nullptr &&
         (stream->closed || stream->is_bare() || stream->type == StreamState::Type::kCapture);
}

// The holes between many live blocks are working memory. To take them would only make two busy
// streams pass the same bytes to and fro.
bool HasSurplus(const LaneTable::Row& row) {
  const Lane& lane = *row.lane;
  const bool closed = lane.stream() != nullptr && lane.stream()->closed;
  const std::size_t working = std::min(lane.live_bytes() / 4, lane.live_blocks() * kGranule);
  const std::size_t idle =
      SaturatingSub(lane.held_bytes(), lane.live_bytes() + lane.pending_bytes());
  return lane.changed_since_recall() && idle >= kGranule &&
         (closed || idle > std::max(working, row.keep));
}

// Whether there is a block, or an error that more memory would not cure.
bool IsSettled(const Result<Address>& block) {
  return block ? *block != 0 : block.code() != ErrorCode::kOutOfMemory;
}

}  // namespace

Address Arena::PlaceInLane(const Request& request) {
  Lane* lane = lanes_.Find(request.stream_state());
  if (lane == nullptr) return 0;
  const Address block = lane->Allocate(this, request);
  return block == 0 && lane->Collect() ? lane->Allocate(this, request) : block;
}

Result<Address> Arena::PlaceWithoutGrowing(const Request& request) {
  const Lock lock(heap_mutex_);
  return Refill(lanes_.Open(request.stream_state()), request);
}

Result<Address> Arena::Place(const Request& request) {
  if (const Address block = PlaceInLane(request)) return block;
  std::unique_lock supply(supply_mutex_, std::try_to_lock);
  if (!supply) {
    if (Result<Address> block = PlaceWithoutGrowing(request); IsSettled(block)) return block;
    supply.lock();
  }
  const Lock lock(heap_mutex_);
  if (lanes_.rows().size() >= retire_at_) RetireSpentLanes();
  return RefillOrGrow(lanes_.Open(request.stream_state()), request);
}

Result<Address> Arena::Refill(Row& row, const Request& request) {
  Lane& lane = *row.lane;
  const bool first = request.attempt == Request::Attempt::kFirst;
  if (std::exchange(row.recalled, false))
    row.keep = std::min(2 * row.keep + kGranule, kLargestKeep);
  CollectRecalled();
  // After running out, this stream's own memory is on its way to the heap, to be moved.
  if (lane.ordered() && first) {
    GiveRecalledTo(lane, [&](const Points& after) {
      return !after.empty() && after.front().timeline == lane.stream()->timeline;
    });
  }
  lane.DrainCacheFor(request.bytes);

  Result<Address> block = Borrow(lane, request);
  return IsSettled(block) ? block : BorrowSurplus(lane, request);
}

Result<Address> Arena::RefillOrGrow(Row& row, const Request& request) {
  Lane& lane = *row.lane;
  const bool first = request.attempt == Request::Attempt::kFirst;
  Result<Address> block = Refill(row, request);
  if (!IsSettled(block) && first) {
    // Streams that hand memory around leave the heap in more pieces than one stream would.
    const bool in_pieces =
        heap_.idle_bytes() > std::max(heap_.reserved_bytes() / kPiecesShare, kToleratedBytes);
    if (in_pieces) ShedWaste(request.bytes);
    block = GrowAndBorrow(lane, request, /*tight=*/in_pieces);
  }
  if (!IsSettled(block)) block = GrowAndBorrow(lane, request, /*tight=*/true);
  // Emptying every cache for a request that cannot fit would only slow the next ones.
  if (IsSettled(block) || lanes_.Stats().live_bytes + request.bytes > limit_) return block;
  return MovePagesAndBorrow(lane, request);
}

Need Arena::NeedOf(Lane& lane, const Request& request) const {
  return {rounding_.Footprint(request.bytes), request.alignment, lane.tail()};
}

// This and GrowAndBorrow loop, because another thread on the same stream may use up the tail that
// they meant to extend.
Result<Address> Arena::Borrow(Lane& lane, const Request& request) {
  const std::size_t wanted = LoanFor(lane);
  Address block = lane.Allocate(this, request);
  const auto take = [&](const Extent& loan) -> Result<void> {
    USMM_TRY(OwnerMap::Set(loan.range, &lane));
    block = lane.Allocate(this, request, &loan);
    return {};
  };
  for (bool lent = true; block == 0 && lent;) {
    USMM_ASSIGN(lent, heap_.Lend(NeedOf(lane, request), wanted, take));
  }
  return block;
}

Result<Address> Arena::GrowAndBorrow(Lane& lane, const Request& request, bool tight) {
  for (;;) {
    USMM_TRY(heap_.Grow(NeedOf(lane, request), limit_, tight));
    if (Result<Address> block = Borrow(lane, request); !block || *block != 0) return block;
  }
}

Result<Address> Arena::BorrowSurplus(Lane& lane, const Request& request) {
  const std::size_t wanted = AlignUp(
      std::max(rounding_.Footprint(request.bytes) + SaturatingSub(request.alignment, kGranule),
               LoanFor(lane)),
      kGranule);
  std::vector<Row>& rows = lanes_.rows();
  for (std::size_t tried = 0; tried < rows.size(); ++tried) {
    Row& donor = rows[next_donor_++ % rows.size()];
    if (donor.lane == &lane) continue;
    donor.lane->Collect();
    if (!HasSurplus(donor)) continue;
    // A stream that goes on working keeps what is not needed, and so its own layout. The small
    // holes between many blocks would serve no one, and could never merge again.
    const StreamState* stream = donor.lane->stream();
    const bool closed = stream != nullptr && stream->closed;
    const bool gave = (!closed && Recall(donor, wanted)) ||
                      ((closed || donor.lane->live_blocks() < kManyBlocks) && Recall(donor));
    if (!gave) continue;
    if (Result<Address> block = Borrow(lane, request); IsSettled(block)) return block;
  }
  return Address{0};
}

// Once the pool wastes too much, idle pages pay for its growth. If they will not unmap, the pool
// just grows.
void Arena::ShedWaste(std::size_t growth) {
  const PoolStats stats = lanes_.Stats();
  const std::size_t needed = std::max(stats.peak_live_bytes, stats.live_bytes + growth);
  const std::size_t tolerated = needed + std::max(needed / kToleratedShare, kToleratedBytes);
  const std::size_t excess = SaturatingSub(heap_.reserved_bytes() + growth, tolerated);
  if (excess > 0) (void)heap_.Release(std::min(excess, growth), /*may_wait=*/false);
}

Result<Address> Arena::MovePagesAndBorrow(Lane& lane, const Request& request) {
  RecallAll();
  Result<Address> block = Borrow(lane, request);
  if (IsSettled(block)) return block;

  // Under a limit the shortfall is known, give or take a page. With a full device it is not.
  const bool may_wait = request.attempt == Request::Attempt::kMayWait;
  for (std::size_t least = kGranule;; least *= 2) {
    block = GrowAndBorrow(lane, request, /*tight=*/true);
    if (IsSettled(block)) return block;
    const std::size_t shortfall = block.error().requested_bytes;
    least = std::max(least, shortfall > 0 ? shortfall : request.bytes / 2);
    USMM_ASSIGN(const std::size_t released, heap_.Release(least, may_wait));
    if (released == 0) return block;
  }
}

void* Arena::AllocateBehindPending(const Request& request) {
  if (request.stream == nullptr || !request.stream->takes_work_now()) return nullptr;
  const auto order_behind = [&](const Points& after) {
    const auto order = [&](const Point& point) {
      return point.passed() ||
             point.timeline->OrderBefore(point.tick, backend_, request.stream->handle);
    };
    return std::all_of(after.begin(), after.end(), order) && request.stream->Mark().ok();
  };

  const Lock lock(heap_mutex_);
  Lane& lane = *lanes_.Open(request.stream->state).lane;
  if (!lane.ordered()) return nullptr;
  const Need need = NeedOf(lane, request);
  const auto fits = [&](Range range) { return range.Fits(need.bytes, need.alignment); };
  for (const auto& batch : recalled_.batches()) {
    if (std::none_of(batch.items.begin(), batch.items.end(), fits) || !order_behind(batch.after)) {
      continue;
    }
    GiveRecalledTo(lane, [taken = batch.after](const Points& after) { return after == taken; });
    return Announce(lane.Allocate(this, request), request);
  }
  if (const auto after = lane.FindPending(request.bytes); after && order_behind(*after)) {
    lane.AcceptPending(*after);
    return Announce(lane.Allocate(this, request), request);
  }
  return nullptr;
}

bool Arena::Recall(Row& row, std::size_t bytes) {
  Deferred<Range>::Batches one(1);
  Deferred<Range>::Batch& batch = one.front();
  row.lane->Recall(bytes, batch);
  if (batch.items.empty()) return false;
  row.recalled = true;
  const absl::Cleanup keep_the_rest = [&] {
    if (!batch.items.empty()) recalled_.Add(one);
  };
  Poll(batch.after);
  for (; !batch.items.empty() && AllPassed(batch.after); batch.items.pop_back()) {
    heap_.Return(batch.items.back());
    batch.bytes -= batch.items.back().size();
  }
  return true;
}

void Arena::RecallAll() {
  CollectRecalled();
  for (Row& row : lanes_.rows()) {
    row.lane->Collect();
    if (row.lane->changed_since_recall()) Recall(row);
  }
}

void Arena::CollectRecalled() {
  if (recalled_.bytes() == 0) return;
  Points awaited;
  recalled_.ListAwaited(awaited);
  Poll(awaited);
  recalled_.Drain(AllPassed, [&](Range range) {
    heap_.Return(range);
    return range.size();
  });
}

template <typename Predicate>
void Arena::GiveRecalledTo(Lane& lane, const Predicate& is_safe) {
  recalled_.Drain(is_safe, [&](Range range) {
    // The map has had entries for these granules, so setting them cannot fail.
    (void)OwnerMap::Set(range, &lane);
    lane.AddOrdered(heap_.ExtentOf(range));
    return range.size();
  });
}

// A lane that holds nothing can gain nothing without the heap mutex, so it is safe to recycle.
void Arena::RetireSpentLanes() {
  constexpr std::size_t kFewest = 16;
  for (Row& row : lanes_.rows()) {
    if (!MayBeDead(row.lane->stream()) || row.lane->live_blocks() > 0) continue;
    row.lane->Collect();
    Recall(row);
  }
  lanes_.RemoveIf(
      [](const Lane& lane) { return lane.held_bytes() == 0 && MayBeDead(lane.stream()); });
  retire_at_ = 2 * lanes_.rows().size() + kFewest;
}

}  // namespace usmm::internal
