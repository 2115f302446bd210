#include "lib/placement/blocks.h"

#include <algorithm>
#include <bit>

#include "lib/base/host_heap.h"

namespace usmm::internal {

void Blocks::Prepare(Zone zone) {
  if (!index_.has_room()) index_.Grow();
  if (!placements_[zone].has_spare_node()) placements_[zone].ReserveNodes(1);
}

Address Blocks::Allocate(std::size_t bytes) {
  const Zone zone = rounding_.ZoneOf(bytes);
  if (held_bytes_[zone] == 0) return 0;
  Prepare(zone);
  return TryAllocate(bytes);
}

Address Blocks::AllocateThoroughly(std::size_t bytes, std::size_t alignment, Zone zone) {
  if (held_bytes_[zone] == 0) return 0;
  Prepare(zone);
  const Placement::Id node =
      placements_[zone].TakeThoroughly(rounding_.Footprint(bytes), alignment);
  return Index(node, zone, bytes);
}

Blocks::Entry* Blocks::FindLive(Address address) {
  Entry* entry = &Find(address);
  for (const Zone zone : kAllZones) {
    if (entry->key != 0 || held_bytes_[zone] == 0) continue;
    const Placement::Id node = placements_[zone].FindUsed(address);
    if (node != Placement::kNone) entry = &Find(placements_[zone].begin(node));
  }
  const bool live =
      entry->key != 0 && (entry->key & kFreed) == 0 && address - entry->address() < SizeOf(*entry);
  return live ? entry : nullptr;
}

std::size_t Blocks::SizeOf(const Entry& entry) const {
  if ((entry.key & kOver4GiB) == 0) return entry.bytes;
  const std::size_t footprint = placements_[ZoneOf(entry)].size(NodeOf(entry));
  return footprint - static_cast<std::uint32_t>(footprint - entry.bytes);
}

void Blocks::PrepareForAdd(Zone zone) {
  constexpr std::size_t kNodesPerAllocation = 2;
  Prepare(zone);
  placements_[zone].ReserveNodes(Placement::kNodesPerAdd + kNodesPerAllocation);
}

void Blocks::Add(const Extent& extent, Zone zone) {
  placements_[zone].Add(extent);
  held_bytes_[zone] += extent.range.size();
  ResizeCache();
}

std::vector<Range> Blocks::RemoveFreeGranules(Zone zone) {
  if (held_bytes_[zone] == 0) return {};
  if (zone == kSmallZone) DrainCache();
  std::vector<Range> removed = placements_[zone].RemoveFreeGranules();
  for (const Range& range : removed) held_bytes_[zone] -= range.size();
  ResizeCache();
  return removed;
}

bool Blocks::RemoveIfFree(Range granules, Zone zone) {
  if (held_bytes_[zone] == 0 || !placements_[zone].RemoveIfFree(granules)) return false;
  held_bytes_[zone] -= granules.size();
  ResizeCache();
  return true;
}

std::vector<Range> Blocks::FreeRanges(Zone zone, std::size_t at_least) {
  return held_bytes_[zone] > 0 ? placements_[zone].FreeRanges(at_least) : std::vector<Range>();
}

std::size_t Blocks::LargestFree(Zone zone) {
  return held_bytes_[zone] > 0 ? placements_[zone].LargestFree() : 0;
}

void Blocks::DrainCacheFor(std::size_t bytes) {
  if (bytes > cache_.largest()) DrainCache();
}

void Blocks::DrainCache() {
  cache_.Drain([&](Address block) { Merge(Find(block)); });
}

void Blocks::ShrinkTables() {
  if (!index_.is_oversized()) return;
  DrainCache();
  for (const Zone zone : kAllZones) {
    placements_[zone].Compact(
        [&](Address block, Placement::Id node) { Find(block).node = node | zone; });
  }
  index_.Shrink();
  ResizeCache();
}

// Cached blocks keep holes from merging, so the cache is on only where it pays.
void Blocks::ResizeCache() {
  constexpr std::size_t kFewestIndexSlots = 32768;
  // Size classes reach higher, and the small ones among them leave most of their share unused.
  const std::size_t held_per_cached_byte = rounding_.size_classes ? 8 : 16;
  const std::size_t budget = index_.slots() < kFewestIndexSlots
                                 ? 0
                                 : std::bit_floor(held_bytes_[kSmallZone]) / held_per_cached_byte;
  if (budget == cache_.budget()) return;
  DrainCache();
  cache_ = SizeCache();
  if (budget > 0) IfHeapAllows([&] { cache_ = SizeCache(rounding_, budget); });
}

bool Blocks::IsConsistent() {
  const auto has_its_node = [&](const Entry& entry) {
    return entry.key == 0 || placements_[ZoneOf(entry)].begin(NodeOf(entry)) == entry.address();
  };
  return std::ranges::all_of(entries(), has_its_node) &&
         std::ranges::all_of(kAllZones, [&](Zone zone) {
           return held_bytes_[zone] == 0 || placements_[zone].IsConsistent();
         });
}

}  // namespace usmm::internal
