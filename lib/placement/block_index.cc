#include "lib/placement/block_index.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace usmm::internal {

// Each collision is a mispredicted branch, so a table stays sparse while it fits the cache. A large
// one is dense, since there its size is what costs.
void BlockIndex::Grow() {
  constexpr std::size_t kFewestSlots = 64;
  constexpr std::size_t kMostSparseSlots = 8192;
  constexpr std::size_t kMostCachedSlots = 65536;

  const std::size_t slots = std::max(kFewestSlots, 2 * entries_.size());
  const MetadataVector<Entry> old = std::exchange(entries_, MetadataVector<Entry>(slots));
  mask_ = slots - 1;
  shift_ = std::countl_zero(mask_);
  room_ = slots / 8 * (slots <= kMostSparseSlots ? 1 : (slots <= kMostCachedSlots ? 2 : 5));
  for (const Entry& entry : old) {
    if (entry.key != 0) Insert(entry);
  }
}

}  // namespace usmm::internal
