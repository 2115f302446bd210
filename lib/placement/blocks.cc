#include "lib/placement/blocks.h"

#include <bit>

#include "lib/base/host_heap.h"

namespace usmm::internal {

Address Blocks::AllocateThoroughly(std::size_t bytes, std::size_t alignment) {
  Prepare();
  return Index(placement_.TakeThoroughly(rounding_.Footprint(bytes), alignment), bytes);
}

Blocks::Entry* Blocks::FindLive(Address address) {
  Entry* entry = &Find(address);
  if (entry->key == 0) {
    const Placement::Id node = placement_.FindUsed(address);
    if (node == Placement::kNone) return nullptr;
    entry = &Find(placement_.begin(node));
  }
  const bool live = (entry->key & kFreed) == 0 && address - entry->address() < SizeOf(*entry);
  return live ? entry : nullptr;
}

std::size_t Blocks::SizeOf(const Entry& entry) const {
  if ((entry.key & kHuge) == 0) return entry.bytes;
  const std::size_t footprint = placement_.size(entry.node);
  return footprint - static_cast<std::uint32_t>(footprint - entry.bytes);
}

void Blocks::PrepareForAdd() {
  constexpr std::size_t kNodesPerAllocation = 2;
  Prepare();
  placement_.ReserveNodes(Placement::kNodesPerAdd + kNodesPerAllocation);
}

void Blocks::Add(const Extent& extent) {
  placement_.Add(extent);
  held_bytes_ += extent.range.size();
  ResizeCache();
}

std::vector<Range> Blocks::RemoveFreeGranules() {
  DrainCache();
  std::vector<Range> removed = placement_.RemoveFreeGranules();
  for (const Range& range : removed) held_bytes_ -= range.size();
  ResizeCache();
  return removed;
}

Range Blocks::RemoveFreeGranules(std::size_t bytes) {
  const Range removed = placement_.RemoveFreeGranules(bytes);
  held_bytes_ -= removed.size();
  ResizeCache();
  return removed;
}

void Blocks::DrainCacheFor(std::size_t bytes) {
  if (bytes > cache_.largest()) DrainCache();
}

void Blocks::DrainCache() {
  cache_.Drain([&](Address block) { Merge(Find(block)); });
}

// Cached blocks keep holes from merging, so the cache is on only where it pays.
void Blocks::ResizeCache() {
  constexpr std::size_t kFewestIndexSlots = 32768;
  // Graded sizes reach higher, and the small ones among them leave most of their share unused.
  const std::size_t held_per_cached_byte = rounding_.graded ? 8 : 16;
  const std::size_t budget =
      index_.slots() < kFewestIndexSlots ? 0 : std::bit_floor(held_bytes_) / held_per_cached_byte;
  if (budget == cache_.budget()) return;
  DrainCache();
  cache_ = SizeCache();
  if (budget > 0) IfHeapAllows([&] { cache_ = SizeCache(rounding_, budget); });
}

}  // namespace usmm::internal
