#include "lib/arena/arena.h"

#include <algorithm>
#include <utility>

#include "lib/arena/owner_map.h"
#include "lib/base/try.h"

namespace usmm::internal {

// The CPU may write to host and shared blocks as soon as it has them, out of any stream's order.
Arena::Arena(Backend& backend, const Options& options)
    : lanes_({.arena = this,
              .stream = nullptr,
              .ordered = options.heap.kind == Kind::kDevice,
              .quick = options.quick,
              .rounding = options.rounding},
             backend.survives_fork_and_exit()),
      backend_(backend),
      annotations_(options.checker),
      rounding_(options.rounding),
      supply_mutex_(backend.survives_fork_and_exit()),
      heap_mutex_(backend.survives_fork_and_exit()),
      heap_(
          backend, options.heap, heap_mutex_,
          [this](Range memory) { annotations_.Acquired(memory); },
          [this](Range memory) {
            annotations_.Releasing(memory);
            Disown(memory.Granules());
          }),
      limit_(options.limit) {}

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

Block Arena::Locate(Address address) {
  Lane* lane = OwnerMap::Find(address);
  return lane != nullptr ? lane->Locate(address) : Block();
}

Result<void*> Arena::Allocate(const Request& request) {
  USMM_ASSIGN(const Address block, Place(request));
  return Announce(block, request);
}

Result<void*> Arena::AllocateQuickly(StreamState* stream, std::size_t bytes) {
  Lane* lane = lanes_.Hint(stream);
  return ToPointer(lane != nullptr ? lane->Allocate(this, stream, bytes) : 0);
}

void* Arena::AllocateWithoutGrowing(const Request& request) {
  if (const Address block = PlaceInLane(request)) return Announce(block, request);
  const Result<Address> block = PlaceWithoutGrowing(request);
  return block ? Announce(*block, request) : nullptr;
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
  return lane->Free(block, disposal.after, disposal.parked) ? Result<void>() : LostRace();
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
  const Lock lock(heap_mutex_);
  for (const Row& row : lanes_.rows()) row.lane->List(which, blocks);
  return blocks;
}

Points Arena::Awaited() {
  Points awaited;
  const Lock lock(heap_mutex_);
  recalled_.ListAwaited(awaited);
  for (const Row& row : lanes_.rows()) row.lane->ListAwaited(awaited);
  return awaited;
}

// Other lanes collect when they miss. This one would place blocks badly until then.
void Arena::CollectPlainFrees() {
  if (Lane* lane = lanes_.Find(nullptr)) lane->Collect();
}

Result<void> Arena::Reserve(std::size_t bytes, WaitBudget& /*budget*/) {
  const Lock supply(supply_mutex_);
  const Lock lock(heap_mutex_);
  return heap_.Grow({bytes, rounding_.unit, {}}, limit_, /*tight=*/false);
}

Result<std::size_t> Arena::Trim(std::size_t bytes_to_keep, bool may_wait) {
  const Lock supply(supply_mutex_);
  const Lock lock(heap_mutex_);
  if (heap_.reserved_bytes() <= bytes_to_keep) return std::size_t{0};
  RecallAll();
  RetireSpentLanes();
  return heap_.Release(heap_.reserved_bytes() - bytes_to_keep, may_wait);
}

Allocator::ReleaseNeeds Arena::release_needs() {
  const Lock lock(heap_mutex_);
  return heap_.release_would_wait() ? ReleaseNeeds::kIdleDevice : ReleaseNeeds::kNothing;
}

void Arena::Close() {
  const Lock lock(heap_mutex_);
  for (const Row& row : lanes_.rows()) row.lane->StopQuickFrees();
}

void Arena::Abandon() {
  const Lock supply(supply_mutex_);
  const Lock lock(heap_mutex_);
  heap_.Abandon();
}

bool Arena::SetLimit(std::size_t bytes) {
  const Lock supply(supply_mutex_);
  const Lock lock(heap_mutex_);
  if (heap_.reserved_bytes() > bytes) return false;
  limit_ = bytes;
  return true;
}

Result<void> Arena::SetPeerAccess(const std::shared_ptr<Backend>& peer, bool allowed) {
  const Lock supply(supply_mutex_);
  const Lock lock(heap_mutex_);
  return heap_.SetPeerAccess(peer, allowed);
}

PoolStats Arena::Stats() {
  PoolStats stats = lanes_.Stats();
  stats.pending_bytes += recalled_.bytes();
  stats.reserved_bytes = heap_.reserved_bytes();
  stats.peak_reserved_bytes = heap_.peak_reserved_bytes();
  return stats;
}

std::size_t Arena::LargestFree() {
  const Lock lock(heap_mutex_);
  std::size_t largest = heap_.largest_idle();
  for (const Row& row : lanes_.rows()) largest = std::max(largest, row.lane->LargestFree());
  return largest;
}

Result<void> Arena::ResetPeaks() {
  const Lock lock(heap_mutex_);
  lanes_.ResetPeak();
  heap_.ResetPeak();
  return {};
}

Address Arena::PlainAllocationOf(Address block) {
  const Lock lock(heap_mutex_);
  return heap_.SlabAround(block).begin;
}

}  // namespace usmm::internal
