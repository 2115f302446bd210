// The first steps of a miss: memory that the lane can have with no harm to any other.

#include <algorithm>
#include <mutex>
#include <new>

#include "lib/arena/arena.h"
#include "lib/arena/owner_map.h"
#include "lib/base/try.h"

namespace usmm::internal {

Result<Address> Arena::Place(const Request& request) {
  if (const Address block = PlaceInLane(request)) return block;
  if (lanes_.size() >= retire_at_ && heap_.supply_mutex.try_lock()) {
    const Lock supply(heap_.supply_mutex, std::adopt_lock);
    const Lock lock(mutex_);
    RetireSpentLanes();
  }
  if (Result<Address> block = Refill(request); IsSettled(block)) return block;
  if (heap_.supply_mutex.try_lock()) {
    const Lock supply(heap_.supply_mutex, std::adopt_lock);
    return Replenish(request);
  }
  // Whoever has the mutex may be stuck in the driver, or be about to bring what is needed.
  if (Result<Address> block = Reclaim(request, /*from_any_zone=*/true); IsSettled(block))
    return block;
  const Lock supply(heap_.supply_mutex);
  if (Result<Address> block = Refill(request); IsSettled(block)) return block;
  return Replenish(request);
}

void* Arena::AllocateWithoutGrowing(const Request& request) {
  Result<Address> block = PlaceInLane(request);
  if (!IsSettled(block)) block = Refill(request);
  if (!IsSettled(block)) block = Reclaim(request);
  return block ? Announce(*block, request) : nullptr;
}

Address Arena::PlaceInLane(const Request& request) {
  Lane* lane = lanes_.Find(KeyOf(request.stream_state()));
  if (lane == nullptr) return 0;
  const Zone zone = rounding_.ZoneOf(request.bytes);
  const Address block = lane->Allocate(this, request, zone);
  return block == 0 && lane->Collect(Reach::kNextFew) ? lane->Allocate(this, request, zone) : block;
}

Result<Address> Arena::Refill(const Request& request) {
  const Lock lock(mutex_);
  Lane& lane = lanes_.Open(request.stream_state());
  CollectRecalled(Reach::kNextFew);
  // After running out, this stream's own memory may be on its way to the heap, to be given back.
  if (request.attempt == Request::Attempt::kFirst || heap_.moves_busy_pages()) GiveBack(lane);
  lane.DrainCacheFor(request.bytes);
  // A pool's initial size is for requests of any size.
  return Borrow(lane, request, /*from_any_zone=*/heap_.reserved_bytes() <= initial_bytes_);
}

Result<Address> Arena::Borrow(Lane& lane, const Request& request, bool from_any_zone) {
  Need need = NeedOf(request);
  const Zone own_zone = need.zone;
  const std::size_t wanted = LoanFor(lane, own_zone);
  Address block = lane.Allocate(this, request, own_zone);
  const auto take = [&](const Extent& loan) -> Result<void> {
    USMM_TRY(OwnerMap::Set(loan.range, &lane));
    block = lane.Allocate(this, request, own_zone, &loan);
    if (own_zone == kSmallZone) lane.OfferAsHost();
    return {};
  };
  for (const Zone zone : {own_zone, Other(own_zone)}) {
    if (zone != own_zone && !from_any_zone) break;
    need.zone = zone;
    // Another thread on the same stream may use up the tail that a loan was meant to extend.
    for (bool lent = true; block == 0 && lent;) {
      USMM_ASSIGN(lent, heap_.idle().Lend(need, lane.Tail(own_zone), wanted, take));
    }
  }
  return block;
}

void Arena::GiveBack(Lane& lane) {
  if (!lane.ordered()) return;
  const Timeline& timeline = *lane.stream()->timeline;
  const auto give = [&](Range range, const Points& after) {
    return GiveRecalled(lane, range, after, timeline.now());
  };
  if (!lane.in_graph()) return recalled_.DrainQueueOf(timeline, give);
  // A graph pool's earlier captures may have used other streams, whose points have not passed.
  const auto precedes = [&](const Points& after) { return AllPrecede(after, timeline); };
  recalled_.Drain(precedes, give);
  lane.AcceptPending(precedes, timeline.now());
}

std::size_t Arena::GiveRecalled(Lane& lane, Range range, const Points& after, Tick tick) {
  const bool own = !after.empty() && after.front().timeline == lane.stream()->timeline;
  // It fails only if the host has no memory for the map of owners.
  if (!AddToLane(lane, range, own ? after.front().tick : tick)) throw std::bad_alloc();
  return range.size();
}

Result<void> Arena::AddToLane(Lane& lane, Range range, Tick tick) {
  USMM_TRY(OwnerMap::Set(range, &lane));
  const Zone zone = heap_.idle().ZoneOf(range);
  lane.Add(heap_.idle().ExtentOf(range), zone, tick);
  if (zone == kSmallZone) lane.OfferAsHost();
  return {};
}

void* Arena::AllocateBehindPending(const Request& request) {
  if (request.stream == nullptr || !request.stream->takes_work_now()) return nullptr;
  // Returns the stream's tick after the wait.
  const auto order_behind = [&](const Points& after) -> std::optional<Tick> {
    const auto order = [&](const Point& point) {
      return point.passed() ||
             point.timeline->OrderBefore(point.tick, backend_, request.stream->handle);
    };
    if (!std::ranges::all_of(after, order)) return std::nullopt;
    const Result<Point> marked = request.stream->Mark();
    return marked ? std::optional(marked->tick) : std::nullopt;
  };
  const auto allocate = [&](Lane& lane) {
    Address block = 0;
    for (const Zone zone : kAllZones) {
      if (block == 0) block = lane.Allocate(this, request, zone);
    }
    return Announce(block, request);
  };

  const Lock lock(mutex_);
  Lane& lane = lanes_.Open(request.stream->state);
  if (!lane.ordered()) return nullptr;
  const Need need = NeedOf(request);
  const auto fits = [&](Range range) { return range.Fits(need.bytes, need.alignment); };
  Points after;
  const auto is_ordered = [&](const Points& points) { return AllCoveredBy(points, after); };
  for (const auto& [key, batch] : recalled_.batches()) {
    if (std::ranges::none_of(batch.items, fits)) continue;
    after = batch.after;
    if (const std::optional<Tick> tick = order_behind(after)) {
      recalled_.Drain(is_ordered, [&](Range range, const Points& points) {
        return GiveRecalled(lane, range, points, *tick);
      });
      return allocate(lane);
    }
  }
  const std::optional<Points> pending = lane.FindPending(request.bytes);
  const std::optional<Tick> tick = pending ? order_behind(*pending) : std::nullopt;
  if (!tick) return nullptr;
  after = *pending;
  lane.AcceptPending(is_ordered, *tick);
  return allocate(lane);
}

}  // namespace usmm::internal
