#include "lib/placement/block_index.h"

#include <bit>
#include <utility>

namespace usmm::internal {
namespace {

constexpr std::size_t kFewestSlots = 64;

// Each collision is a mispredicted branch, so a table stays sparse while it fits the cache. A large
// one is dense, since there its size is what costs.
std::size_t CapacityOf(std::size_t slots) {
  constexpr std::size_t kMostSparseSlots = 8192;
  constexpr std::size_t kMostCachedSlots = 65536;
  return slots / 8 * (slots <= kMostSparseSlots ? 1 : (slots <= kMostCachedSlots ? 2 : 5));
}

}  // namespace

BlockIndex::BlockIndex() { Rehash(kFewestSlots); }

void BlockIndex::Grow() { Rehash(2 * slots()); }

std::size_t BlockIndex::size() const { return CapacityOf(slots()) - room_; }

bool BlockIndex::is_oversized() const {
  constexpr std::size_t kFewestWorthShrinking = 2048;
  return slots() >= kFewestWorthShrinking && size() < CapacityOf(slots()) / 8;
}

void BlockIndex::Shrink() {
  std::size_t fitting = kFewestSlots;
  while (CapacityOf(fitting) < 2 * size()) fitting *= 2;
  Rehash(fitting);
}

void BlockIndex::Rehash(std::size_t slots) {
  const MetadataVector<Entry> old = std::exchange(entries_, MetadataVector<Entry>(slots));
  mask_ = slots - 1;
  shift_ = std::countl_zero(mask_);
  room_ = CapacityOf(slots);
  for (const Entry& entry : old) {
    if (entry.key != 0) Insert(entry);
  }
}

}  // namespace usmm::internal
