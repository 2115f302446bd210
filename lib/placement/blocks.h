// The blocks inside some extents: a Placement, the index that checks frees, and a small cache of
// exact sizes. Not thread-safe, and no driver calls.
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
  static constexpr Address kFreed = 1;  // Cached, or waiting for work to finish.
  static constexpr Address kHuge = 2;   // Entry::bytes has only the low bits of its size.
  // For the owner's use.
  static constexpr Address kNoted = 4;
  static constexpr Address kParked = 8;

  explicit Blocks(Rounding rounding) : rounding_(rounding) {}

  // These return 0 if there is no room; see Placement::Take and TakeThoroughly.
  Address Allocate(std::size_t bytes) {
    Prepare();
    return AllocatePrepared(bytes);
  }
  Address AllocateThoroughly(std::size_t bytes, std::size_t alignment);

  // Whether the tables have room for one more block, as AllocatePrepared needs.
  bool prepared() const { return index_.has_room() && placement_.has_spare_node(); }
  Address AllocatePrepared(std::size_t bytes);

  // The entry of the block that starts at `address`, or one whose key is 0. Valid until a change.
  Entry& Find(Address address) { return index_.Find(address); }
  // The same for a live block with no flags, or else null.
  Entry* FindPlain(Address address) { return index_.FindKey(address); }
  // The live block around `address`, or null.
  Entry* FindLive(Address address);
  // The size that was requested.
  std::size_t SizeOf(const Entry& entry) const;
  // Makes the block's addresses free for Allocate.
  void Release(Entry& entry) { (entry.key & kHuge) != 0 ? Merge(entry) : ReleasePlain(entry); }
  void ReleasePlain(Entry& entry);
  // Ends the block's life, but keeps its addresses until Release.
  void Withhold(Entry& entry) { entry.key |= kFreed; }

  const MetadataVector<Entry>& entries() const { return index_.entries(); }

  // Secures the host memory for one Add and one allocation, which then cannot throw.
  void PrepareForAdd();
  void Add(const Extent& extent);
  std::vector<Range> RemoveFreeGranules();
  // Just `bytes` of them, from the best place. Empty if no range has as many.
  Range RemoveFreeGranules(std::size_t bytes);
  // Lets cached blocks merge with their neighbours, if a request is too large for the cache.
  void DrainCacheFor(std::size_t bytes);

  std::size_t unit() const { return rounding_.unit; }
  std::size_t held_bytes() const { return held_bytes_; }
  Placement& placement() { return placement_; }

 private:
  Address Index(Placement::Id node, std::size_t bytes);
  void Merge(Entry& entry);
  void DrainCache();
  void Prepare();
  void ResizeCache();

  Rounding rounding_;
  SizeCache cache_;
  std::size_t held_bytes_ = 0;
  BlockIndex index_;
  Placement placement_;
};

inline void Blocks::Prepare() {
  if (!index_.has_room()) index_.Grow();
  if (!placement_.has_spare_node()) placement_.ReserveNodes(1);
}

inline Address Blocks::AllocatePrepared(std::size_t bytes) {
  const std::size_t size = rounding_.Footprint(bytes);
  if (const Address cached = cache_.Pop(size)) {
    Entry& entry = index_.Find(cached);
    entry.key = cached;
    entry.bytes = static_cast<std::uint32_t>(bytes);
    return cached;
  }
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

inline void Blocks::ReleasePlain(Entry& entry) {
  if (entry.bytes <= cache_.largest() &&
      cache_.Push(rounding_.Footprint(entry.bytes), entry.address())) {
    entry.key |= kFreed;
  } else {
    Merge(entry);
  }
}

inline void Blocks::Merge(Entry& entry) {
  const Placement::Id node = entry.node;
  index_.Erase(entry);
  placement_.Release(node);
}

}  // namespace usmm::internal

#endif  // USMM_LIB_PLACEMENT_BLOCKS_H_
