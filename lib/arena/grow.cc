// The last steps of a miss: the waste rule, growth, and what is tried when growth fails.

#include <algorithm>
#include <bit>
#include <map>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "lib/arena/arena.h"
#include "lib/arena/waste_rule.h"
#include "lib/base/try.h"

namespace usmm::internal {
namespace {

// What a request for a small block makes the pool grow by.
constexpr std::size_t kSmallestGrowth = 2 * kMiB;

constexpr std::size_t kFewLanes = 8;

struct SpareSlab {
  std::size_t bytes = 0;
  std::vector<std::pair<Range, Zone>> in_lane;  // The rest is idle.
};

// The slabs that would be idle but for the lane's free memory, smallest first.
std::vector<SpareSlab> SlabsHeldBackBy(Lane& lane, Heap& heap) {
  if (lane.in_graph()) return {};
  std::map<Address, SpareSlab> by_address;
  for (const Zone zone : kAllZones) {
    for (const Range& free : lane.FreeRanges(zone, kGranule)) {
      const Range own = free.Granules();
      const Range slab = own.empty() ? Range() : heap.SlabAround(own.begin).Granules();
      if (slab.empty()) continue;
      SpareSlab& spare = by_address[slab.begin];
      spare.bytes += own.size();
      spare.in_lane.emplace_back(own, zone);
    }
  }
  std::vector<SpareSlab> slabs;
  for (auto& [begin, spare] : by_address) {
    const Range slab = heap.SlabAround(begin).Granules();
    spare.bytes += heap.idle().BytesIn(slab);
    if (spare.bytes == slab.size()) slabs.push_back(std::move(spare));
  }
  std::ranges::sort(slabs, {}, [](const SpareSlab& slab) {
    return std::pair(slab.bytes, slab.in_lane.front().first.begin);
  });
  return slabs;
}

}  // namespace

Result<Address> Arena::Replenish(const Request& request) {
  const Need need = NeedOf(request);
  Allowance allowance = {
      .limit = limit_, .headroom = Headroom(request), .scattered = lanes_.size() > kFewLanes};
  const bool must_pay = allowance.headroom < std::max(need.bytes, kSmallestGrowth);
  if (must_pay) {
    if (Result<Address> block = Reclaim(request); IsSettled(block)) {
      strain_.payments += need.bytes / kMiB + 1;
      return block;
    }
  }
  Lane* lane = nullptr;  // It is not retired while the supply mutex is held.
  {
    const Lock lock(mutex_);
    lane = &lanes_.Open(request.stream_state());
    if (const Address block = must_pay ? PlaceAsGuest(*lane, request) : 0) return block;
  }
  allowance.small_page = std::clamp(std::bit_floor(lane->held_bytes(kSmallZone) / 32),
                                    kSmallestGrowth, 4 * kSmallestGrowth);
  if (must_pay && !heap_.maps_pages()) PayWithSlabs(*lane, request, allowance);
  Result<Address> block = GrowAndPlace(*lane, request, need.zone, allowance);
  if (block && *block == 0) return Replenish(request);
  return IsSettled(block) ? block : PlaceWhenFull(*lane, request, block.error());
}

std::size_t Arena::Headroom(const Request& request) {
  const Lock lock(mutex_);
  LiveLedger& ledger = lanes_.commons().ledger;
  const std::size_t reserved = heap_.reserved_bytes();
  const auto headroom_at = [&, strain = strain_](std::size_t peak) {
    return SaturatingSub(ToleratedBytes(peak, strain), reserved);
  };
  // Counting the live bytes disturbs every busy lane, so it is done only if the answer matters.
  std::size_t peak = ledger.peak();
  if (headroom_at(peak) < request.bytes + 2 * kSmallestGrowth &&
      headroom_at(peak + request.bytes) > 0) {
    peak = std::max(peak, ledger.CountLive() + request.bytes);
  }
  return std::min(headroom_at(peak), SaturatingSub(limit_, reserved));
}

// Slabs cannot move, so those that hold no block go back. The lane gives up only what completes
// such a slab: without its other holes, it would put its next blocks into its largest ones.
void Arena::PayWithSlabs(Lane& lane, const Request& request, Allowance& allowance) {
  const std::vector<SpareSlab> own_slabs = SlabsHeldBackBy(lane, heap_);
  if (!own_slabs.empty()) LetFencesFinish(lane.LastFree());
  const bool any_spare = !own_slabs.empty() || heap_.release_would_wait();

  // The driver's free waits for the device, and even the look at whether that would stall fences
  // it.
  const bool may_fence = IsFarTooLarge() || !device_.KnowsBareHandlesBesides(lane.stream());
  bool may_release = !backend_.free_waits();
  if (!may_release && may_fence && any_spare) {
    const Result<bool> idle = device_.AwaitIdle(kind_, kNoWait);
    may_release = idle && *idle;
  }

  allowance.excess = SaturatingSub(heap_.reserved_bytes(), Tolerated());
  const std::size_t growth = std::max(NeedOf(request).bytes, kSmallestGrowth);
  const std::size_t owed = allowance.excess + growth - allowance.headroom;
  for (std::size_t given = 0; const SpareSlab& slab : own_slabs) {
    if (!may_release || given >= owed) break;
    bool whole = true;
    for (const auto& [granules, zone] : slab.in_lane) {
      RangeSet::Node node = RangeSet::Node::New();
      whole = whole && lane.Surrender(granules, zone, /*only_idle=*/true);
      if (whole) heap_.idle().Insert(granules, std::move(node));
    }
    if (whole) given += slab.bytes;
  }
  // Slabs that will not go stay where they are, and a trim reports why.
  const Result<std::size_t> released = heap_.Release(owed, may_release);
  if (released && *released > 0) ++strain_.payments;
  allowance.headroom = Headroom(request);
  if (allowance.headroom >= growth) return;

  allowance.stranded =
      (any_spare && !may_release) || lane.pending_bytes() + recalled_.bytes() > request.bytes / 2;
  // The slabs are tried again at the next synchronisation. That is not repeated for a peak that has
  // been seen before, or a loop would give its slabs back and get them again on every turn.
  const std::size_t peak = std::max(lanes_.peak_live_bytes(), request.bytes);
  if (allowance.stranded && may_fence && peak > peak_at_last_trim_) {
    peak_at_last_trim_ = peak;
    trim_wanted_ = Tolerated() + request.bytes / 4;
  }
}

std::size_t Arena::Tolerated() const { return ToleratedBytes(lanes_.peak_live_bytes(), strain_); }

// It loops because another thread may take what the growth was meant to extend.
Result<Address> Arena::GrowAndPlace(Lane& lane, const Request& request, Zone zone,
                                    Allowance allowance) {
  Need need = NeedOf(request);
  need.zone = zone;
  for (;;) {
    const std::size_t before = heap_.reserved_bytes();
    USMM_TRY(GrowOnce(lane, need, allowance));
    if (const Address block = lane.Allocate(this, request, zone)) return block;
    // A slab that the driver has misaligned does not serve, and the next has to be paid for anew.
    if (!heap_.maps_pages() && !allowance.tight) return Address{0};
    allowance.headroom =
        SaturatingSub(allowance.headroom, SaturatingSub(heap_.reserved_bytes(), before));
  }
}

Result<void> Arena::GrowOnce(Lane& lane, const Need& need, const Allowance& allowance) {
  Deferred<Range>::Node node = NewNode<Deferred<Range>::Batches>();
  Deferred<Range>::Batch& gained = node.mapped();

  Holdings holdings;
  if (heap_.maps_pages()) {
    // A graph's memory stays where it is, with its contents.
    const bool pays = allowance.headroom < need.bytes + 2 * kSmallestGrowth && !lane.in_graph();
    // A lane can have very many holes, and small ones matter only when memory has run out.
    const std::size_t at_least = allowance.tight ? kGranule : kSmallestGrowth / 2;
    for (const Zone zone : kAllZones) {
      if (pays || zone == need.zone) holdings.free[zone] = lane.FreeRanges(zone, at_least);
    }
    const bool only_idle = !heap_.moves_busy_pages();
    if (pays && only_idle) LetFencesFinish(lane.LastFree());
    if (pays && (!only_idle || AllPassed(lane.LastFree()))) {
      holdings.surrender = [&, only_idle](Range granules, Zone zone) {
        std::optional<Points> after = lane.Surrender(granules, zone, only_idle);
        if (after) gained.after = *after;
        return after;
      };
    }
  }

  // What the lane does not get, because something fails, waits among the recalled memory.
  const absl::Cleanup keep_the_rest = [&] {
    if (gained.items.empty()) return;
    for (const Range& range : gained.items) gained.bytes += range.size();
    const Lock lock(mutex_);
    recalled_.Add(std::move(node));
  };
  const Result<std::size_t> moved = heap_.Grow(need, allowance, holdings, gained.items);
  NoteReservedBytes();
  if (moved && *moved > 0) {
    strain_.payments += *moved;
    if (lane.ordered() && !allowance.scattered && !allowance.tight)
      strain_.NoteMoves(*moved, lanes_.Stats().allocations);
  }
  if (moved && gained.after.empty() &&
      (need.zone == kSmallZone || lane.in_graph() || allowance.scattered)) {
    KeepBackRest(lane, need, gained.items);
  }
  for (const Tick tick = gained.after.empty() ? 0 : gained.after.front().tick;
       !gained.items.empty(); gained.items.pop_back()) {
    USMM_TRY(AddToLane(lane, gained.items.back(), tick));
  }
  USMM_TRY(moved);
  return {};
}

// One free makes all of a lane's free memory wait for its stream, or its graph. So of idle memory
// it gets no more than a loan, unless it is likely to be the only lane that needs any.
void Arena::KeepBackRest(const Lane& lane, const Need& need, std::vector<Range>& gained) {
  if (gained.empty()) return;
  const Address begin = AlignUp(std::ranges::min(gained, {}, &Range::begin).begin, need.alignment);
  // Whole blocks of this size, so that the cut wastes no room for one.
  const std::size_t blocks = std::max<std::size_t>(LoanFor(lane, need.zone) / need.bytes, 1);
  const Address end = AlignUp(begin + blocks * need.bytes, kGranule);
  for (std::size_t i = gained.size(); i-- > 0;) {
    if (gained[i].end <= end) continue;
    heap_.idle().Insert(gained[i].Clip({end, UINTPTR_MAX}));
    gained[i].end = end;
    if (gained[i].empty()) gained.erase(gained.begin() + static_cast<std::ptrdiff_t>(i));
  }
}

Result<Address> Arena::PlaceWhenFull(Lane& lane, const Request& request, const Error& failure) {
  {
    const Lock lock(mutex_);
    // Emptying every lane for a request that cannot fit would only slow the next ones.
    if (lanes_.commons().ledger.CountLive() + request.bytes > limit_ &&
        lanes_.Stats().live_bytes + request.bytes > limit_) {
      return failure;
    }
    lane.Collect();
    RecallAll(/*except=*/heap_.moves_busy_pages() || lane.in_graph() ? &lane : nullptr);
    if (Result<Address> block = Borrow(lane, request, /*from_any_zone=*/true); IsSettled(block)) {
      return block;
    }
  }

  // With no headroom, all spare pages pay. Another zone's last page may have room that this lacks.
  const Allowance tight = {.limit = limit_, .tight = true};
  const Zone zone = rounding_.ZoneOf(request.bytes);
  Result<Address> block = GrowAndPlace(lane, request, zone, tight);
  if (IsSettled(block)) return block;
  if (heap_.maps_pages()) {
    Result<Address> other = GrowAndPlace(lane, request, Other(zone), tight);
    if (IsSettled(other)) return other;
  }
  // Under a limit the shortfall is known, give or take a page. With a full device it is not.
  for (std::size_t least = kGranule; !heap_.maps_pages(); least *= 2) {
    const std::size_t shortfall = block.error().requested_bytes;
    least = std::max(least, shortfall > 0 ? shortfall : request.bytes / 2);
    USMM_ASSIGN(const std::size_t released,
                heap_.Release(least, request.attempt == Request::Attempt::kMayWait));
    if (released == 0) break;
    block = GrowAndPlace(lane, request, zone, tight);
    if (IsSettled(block)) return block;
  }
  const Lock lock(mutex_);
  const Address in_hole = PlaceInAnyHole(lane, request);
  return in_hole != 0 ? in_hole : block;
}

}  // namespace usmm::internal
