// The placement algorithm: which addresses a block gets.
//
// Best fit over size bins, as in TLSF, splitting exactly and merging at once. The free range at the
// highest address, the tail, is used last: it is the one that can grow, so a request that it cannot
// hold costs only the difference.
//
// Nodes tile the whole address space in order. Each is free, used, or absent (not ours). All
// metadata is on the host. Not thread-safe, and no driver calls.
#ifndef USMM_LIB_PLACEMENT_PLACEMENT_H_
#define USMM_LIB_PLACEMENT_PLACEMENT_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "lib/base/metadata_vector.h"
#include "lib/base/range.h"
#include "lib/placement/bins.h"

namespace usmm::internal {

class Placement {
 public:
  // A node's offset in bytes, which saves a shift at every use.
  using Id = std::uint32_t;
  static constexpr Id kNone = 0;

  // It takes no host memory until ReserveNodes or Add. Before then, only those two, Compact and
  // has_spare_node may be called.
  Placement() = default;

  // A used node of exactly `size` bytes, or kNone. In constant time, so it may pass over a range
  // that would only just fit.
  // It needs a spare node.
  Id Take(std::size_t size);
  // Finds a place whenever there is one.
  Id TakeThoroughly(std::size_t size, std::size_t alignment);
  void Release(Id used);

  bool has_spare_node() const { return spare_ != kNone; }
  // Ensures that the next splits allocate nothing, so that none can fail halfway.
  void ReserveNodes(std::size_t count);

  // Makes absent addresses free. It allocates nothing if there are kNodesPerAdd spare nodes.
  static constexpr std::size_t kNodesPerAdd = 3;
  void Add(const Extent& extent);
  // Makes every whole free granule absent, and returns them.
  std::vector<Range> RemoveFreeGranules();
  // Makes a range absent if all of it is free.
  bool RemoveIfFree(Range range);
  // The tail, and the other free ranges with `at_least` bytes, in no order.
  std::vector<Range> FreeRanges(std::size_t at_least);
  // Drops the spare nodes, and tells `moved` each used node's address and new Id.
  void Compact(absl::FunctionRef<void(Address, Id)> moved);

  // The used node around `address`, or kNone. Amortised logarithmic time. It never throws.
  Id FindUsed(Address address);

  Address begin(Id id) const { return At(id).begin; }
  std::size_t size(Id id) const { return At(id).size; }

  Range tail() const { return RangeOf(tail_); }
  std::size_t LargestFree();

  // Whether the structure is sound. Linear time.
  bool IsConsistent();

 private:
  // A node's `link` gives its state. Below kTail it is free, and is the offset of the Id that leads
  // to it: its bin's head, or the `bin_next` of the node before it.
  static constexpr Id kSpare = UINT32_MAX;  // Describes nothing, and waits to be used again.
  static constexpr Id kAbsent = kSpare - 1;
  static constexpr Id kUsed = kSpare - 2;
  static constexpr Id kTail = kSpare - 3;  // Free, in no bin, and possibly empty.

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

  Node& At(Id id) { return *reinterpret_cast<Node*>(reinterpret_cast<char*>(nodes_.data()) + id); }
  const Node& At(Id id) const { return const_cast<Placement*>(this)->At(id); }
  Id& IdAt(Id offset) {
    return *reinterpret_cast<Id*>(reinterpret_cast<char*>(nodes_.data()) + offset);
  }
  static Id HeadOf(unsigned bin) { return bin * static_cast<Id>(sizeof(Id)); }
  Id& First(unsigned bin) { return IdAt(HeadOf(bin)); }
  Range RangeOf(Id id) const { return {At(id).begin, At(id).begin + At(id).size}; }
  bool IsBinned(Id id) const { return At(id).link < kTail; }

  void AddToBin(Id id);
  void RemoveFromBin(Id id);
  // Cuts the first `size` bytes off a node that is in no bin, as a new node.
  Id SplitFront(Id id, std::size_t size, Id state);
  // Drops a node from the address order.
  void Discard(Id id);

  // Cuts `range` out of a free node as a used one.
  Id Carve(Id free, Range range);
  void MakeAbsent(Id used);
  // Add and RemoveFreeGranules work with the tail in a bin like any other range.
  void BinTail();
  void PickTail();
  std::vector<Id> FreeNodes(std::size_t at_least);
  Id Find(Address address);

  // The heads of the bins are stored at the start of this vector, so a head and a `bin_next` are
  // both offsets into it, and unlinking needs no special case for the first node of a bin. Node 0
  // overlaps only the heads of sizes below kSmallestUnit, which are never used. It serves as a
  // dummy: code may write to the neighbour kNone instead of testing for it.
  MetadataVector<Node> nodes_;
  Id spare_ = kNone;  // Chained through `next`.
  Id tail_ = kNone;
  Id top_ = kNone;  // The last node, always absent.
  BinMap occupied_;

  // Starting points for Find, which alone keeps them: Take and Release pay nothing for it. One is
  // stale once its node begins elsewhere.
  std::map<Address, Id> landmarks_;
};

inline Placement::Id Placement::Take(std::size_t size) {
  // The own bin holds ranges a little smaller than the request too. Skipping it, as the textbook
  // does, would leave the hole of a freed block useless to the next block of the same size.
  const unsigned own = BinMap::BinOf(size);
  Id best = kNone;
  std::size_t best_slack = kAddressLimit;
  int patience = kPatience;
  for (Id id = First(own); id != kNone && patience-- > 0; id = At(id).bin_next) {
    const std::size_t slack = At(id).size - size;  // Wraps if the range is too small.
    if (slack == 0) {
      RemoveFromBin(id);
      At(id).link = kUsed;
      return id;
    }
    best = slack < best_slack ? id : best;
    best_slack = slack < best_slack ? slack : best_slack;
  }

  if (best == kNone) {
    const unsigned bin = occupied_.Next(own + 1);
    if (bin == BinMap::kNoBin) {
      return At(tail_).size >= size ? SplitFront(tail_, size, kUsed) : kNone;
    }
    best = First(bin);
  }
  RemoveFromBin(best);
  const Id used = SplitFront(best, size, kUsed);
  AddToBin(best);
  return used;
}

inline void Placement::Release(Id used) {
  Node& node = At(used);
  if (const Id prev = node.prev; IsBinned(prev)) {
    RemoveFromBin(prev);
    node.begin = At(prev).begin;
    node.size += At(prev).size;
    Discard(prev);
  }
  const Id next = node.next;
  if (next == tail_) {
    At(next).begin = node.begin;
    At(next).size += node.size;
    Discard(used);
    return;
  }
  if (IsBinned(next)) {
    RemoveFromBin(next);
    node.size += At(next).size;
    Discard(next);
  }
  AddToBin(used);
}

inline void Placement::AddToBin(Id id) {
  Node& node = At(id);
  const unsigned bin = BinMap::BinOf(node.size);
  node.link = HeadOf(bin);
  node.bin_next = std::exchange(First(bin), id);
  At(node.bin_next).link = id + offsetof(Node, bin_next);
  occupied_.Set(bin);
}

inline void Placement::RemoveFromBin(Id id) {
  const Id link = At(id).link;
  const Id after = At(id).bin_next;
  At(after).link = link;
  IdAt(link) = after;
  occupied_.ClearIf(link / sizeof(Id), (link < HeadOf(BinMap::kBins)) & (after == kNone));
}

inline Placement::Id Placement::SplitFront(Id id, std::size_t size, Id state) {
  const Id front = spare_;
  Node& rest = At(id);
  spare_ = At(front).next;
  At(front).begin = rest.begin;
  At(front).size = size;
  At(front).prev = rest.prev;
  At(front).next = id;
  At(front).link = state;
  At(rest.prev).next = front;
  rest.prev = front;
  rest.begin += size;
  rest.size -= size;
  return front;
}

inline void Placement::Discard(Id id) {
  Node& node = At(id);
  At(node.prev).next = node.next;
  At(node.next).prev = node.prev;
  node.link = kSpare;
  node.next = spare_;
  spare_ = id;
}

}  // namespace usmm::internal

#endif  // USMM_LIB_PLACEMENT_PLACEMENT_H_
