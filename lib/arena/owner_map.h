// The process-wide map from an address to the lane that last held its granule. Reads take no lock.
//
// An answer is only a lead, which the lane checks under its own lock: lanes are never deleted, so a
// stale one is safe to ask. Null means that no arena has memory there.
#ifndef USMM_LIB_ARENA_OWNER_MAP_H_
#define USMM_LIB_ARENA_OWNER_MAP_H_

#include <array>
#include <atomic>
#include <cstddef>

#include "lib/base/range.h"
#include "usmm/result.h"

namespace usmm::internal {

class Lane;

class OwnerMap {
 public:
  static Lane* Find(Address address) {
    if (address >= kAddressLimit) return nullptr;
    const Leaf* leaf = root_[address >> kLeafShift].load(std::memory_order_acquire);
    return leaf != nullptr ? (*leaf)[SlotOf(address)].load(std::memory_order_acquire) : nullptr;
  }

  // `granules` belong to the caller's heap, so no one else sets them meanwhile.
  static Result<void> Set(Range granules, Lane* lane);

 private:
  // A leaf covers 16 GiB. Only the parts of it that are written take memory.
  static constexpr int kLeafShift = 34;
  using Leaf = std::array<std::atomic<Lane*>, std::size_t{1} << (kLeafShift - kGranuleBits)>;

  static std::size_t SlotOf(Address address) {
    return (address >> kGranuleBits) % std::tuple_size_v<Leaf>;
  }

  static inline constinit std::array<std::atomic<Leaf*>, (kAddressLimit >> kLeafShift)> root_ = {};
};

}  // namespace usmm::internal

#endif  // USMM_LIB_ARENA_OWNER_MAP_H_
