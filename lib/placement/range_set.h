// A set of addresses as merged ranges, found by address or by size. For the slow paths, where
// ranges come and go in any pieces. Not thread-safe.
//
// A change that has to allocate does so before it touches anything. A caller who cannot afford
// that to fail passes in the nodes, made beforehand.
#ifndef USMM_LIB_PLACEMENT_RANGE_SET_H_
#define USMM_LIB_PLACEMENT_RANGE_SET_H_

#include <array>
#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "lib/base/host_heap.h"
#include "lib/base/range.h"

namespace usmm::internal {

class RangeSet {
  using ByEnd = std::map<Address, Address>;                  // To the begin.
  using BySize = std::set<std::pair<std::size_t, Address>>;  // With the begin.
  using Walls = std::multiset<Address>;  // Once for each region that ends there.

 public:
  // The memory for one range, or nothing.
  struct Node {
    static Node New() { return {NewNode<ByEnd>(), NewNode<BySize>()}; }

    ByEnd::node_type by_end;
    BySize::node_type by_size;
  };
  using WallNodes = std::array<Walls::node_type, 2>;
  static WallNodes NewWalls() { return {NewNode<Walls>(), NewNode<Walls>()}; }

  // Ranges never merge across either end of a region.
  void AddRegion(Range region, WallNodes nodes = NewWalls());
  void RemoveRegion(Range region);
  bool IsWall(Address address) const { return walls_.contains(address); }
  Extent ExtentOf(Range range) const { return {range, IsWall(range.begin), IsWall(range.end)}; }

  // `range` is outside the set for Insert, and inside one of its ranges for Erase. Erase returns
  // what an Insert that undoes it at once would need.
  void Insert(Range range, Node node = Node());
  Node Erase(Range range, Node node = Node());

  // The range around `address`, or an empty one.
  Range Around(Address address) const;
  // `range` with the ranges that adjoin it, where no wall stands between.
  Range Widen(Range range) const;
  bool Overlaps(Range range) const;
  // The smallest range that fits.
  std::optional<Range> BestFit(std::size_t bytes, std::size_t alignment) const;

  // Its addresses inside `bounds`, in order.
  std::vector<Range> Within(Range bounds) const;
  std::size_t bytes() const { return bytes_; }
  std::size_t Largest() const { return by_size_.empty() ? 0 : by_size_.rbegin()->first; }

 private:
  void Link(Range range, Node node);
  Node Unlink(Range range);

  std::size_t bytes_ = 0;
  ByEnd by_end_;
  BySize by_size_;
  Walls walls_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_PLACEMENT_RANGE_SET_H_
