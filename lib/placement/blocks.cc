#include "lib/placement/blocks.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace usmm::internal {

Blocks::Blocks(std::size_t unit, std::size_t padding)
    : round_up_(padding + unit - 1), unit_mask_(~(unit - 1)), unit_bits_(std::countr_zero(unit)) {}

Address Blocks::AllocateThoroughly(std::size_t bytes, std::size_t alignment) {
  index_.MakeRoom();
  return Index(placement_.TakeThoroughly(Footprint(bytes), alignment), bytes);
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

void Blocks::Add(const Extent& extent) {
  placement_.Add(extent);
  held_bytes_ += extent.range.size();
  SizeCache();
}

std::vector<Range> Blocks::RemoveFreeGranules() {
  DrainCache();
  std::vector<Range> removed = placement_.RemoveFreeGranules();
  for (const Range& range : removed) held_bytes_ -= range.size();
  SizeCache();
  return removed;
}

void Blocks::DrainCache() {
  for (CacheSlot& slot : cache_) {
    for (; slot.count > 0; --slot.count) {
      const Placement::Id node = std::exchange(slot.first, placement_.chain(slot.first));
      index_.Erase(Find(placement_.begin(node)));
      placement_.Release(node);
    }
  }
}

// Cached blocks keep holes from merging, so the cache is on only where it pays, and even when full
// it holds at most a sixteenth of the memory.
void Blocks::SizeCache() {
  constexpr std::size_t kFewestIndexSlots = 32768;
  constexpr std::size_t kDeepest = 64;
  constexpr std::size_t kShallowest = 2;

  const std::size_t slots = (kLargestCached >> unit_bits_) + 1;
  const std::size_t depth = std::min(kDeepest, held_bytes_ / 16 / (slots * kLargestCached / 2));
  if (index_.slots() < kFewestIndexSlots || depth < kShallowest) {
    DrainCache();
    largest_cached_ = 0;
    return;
  }
  cache_.resize(slots);
  cache_depth_ = static_cast<std::uint32_t>(depth);
  largest_cached_ = kLargestCached;
}

}  // namespace usmm::internal
