#include "lib/placement/placement.h"

#include <algorithm>
#include <iterator>
#include <new>

namespace usmm::internal {

// The first and the last node are always absent, so every other one has real neighbours.
Placement::Placement() : nodes_(2), top_(1) {
  nodes_[top_].size = kAddressLimit + kGranule;
  ReserveNodes(1);
}

void Placement::ReserveNodes(std::size_t count) {
  for (Id id = spare_; id != kNone && count > 0; id = nodes_[id].next) --count;
  for (; count > 0; --count) {
    if (nodes_.size() == kFirstInBin) throw std::bad_alloc();
    nodes_.push_back({.next = spare_, .link = kSpare});
    spare_ = static_cast<Id>(nodes_.size() - 1);
  }
}

Placement::Id Placement::TakeThoroughly(std::size_t size, std::size_t alignment) {
  const auto carve = [&](Id free) {
    const Address begin = AlignUp(nodes_[free].begin, alignment);
    return Carve(free, {begin, begin + size});
  };
  // Many ranges can be large enough but wrongly placed, so a quick round comes first. It ends at
  // the latest in the bins that fit at any offset.
  for (const std::size_t patience : {std::size_t{kPatience}, SIZE_MAX}) {
    for (unsigned bin = occupied_.Next(BinMap::BinOf(size)); bin != BinMap::kNoBin;
         bin = occupied_.Next(bin + 1)) {
      std::size_t tried = 0;
      for (Id id = bins_[bin]; id != kNone && tried++ < patience; id = nodes_[id].bin_next) {
        if (RangeOf(id).Fits(size, alignment)) return carve(id);
      }
    }
    if (tail().Fits(size, alignment)) return carve(tail_);
  }
  return kNone;
}

Placement::Id Placement::Carve(Id free, Range range) {
  ReserveNodes(2);
  if (free != tail_) Unfile(free);
  if (range.begin > nodes_[free].begin) {
    File(SplitFront(free, range.begin - nodes_[free].begin, kUsed));
  }
  const Id used = SplitFront(free, range.size(), kUsed);
  if (free != tail_) nodes_[free].size > 0 ? File(free) : Discard(free);
  return used;
}

void Placement::Add(const Extent& extent) {
  ReserveNodes(3);
  const Id gap = Find(extent.range.begin);
  FileTail();
  // An absent node of no size is a wall: it keeps its neighbours from merging.
  if (const std::size_t before = extent.range.begin - nodes_[gap].begin;
      before > 0 || extent.wall_before) {
    SplitFront(gap, before, kAbsent);
  }
  const Id added = SplitFront(gap, extent.range.size(), kUsed);
  if (nodes_[gap].size == 0 && !extent.wall_after) Discard(gap);
  Release(added);
  PickTail();
}

std::vector<Range> Placement::RemoveFreeGranules() {
  std::vector<Id> holders;
  for (unsigned bin = occupied_.Next(BinMap::BinOf(kGranule)); bin != BinMap::kNoBin;
       bin = occupied_.Next(bin + 1)) {
    for (Id id = bins_[bin]; id != kNone; id = nodes_[id].bin_next) {
      if (!RangeOf(id).Granules().empty()) holders.push_back(id);
    }
  }
  if (!tail().Granules().empty()) holders.push_back(tail_);

  std::vector<Range> removed;
  removed.reserve(holders.size());
  ReserveNodes(2 * holders.size() + 2);
  FileTail();
  for (const Id id : holders) {
    removed.push_back(RangeOf(id).Granules());
    MakeAbsent(Carve(id, removed.back()));
  }
  PickTail();
  return removed;
}

Range Placement::RemoveFreeGranules(std::size_t size) {
  ReserveNodes(3);
  const Id taken = TakeThoroughly(size, kGranule);
  if (taken == kNone) return {};
  const Range removed = RangeOf(taken);
  FileTail();
  MakeAbsent(taken);
  PickTail();
  return removed;
}

void Placement::MakeAbsent(Id used) {
  nodes_[used].link = kAbsent;
  // The later node absorbs the earlier, so top_ stays what it is.
  for (const Id later : {used, nodes_[used].next}) {
    const Id earlier = nodes_[later].prev;
    if (nodes_[earlier].link != kAbsent || nodes_[later].link != kAbsent) continue;
    nodes_[later].begin = nodes_[earlier].begin;
    nodes_[later].size += nodes_[earlier].size;
    Discard(earlier);
  }
}

void Placement::FileTail() {
  if (tail_ == kNone) return;
  nodes_[tail_].size > 0 ? File(tail_) : Discard(tail_);
  tail_ = kNone;
}

void Placement::PickTail() {
  const Id last = nodes_[top_].prev;
  if (last == kNone) return;
  if (IsBinned(last)) {
    Unfile(last);
    nodes_[last].link = kTail;
    tail_ = last;
  } else {
    tail_ = SplitFront(top_, 0, kTail);
  }
}

Placement::Id Placement::FindUsed(Address address) {
  if (address >= kAddressLimit) return kNone;
  const Id id = Find(address);
  return nodes_[id].link == kUsed ? id : kNone;
}

// Walks from the nearest landmark and leaves new ones behind, so a stretch of nodes is walked in
// full only once after it was made.
Placement::Id Placement::Find(Address address) {
  constexpr int kStride = 8;
  if (landmarks_.size() > nodes_.size()) landmarks_.clear();

  Id id = nodes_[kNone].next != kNone ? nodes_[kNone].next : top_;
  for (auto mark = landmarks_.upper_bound(address); mark != landmarks_.begin();) {
    --mark;
    if (const Node& node = nodes_[mark->second]; node.link != kSpare && node.begin == mark->first) {
      id = mark->second;
      break;
    }
    mark = landmarks_.erase(mark);
  }
  for (int steps = 1; !RangeOf(id).Contains(address); ++steps) {
    id = nodes_[id].next;
    if (steps % kStride == 0) landmarks_[nodes_[id].begin] = id;
  }
  return id;
}

std::size_t Placement::LargestFree() const {
  std::size_t largest = tail().size();
  if (const unsigned bin = occupied_.Last(); bin != BinMap::kNoBin) {
    for (Id id = bins_[bin]; id != kNone; id = nodes_[id].bin_next) {
      largest = std::max(largest, nodes_[id].size);
    }
  }
  return largest;
}

bool Placement::IsConsistent() const {
  std::size_t binned = 0;
  for (Id id = top_; nodes_[id].prev != kNone; id = nodes_[id].prev) {
    const Id prev = nodes_[id].prev;
    const bool unmerged = (IsBinned(prev) && nodes_[id].link <= kTail) ||
                          (nodes_[prev].link == kAbsent && nodes_[id].link == kAbsent);
    if (unmerged || nodes_[prev].next != id || RangeOf(prev).end != nodes_[id].begin ||
        nodes_[prev].link == kSpare || (nodes_[prev].link == kTail) != (id == top_)) {
      return false;
    }
    binned += IsBinned(prev) ? 1 : 0;
  }
  for (unsigned bin = 0; bin < BinMap::kBins; ++bin) {
    if (occupied_.IsSet(bin) != (bins_[bin] != kNone)) return false;
    Id link = kFirstInBin + bin;
    for (Id id = bins_[bin]; id != kNone; link = id, id = nodes_[id].bin_next, --binned) {
      if (nodes_[id].link != link || BinMap::BinOf(nodes_[id].size) != bin) return false;
    }
  }
  return binned == 0 && tail_ == nodes_[top_].prev;
}

}  // namespace usmm::internal
