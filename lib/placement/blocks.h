// The blocks inside some extents: a Placement for each zone, the index that checks frees, and a
// small cache of exact sizes. Not thread-safe, and no driver calls.
#ifndef USMM_LIB_PLACEMENT_BLOCKS_H_
#define USMM_LIB_PLACEMENT_BLOCKS_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "lib/base/range.h"
#include "lib/placement/block_index.h"
#include "lib/placement/placement.h"
#include "lib/placement/rounding.h"
#include "lib/placement/size_cache.h"

namespace usmm::internal {

class Blocks {
 public:
  using Entry = BlockIndex::Entry;

  // Flags in an entry's key. A live block with none has a key equal to its address.
  static constexpr Address kFreed = 1;     // Cached, or waiting for work to finish.
  static constexpr Address kOver4GiB = 2;  // Entry::bytes has only the low bits of its size.
  // For the owner's use.
  static constexpr Address kNoted = 4;
  static constexpr Address kParked = 8;

  explicit Blocks(Rounding rounding) : rounding_(rounding) {}

  // Allocates in the request's own zone, in constant time, and takes no host memory. 0 if it finds
  // no room, or the tables are full.
  Address TryAllocate(std::size_t bytes);
  // The same, but it enlarges the tables.
  Address Allocate(std::size_t bytes);
  // 0 only if nothing in that zone fits.
  Address AllocateThoroughly(std::size_t bytes, std::size_t alignment, Zone zone);

  // The entry of the block that starts at `address`, or one whose key is 0. Valid until a change.
  Entry& Find(Address address) { return index_.Find(address); }
  // The same for a live block with no flags, or else null.
  Entry* FindUnflagged(Address address) { return index_.FindKey(address); }
  // The live block around `address`, or null.
  Entry* FindLive(Address address);
  // The size that was requested.
  std::size_t SizeOf(const Entry& entry) const;
  static Zone ZoneOf(const Entry& entry) { return static_cast<Zone>(entry.node & kZoneBit); }
  // Makes the block's addresses free for Allocate.
  void Release(Entry& entry) {
    (entry.key & kOver4GiB) != 0 ? Merge(entry) : ReleaseUnder4GiB(entry);
  }
  void ReleaseUnder4GiB(Entry& entry);
  // Ends the block's life, but keeps its addresses until Release.
  void Withhold(Entry& entry) { entry.key |= kFreed; }

  const MetadataVector<Entry>& entries() const { return index_.entries(); }

  // Secures the host memory for one Add and one allocation in the zone, which then cannot throw.
  void PrepareForAdd(Zone zone);
  void Add(const Extent& extent, Zone zone);
  // Gives up every whole free granule.
  std::vector<Range> RemoveFreeGranules(Zone zone);
  // Gives up exactly these granules, if they are free.
  bool RemoveIfFree(Range granules, Zone zone);
  // The tail, and the other free ranges with at least `at_least` bytes.
  std::vector<Range> FreeRanges(Zone zone, std::size_t at_least);
  // Lets cached blocks merge with their neighbours, if a request is too large for the cache.
  void DrainCacheFor(std::size_t bytes);
  // Gives back host memory that a burst of blocks has left unused.
  void ShrinkTables();

  const Rounding& rounding() const { return rounding_; }
  std::size_t held_bytes(Zone zone) const { return held_bytes_[zone]; }
  Range tail(Zone zone) const { return held_bytes_[zone] > 0 ? placements_[zone].tail() : Range(); }
  std::size_t LargestFree(Zone zone);
  // Linear time.
  bool IsConsistent();

 private:
  // A Placement::Id is a multiple of its node's size, which leaves this bit of Entry::node free.
  static constexpr std::uint32_t kZoneBit = 1;
  static Placement::Id NodeOf(const Entry& entry) { return entry.node & ~kZoneBit; }

  Address Take(Zone zone, std::size_t size, std::size_t bytes);
  Address Index(Placement::Id node, Zone zone, std::size_t bytes);
  void Merge(Entry& entry);
  void DrainCache();
  void Prepare(Zone zone);
  void ResizeCache();

  Rounding rounding_;
  SizeCache cache_;
  BlockIndex index_;
  PerZone<Placement> placements_;
  PerZone<std::size_t> held_bytes_ = {};
};

inline Address Blocks::TryAllocate(std::size_t bytes) {
  const std::size_t size = rounding_.Footprint(bytes);
  if (const Address cached = cache_.Pop(size)) {
    Entry& entry = index_.Find(cached);
    entry.key = cached;
    entry.bytes = static_cast<std::uint32_t>(bytes);
    return cached;
  }
  // A branch, as an index would put the choice of zone in front of every load that follows.
  return rounding_.ZoneOf(bytes) == kSmallZone ? Take(kSmallZone, size, bytes)
                                               : Take(kLargeZone, size, bytes);
}

inline Address Blocks::Take(Zone zone, std::size_t size, std::size_t bytes) {
  if (!index_.has_room() || !placements_[zone].has_spare_node()) [[unlikely]] {
    return 0;
  }
  return Index(placements_[zone].Take(size), zone, bytes);
}

inline Address Blocks::Index(Placement::Id node, Zone zone, std::size_t bytes) {
  if (node == Placement::kNone) [[unlikely]] {
    return 0;
  }
  const Address address = placements_[zone].begin(node);
  index_.Insert({address | (bytes > UINT32_MAX ? kOver4GiB : 0), node | zone,
                 static_cast<std::uint32_t>(bytes)});
  return address;
}

inline void Blocks::ReleaseUnder4GiB(Entry& entry) {
  if (entry.bytes <= cache_.largest() &&
      cache_.Push(rounding_.Footprint(entry.bytes), entry.address())) {
    entry.key |= kFreed;
  } else {
    Merge(entry);
  }
}

inline void Blocks::Merge(Entry& entry) {
  const Zone zone = ZoneOf(entry);
  const Placement::Id node = NodeOf(entry);
  index_.Erase(entry);
  zone == kSmallZone ? placements_[kSmallZone].Release(node)
                     : placements_[kLargeZone].Release(node);
}

}  // namespace usmm::internal

#endif  // USMM_LIB_PLACEMENT_BLOCKS_H_
