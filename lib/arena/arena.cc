#include "lib/arena/arena.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "lib/arena/owner_map.h"
#include "lib/base/try.h"

namespace usmm::internal {

// The CPU may write to host and shared blocks as soon as it has them, out of any stream's order.
Arena::Arena(DeviceStreams& device, const Options& options)
    : lanes_({.arena = this,
              .rounding = options.rounding,
              .ordered = options.heap.kind == Kind::kDevice,
              .allows_hits = options.allows_hits,
              .needed_after_fork = device.backend().survives_fork_and_exit()}),
      device_(device),
      backend_(device.backend()),
      kind_(options.heap.kind),
      annotations_(options.checker),
      rounding_(options.rounding),
      heap_(backend_, options.heap,
            {.on_acquire = [this](Range memory) { annotations_.Acquired(memory); },
             .on_release =
                 [this](Range memory) {
                   annotations_.Releasing(memory);
                   Disown(memory.Granules());
                 }}),
      mutex_(backend_.survives_fork_and_exit()),
      limit_(options.limit) {
  lanes_.commons().has_release_threshold = options.release_threshold != kUnlimited;
}

// A reset frees slabs behind the arena's back, and another may have their addresses by now.
void Arena::Disown(Range memory) {
  if (!backend_.WasReset()) return (void)OwnerMap::Set(memory, nullptr);
  for (Address granule = memory.begin; granule < memory.end; granule += kGranule) {
    const Lane* lane = OwnerMap::Find(granule);
    if (lane != nullptr && (lane->arena() == this || lane->arena() == nullptr)) {
      (void)OwnerMap::Set({granule, granule + kGranule}, nullptr);
    }
  }
}

bool Arena::TryFreeByAddress(const StreamState& stream, Address block) {
  Lane* lane = OwnerMap::Find(block);
  if (lane == nullptr) return false;
  if (std::atomic<Lane*>& hint = FreeHint(stream.key);
      hint != lane && lane->FreesInOrderOn(stream.key)) {
    hint.store(lane, std::memory_order_release);
  }
  return lane->TryFreeOn(stream, block);
}

bool Arena::TryFreeBare(StreamKey stream, NativeStream handle, Address block) {
  std::shared_ptr<Timeline> to_fence;
  Lane* lane = FreeHint(stream).load(std::memory_order_acquire);
  if (lane == nullptr || !lane->FreesInOrderOn(stream) ||
      !lane->TryFreeBare(stream, block, to_fence)) {
    lane = OwnerMap::Find(block);
    if (lane == nullptr || !lane->TryFreeBare(stream, block, to_fence)) return false;
    FreeHint(stream).store(lane, std::memory_order_release);
  }
  // The free is safe without its fence. That only lets the memory change hands sooner.
  if (to_fence) Succeeds([&] { return static_cast<EagerTimeline&>(*to_fence).Touch(handle); });
  return true;
}

Block Arena::Locate(Address address) {
  Lane* lane = OwnerMap::Find(address);
  return lane != nullptr ? lane->Locate(address) : Block();
}

Result<void*> Arena::Allocate(const Request& request) {
  USMM_ASSIGN(const Address block, Place(request));
  return Announce(block, request);
}

void* Arena::Announce(Address block, const Request& request) {
  if (block != 0) {
    annotations_.Allocated({block, block + request.bytes}, rounding_.Footprint(request.bytes),
                           request.stream_state());
  }
  return ToPointer(block);
}

Result<void> Arena::Free(Address block, Disposal& disposal) {
  USMM_TRY(disposal.MarkStream());
  Lane* lane = OwnerMap::Find(block);
  if (lane == nullptr) return LostRace();
  if (annotations_.active()) annotations_.Freeing(lane->Locate(block).range, disposal.after);
  const std::size_t bytes = lane->Free(block, disposal.after, disposal.parked);
  if (bytes == 0) return LostRace();
  // A fence that is recorded only when the memory is needed would cover later work too.
  if (bytes > kLargestSmallBlock && disposal.stream != nullptr) {
    IfHeapAllows([&] { Poll(disposal.after); });
  }
  return {};
}

Result<void> Arena::Annotate(Address block, NotesChange change) {
  Lane* lane = OwnerMap::Find(block);
  return lane != nullptr && lane->Annotate(block, change) ? Result<void>() : LostRace();
}

bool Arena::Park(Address block) {
  Lane* lane = OwnerMap::Find(block);
  return lane != nullptr && lane->Park(block);
}

std::vector<Block> Arena::List(Listing which) {
  std::vector<Block> blocks;
  const Lock lock(mutex_);
  for (Lane* lane : lanes_.all()) lane->List(which, blocks);
  return blocks;
}

Points Arena::Awaited() {
  const Lock lock(mutex_);
  Points awaited = std::exchange(busy_holes_, {});
  recalled_.ListAwaited(awaited);
  for (Lane* lane : lanes_.all()) lane->ListAwaited(awaited);
  return awaited;
}

// Other lanes collect when they miss. This one would place blocks badly until then.
void Arena::CollectPlainFrees() {
  if (Lane* lane = lanes_.Find(kNoStream)) lane->Collect();
}

Result<void> Arena::Reserve(std::size_t bytes, WaitBudget& /*budget*/) {
  const Lock supply(heap_.supply_mutex);
  std::vector<Range> gained;
  RangeSet::Node node = RangeSet::Node::New();
  // The pool is empty, so all that it gains is one range, and needs one node.
  const absl::Cleanup keep = [&] {
    for (const Range& range : gained) {
      IfHeapAllows([&] { heap_.idle().Insert(range, std::exchange(node, {})); });
    }
  };
  const Need need = {bytes, rounding_.unit, kLargeZone};
  USMM_TRY(heap_.Grow(need, {.limit = limit_, .headroom = kUnlimited}, {}, gained));
  initial_bytes_ = heap_.reserved_bytes();
  NoteReservedBytes();
  return {};
}

Result<std::size_t> Arena::Trim(std::size_t bytes_to_keep, bool may_wait) {
  const Lock supply(heap_.supply_mutex);
  const std::size_t excess = SaturatingSub(heap_.reserved_bytes(), bytes_to_keep);
  if (may_wait || excess == 0) trim_wanted_ = kUnlimited;
  if (excess == 0) return std::size_t{0};
  {
    const Lock lock(mutex_);
    busy_holes_.clear();
    RecallAll(/*except=*/nullptr);
    RetireSpentLanes();
    for (Lane* lane : lanes_.all()) lane->ShrinkTables();
  }
  USMM_ASSIGN(const std::size_t released, heap_.Release(excess, may_wait));
  NoteReservedBytes();
  // With no slab that waits for an idle device, a later try would gain nothing.
  if (recalled_.bytes() == 0 && !heap_.release_would_wait()) trim_wanted_ = kUnlimited;
  return released;
}

void Arena::NoteReservedBytes() {
  lanes_.commons().near_limit = heap_.reserved_bytes() > limit_ / 2;
}

Allocator::ReleaseNeeds Arena::release_needs() {
  return heap_.release_would_wait() ? ReleaseNeeds::kIdleDevice : ReleaseNeeds::kNothing;
}

void Arena::Close() {
  const Lock lock(mutex_);
  for (Lane* lane : lanes_.all()) lane->StopHits();
}

void Arena::Abandon() {
  const Lock supply(heap_.supply_mutex);
  heap_.Abandon();
}

bool Arena::SetLimit(std::size_t bytes) {
  const Lock supply(heap_.supply_mutex);
  if (heap_.reserved_bytes() > bytes) return false;
  limit_ = bytes;
  NoteReservedBytes();
  return true;
}

Result<void> Arena::SetReleaseThreshold(std::size_t bytes) {
  lanes_.commons().has_release_threshold = bytes != kUnlimited;
  return {};
}

Result<void> Arena::SetPeerAccess(const std::shared_ptr<Backend>& peer, bool allowed) {
  const Lock supply(heap_.supply_mutex);
  return heap_.SetPeerAccess(peer, allowed);
}

PoolStats Arena::Stats() {
  PoolStats stats = lanes_.Stats();
  stats.pending_bytes += recalled_.bytes();
  stats.graph_bytes += recalled_.graph_bytes();
  stats.reserved_bytes = heap_.reserved_bytes();
  stats.peak_reserved_bytes = std::max(heap_.peak_reserved_bytes(), stats.reserved_bytes);
  return stats;
}

std::size_t Arena::LargestFree() {
  const Lock lock(mutex_);
  std::size_t largest = heap_.idle().Largest();
  for (Lane* lane : lanes_.all()) largest = std::max(largest, lane->LargestFree());
  return largest;
}

Result<void> Arena::ResetPeaks() {
  const Lock lock(mutex_);
  lanes_.commons().ledger.ResetPeak();
  heap_.ResetPeak();
  return {};
}

}  // namespace usmm::internal
