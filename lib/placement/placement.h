// The placement algorithm: which addresses a block gets.
//
// Best fit over size bins, splitting exactly and merging at once. The free range at the highest
// address, the tail, is used last: it is the one that can grow, so a request that it cannot hold
// costs only the difference.
//
// Nodes tile the whole address space in order. Each is free, used, or absent (not ours). All
// metadata is on the host. Not thread-safe, and no driver calls.
#ifndef USMM_LIB_PLACEMENT_PLACEMENT_H_
#define USMM_LIB_PLACEMENT_PLACEMENT_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/container/btree_map.h"
#include "lib/base/metadata_vector.h"
#include "lib/base/range.h"
#include "lib/placement/bins.h"

namespace usmm::internal {

class Placement {
 public:
  using Id = std::uint32_t;
  static constexpr Id kNone = 0;

  Placement();

  // A used node of exactly `size` bytes, or kNone. In constant time, so it may pass over a range
  // that would only just fit.
  Id Take(std::size_t size);
  // Finds a place whenever there is one.
  Id TakeThoroughly(std::size_t size, std::size_t alignment);
  void Release(Id used);

  // Makes absent addresses free.
  void Add(const Extent& extent);
  // Makes every whole free granule absent, and returns them.
  std::vector<Range> RemoveFreeGranules();
  // The same for one range of `size` bytes, if there is one.
  Range RemoveFreeGranules(std::size_t size);

  // The used node around `address`, or kNone. Amortised logarithmic time.
  Id FindUsed(Address address);

  Address begin(Id id) const { return nodes_[id].begin; }
  std::size_t size(Id id) const { return nodes_[id].size; }

  Range tail() const { return RangeOf(tail_); }
  std::size_t LargestFree() const;

  // Whether the structure is sound. Linear time, for tests.
  bool IsConsistent() const;

 private:
  // A node's `link` gives its state. Below kFirstInBin it is free, and names the node before it in
  // its bin; the first free node of a bin has kFirstInBin + bin.
  static constexpr Id kSpare = UINT32_MAX;  // Describes nothing, and waits to be used again.
  static constexpr Id kAbsent = kSpare - 1;
  static constexpr Id kUsed = kSpare - 2;
  static constexpr Id kTail = kSpare - 3;  // Free, in no bin, and possibly empty.
  static constexpr Id kFirstInBin = kTail - BinMap::kBins;

  // How many ranges of the request's own bin Take compares.
  static constexpr int kPatience = 4;

  struct alignas(32) Node {
    Address begin = 0;
    std::size_t size = 0;
    Id prev = kNone;  // By address.
    Id next = kNone;
    Id link = kAbsent;
    Id bin_next = kNone;
  };

  Range RangeOf(Id id) const { return {nodes_[id].begin, nodes_[id].begin + nodes_[id].size}; }
  bool IsBinned(Id id) const { return nodes_[id].link < kTail; }

  void File(Id id);
  void Unfile(Id id);
  // Cuts the first `size` bytes off a node that is in no bin, as a new node.
  Id SplitFront(Id id, std::size_t size, Id state);
  // Drops a node from the address order.
  void Discard(Id id);
  // Ensures that the next splits allocate nothing, so that none can fail halfway.
  void ReserveNodes(std::size_t count);

  // Cuts `range` out of a free node as a used one.
  Id Carve(Id free, Range range);
  void MakeAbsent(Id used);
  // Add and RemoveFreeGranules work with the tail filed like any other range.
  void FileTail();
  void PickTail();
  Id Find(Address address);

  MetadataVector<Node> nodes_;  // Node 0 takes the writes that would need a branch to avoid.
  Id spare_ = kNone;            // Chained through `next`.
  Id tail_ = kNone;
  Id top_ = kNone;  // The last node, always absent.
  BinMap occupied_;
  std::array<Id, BinMap::kBins> bins_ = {};

  // Starting points for Find, which alone keeps them: Take and Release pay nothing for it. One is
  // stale once its node begins elsewhere.
  absl::btree_map<Address, Id> landmarks_;
};

inline Placement::Id Placement::Take(std::size_t size) {
  if (spare_ == kNone) [[unlikely]] {
    ReserveNodes(1);
  }

  // The own bin holds ranges a little smaller than the request too. Skipping it, as the textbook
  // does, would leave the hole of a freed block useless to the next block of the same size.
  const unsigned own = BinMap::BinOf(size);
  Id best = kNone;
  std::size_t best_slack = kAddressLimit;
  int patience = kPatience;
  for (Id id = bins_[own]; id != kNone && patience-- > 0; id = nodes_[id].bin_next) {
    const std::size_t slack = nodes_[id].size - size;  // Wraps if the range is too small.
    if (slack == 0) {
      Unfile(id);
      nodes_[id].link = kUsed;
      return id;
    }
    best = slack < best_slack ? id : best;
    best_slack = slack < best_slack ? slack : best_slack;
  }

  if (best == kNone) {
    const unsigned bin = occupied_.Next(own + 1);
    if (bin == BinMap::kNoBin) {
      return nodes_[tail_].size >= size ? SplitFront(tail_, size, kUsed) : kNone;
    }
    best = bins_[bin];
  }
  Unfile(best);
  const Id used = SplitFront(best, size, kUsed);
  File(best);
  return used;
}

inline void Placement::Release(Id used) {
  Node& node = nodes_[used];
  if (const Id prev = node.prev; IsBinned(prev)) {
    Unfile(prev);
    node.begin = nodes_[prev].begin;
    node.size += nodes_[prev].size;
    Discard(prev);
  }
  const Id next = node.next;
  if (next == tail_) {
    nodes_[next].begin = node.begin;
    nodes_[next].size += node.size;
    Discard(used);
    return;
  }
  if (IsBinned(next)) {
    Unfile(next);
    node.size += nodes_[next].size;
    Discard(next);
  }
  File(used);
}

inline void Placement::File(Id id) {
  Node* nodes = nodes_.data();
  const unsigned bin = BinMap::BinOf(nodes[id].size);
  const Id first = bins_[bin];
  nodes[first].link = id;
  nodes[id].link = kFirstInBin + bin;
  nodes[id].bin_next = first;
  bins_[bin] = id;
  occupied_.Set(bin);
}

inline void Placement::Unfile(Id id) {
  Node* nodes = nodes_.data();
  const Id link = nodes[id].link;
  const Id after = nodes[id].bin_next;
  nodes[after].link = link;
  // No branch: whether a range is the first of its bin is as good as random.
  const bool first = link >= kFirstInBin;
  const Id bin = (link - kFirstInBin) & -Id{first};
  const std::array<Id*, 2> predecessor = {&nodes[link & (Id{first} - 1)].bin_next, &bins_[bin]};
  *predecessor[first] = after;
  occupied_.ClearIf(bin, first & (after == kNone));
}

inline Placement::Id Placement::SplitFront(Id id, std::size_t size, Id state) {
  Node* nodes = nodes_.data();
  const Id front = spare_;
  Node& rest = nodes[id];
  spare_ = nodes[front].next;
  nodes[front].begin = rest.begin;
  nodes[front].size = size;
  nodes[front].prev = rest.prev;
  nodes[front].next = id;
  nodes[front].link = state;
  nodes[rest.prev].next = front;
  rest.prev = front;
  rest.begin += size;
  rest.size -= size;
  return front;
}

inline void Placement::Discard(Id id) {
  Node* nodes = nodes_.data();
  Node& node = nodes[id];
  nodes[node.prev].next = node.next;
  nodes[node.next].prev = node.prev;
  node.link = kSpare;
  node.next = spare_;
  spare_ = id;
}

}  // namespace usmm::internal

#endif  // USMM_LIB_PLACEMENT_PLACEMENT_H_
