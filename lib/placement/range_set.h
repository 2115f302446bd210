// A set of addresses as merged ranges, found by address or by size. For the slow paths, where
// ranges come and go in any pieces. Not thread-safe.
#ifndef USMM_LIB_PLACEMENT_RANGE_SET_H_
#define USMM_LIB_PLACEMENT_RANGE_SET_H_

#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "lib/base/range.h"

namespace usmm::internal {

class RangeSet {
 public:
  // Ranges never merge across either end of a region.
  void AddRegion(Range region);
  void RemoveRegion(Range region);
  bool IsWall(Address address) const { return walls_.contains(address); }
  Extent ExtentOf(Range range) const { return {range, IsWall(range.begin), IsWall(range.end)}; }

  // `range` is outside the set for Insert, and inside one of its ranges for Erase.
  void Insert(Range range);
  void Erase(Range range);

  // The range around `address`, or an empty one.
  Range Around(Address address) const;
  // `range` with the ranges that adjoin it, where no wall stands between.
  Range Widen(Range range) const;
  // The smallest range that fits. The one that ends at `last_resort` only if no other does.
  std::optional<Range> BestFit(std::size_t bytes, std::size_t alignment, Address last_resort) const;

  std::vector<Range> SmallestFirst() const;
  std::size_t bytes() const { return bytes_; }
  std::size_t Largest() const { return by_size_.empty() ? 0 : by_size_.rbegin()->first; }

 private:
  void Link(Range range);
  void Unlink(Range range);

  std::size_t bytes_ = 0;
  absl::btree_map<Address, Address> by_end_;                  // To the begin.
  absl::btree_set<std::pair<std::size_t, Address>> by_size_;  // With the begin.
  absl::flat_hash_map<Address, int> walls_;                   // To how many regions end there.
};

}  // namespace usmm::internal

#endif  // USMM_LIB_PLACEMENT_RANGE_SET_H_
