// The blocks inside some extents: a Placement, the index that checks frees, and a small cache of
// exact sizes. Not thread-safe, and no driver calls.
#ifndef USMM_LIB_PLACEMENT_BLOCKS_H_
#define USMM_LIB_PLACEMENT_BLOCKS_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "lib/base/range.h"
#include "lib/placement/block_index.h"
#include "lib/placement/placement.h"

namespace usmm::internal {

class Blocks {
 public:
  using Entry = BlockIndex::Entry;

  static constexpr std::size_t kLargestCached = 64 * kKiB;

  // Flags in an entry's key. A live block with none has a key equal to its address.
  static constexpr Address kFreed = 1;   // Cached, or waiting for work to finish.
  static constexpr Address kHuge = 2;    // Entry::bytes has only the low bits of its size.
  static constexpr Address kMarked = 4;  // For the owner's use.

  // Blocks are rounded up to `unit`, a power of two, after `padding` is added.
  explicit Blocks(std::size_t unit = kSmallestUnit, std::size_t padding = 0);

  // The addresses that a block of `bytes` takes.
  std::size_t Footprint(std::size_t bytes) const { return (bytes + round_up_) & unit_mask_; }

  // These return 0 if there is no room; see Placement::Take and TakeThoroughly.
  Address Allocate(std::size_t bytes);
  Address AllocateThoroughly(std::size_t bytes, std::size_t alignment);

  // The entry of the block that starts at `address`, or one whose key is 0. Valid until a change.
  Entry& Find(Address address) { return index_.Find(address); }
  // The live block around `address`, or null.
  Entry* FindLive(Address address);
  // The size that was requested.
  std::size_t SizeOf(const Entry& entry) const;
  // Makes the block's addresses free for Allocate.
  void Release(Entry& entry);

  void Add(const Extent& extent);
  std::vector<Range> RemoveFreeGranules();
  // Lets cached blocks merge with their neighbours.
  void DrainCache();

  std::size_t unit() const { return -unit_mask_; }
  std::size_t held_bytes() const { return held_bytes_; }
  const Placement& placement() const { return placement_; }

 private:
  // With very many blocks, a merge misses the cache at both neighbours and in their bins. A freed
  // small block then waits for the next request of its size, and touches none of those.
  struct CacheSlot {
    Placement::Id first = Placement::kNone;
    std::uint32_t count = 0;
  };

  Address Index(Placement::Id node, std::size_t bytes);
  void SizeCache();

  std::size_t round_up_;
  std::size_t unit_mask_;
  int unit_bits_;
  std::uint32_t cache_depth_ = 0;
  std::size_t largest_cached_ = 0;  // 0 while the cache is off.
  std::vector<CacheSlot> cache_;    // By footprint, in units.
  std::size_t held_bytes_ = 0;
  BlockIndex index_;
  Placement placement_;
};

inline Address Blocks::Allocate(std::size_t bytes) {
  const std::size_t size = Footprint(bytes);
  if (size <= largest_cached_) {
    if (CacheSlot& slot = cache_[size >> unit_bits_]; slot.count > 0) {
      const Address address = placement_.begin(slot.first);
      slot = {placement_.chain(slot.first), slot.count - 1};
      Entry& entry = index_.Find(address);
      entry.key = address;
      entry.bytes = static_cast<std::uint32_t>(bytes);
      return address;
    }
  }
  index_.MakeRoom();
  return Index(placement_.Take(size), bytes);
}

inline Address Blocks::Index(Placement::Id node, std::size_t bytes) {
  if (node == Placement::kNone) [[unlikely]] {
    return 0;
  }
  const Address address = placement_.begin(node);
  index_.Insert(
      {address | (bytes > UINT32_MAX ? kHuge : 0), node, static_cast<std::uint32_t>(bytes)});
  return address;
}

inline void Blocks::Release(Entry& entry) {
  const Placement::Id node = entry.node;
  if (const std::size_t size = Footprint(entry.bytes);
      size <= largest_cached_ && (entry.key & kHuge) == 0) {
    if (CacheSlot& slot = cache_[size >> unit_bits_]; slot.count < cache_depth_) {
      entry.key |= kFreed;
      placement_.chain(node) = slot.first;
      slot = {node, slot.count + 1};
      return;
    }
  }
  index_.Erase(entry);
  placement_.Release(node);
}

}  // namespace usmm::internal

#endif  // USMM_LIB_PLACEMENT_BLOCKS_H_
