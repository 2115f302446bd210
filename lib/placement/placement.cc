#include "lib/placement/placement.h"

#include <algorithm>
#include <iterator>
#include <new>

#include "lib/base/host_heap.h"

namespace usmm::internal {

void Placement::ReserveNodes(std::size_t count) {
  // The first and the last node are always absent, so every other one has real neighbours.
  if (nodes_.empty()) {
    nodes_.resize(HeadOf(BinMap::kBins) / sizeof(Node) + 1, {.link = kNone});
    top_ = HeadOf(BinMap::kBins);
    At(top_) = {.size = kAddressLimit + kGranule};
  }
  for (Id id = spare_; id != kNone && count > 0; id = At(id).next) --count;
  for (; count > 0; --count) {
    if ((nodes_.size() + 1) * sizeof(Node) > kTail) throw std::bad_alloc();
    nodes_.push_back({.next = spare_, .link = kSpare});
    spare_ = static_cast<Id>((nodes_.size() - 1) * sizeof(Node));
  }
}

Placement::Id Placement::TakeThoroughly(std::size_t size, std::size_t alignment) {
  const auto carve = [&](Id free) {
    const Address begin = AlignUp(At(free).begin, alignment);
    return Carve(free, {begin, begin + size});
  };
  // Many ranges can be large enough but wrongly placed, so a quick round comes first. It ends at
  // the latest in the bins that fit at any offset.
  for (const std::size_t patience : {std::size_t{kPatience}, SIZE_MAX}) {
    for (unsigned bin = occupied_.Next(BinMap::BinOf(size)); bin != BinMap::kNoBin;
         bin = occupied_.Next(bin + 1)) {
      std::size_t tried = 0;
      for (Id id = First(bin); id != kNone && tried++ < patience; id = At(id).bin_next) {
        if (RangeOf(id).Fits(size, alignment)) return carve(id);
      }
    }
    if (tail().Fits(size, alignment)) return carve(tail_);
  }
  return kNone;
}

Placement::Id Placement::Carve(Id free, Range range) {
  ReserveNodes(2);
  if (free != tail_) RemoveFromBin(free);
  if (range.begin > At(free).begin) {
    AddToBin(SplitFront(free, range.begin - At(free).begin, kUsed));
  }
  const Id used = SplitFront(free, range.size(), kUsed);
  if (free != tail_) At(free).size > 0 ? AddToBin(free) : Discard(free);
  return used;
}

void Placement::Add(const Extent& extent) {
  ReserveNodes(kNodesPerAdd);
  const Id gap = Find(extent.range.begin);
  BinTail();
  // An absent node of no size is a wall: it keeps its neighbours from merging.
  if (const std::size_t before = extent.range.begin - At(gap).begin;
      before > 0 || extent.wall_before) {
    SplitFront(gap, before, kAbsent);
  }
  const Id added = SplitFront(gap, extent.range.size(), kUsed);
  if (At(gap).size == 0 && !extent.wall_after) Discard(gap);
  Release(added);
  PickTail();
}

std::vector<Placement::Id> Placement::FreeNodes(std::size_t at_least) {
  std::vector<Id> free;
  for (unsigned bin = occupied_.Next(BinMap::BinOf(std::max(at_least, kSmallestUnit)));
       bin != BinMap::kNoBin; bin = occupied_.Next(bin + 1)) {
    for (Id id = First(bin); id != kNone; id = At(id).bin_next) {
      if (At(id).size >= at_least) free.push_back(id);
    }
  }
  if (!tail().empty()) free.push_back(tail_);
  return free;
}

std::vector<Range> Placement::FreeRanges(std::size_t at_least) {
  std::vector<Range> ranges;
  for (const Id id : FreeNodes(at_least)) ranges.push_back(RangeOf(id));
  return ranges;
}

std::vector<Range> Placement::RemoveFreeGranules() {
  std::vector<Id> holders = FreeNodes(kGranule);
  std::erase_if(holders, [&](Id id) { return RangeOf(id).Granules().empty(); });
  std::vector<Range> removed;
  removed.reserve(holders.size());
  ReserveNodes(2 * holders.size() + 2);
  BinTail();
  for (const Id id : holders) {
    removed.push_back(RangeOf(id).Granules());
    MakeAbsent(Carve(id, removed.back()));
  }
  PickTail();
  return removed;
}

bool Placement::RemoveIfFree(Range range) {
  ReserveNodes(3);
  const Id free = Find(range.begin);
  if (At(free).link > kTail || RangeOf(free).end < range.end) return false;
  BinTail();
  MakeAbsent(Carve(free, range));
  PickTail();
  return true;
}

void Placement::Compact(absl::FunctionRef<void(Address, Id)> moved) {
  if (nodes_.empty()) return;
  const Id first = At(kNone).next != kNone ? At(kNone).next : top_;
  std::size_t count = 1;
  for (Id id = first; id != top_; id = At(id).next) ++count;
  Placement compact;
  compact.ReserveNodes(count);
  for (Id id = first; id != top_; id = At(id).next) {
    const Id copy = compact.SplitFront(compact.top_, At(id).size, At(id).link);
    if (IsBinned(id)) compact.AddToBin(copy);
    if (id == tail_) compact.tail_ = copy;
    if (At(id).link == kUsed) moved(At(id).begin, copy);
  }
  *this = std::move(compact);
}

void Placement::MakeAbsent(Id used) {
  At(used).link = kAbsent;
  // The later node absorbs the earlier, so top_ stays what it is.
  for (const Id later : {used, At(used).next}) {
    const Id earlier = At(later).prev;
    if (At(earlier).link != kAbsent || At(later).link != kAbsent) continue;
    At(later).begin = At(earlier).begin;
    At(later).size += At(earlier).size;
    Discard(earlier);
  }
}

void Placement::BinTail() {
  if (tail_ == kNone) return;
  At(tail_).size > 0 ? AddToBin(tail_) : Discard(tail_);
  tail_ = kNone;
}

void Placement::PickTail() {
  const Id last = At(top_).prev;
  if (last == kNone) return;
  if (IsBinned(last)) {
    RemoveFromBin(last);
    At(last).link = kTail;
    tail_ = last;
  } else {
    tail_ = SplitFront(top_, 0, kTail);
  }
}

Placement::Id Placement::FindUsed(Address address) {
  if (address >= kAddressLimit) return kNone;
  const Id id = Find(address);
  return At(id).link == kUsed ? id : kNone;
}

// Walks from the nearest landmark and leaves new ones behind, so a stretch of nodes is walked in
// full only once after it was made.
Placement::Id Placement::Find(Address address) {
  constexpr int kStride = 8;
  if (landmarks_.size() > nodes_.size()) landmarks_.clear();

  Id id = At(kNone).next != kNone ? At(kNone).next : top_;
  for (auto mark = landmarks_.upper_bound(address); mark != landmarks_.begin();) {
    --mark;
    if (const Node& node = At(mark->second); node.link != kSpare && node.begin == mark->first) {
      id = mark->second;
      break;
    }
    mark = landmarks_.erase(mark);
  }
  bool marking = true;
  for (int steps = 1; !RangeOf(id).Contains(address); ++steps) {
    id = At(id).next;
    if (marking && steps % kStride == 0) {
      marking = IfHeapAllows([&] { landmarks_[At(id).begin] = id; });
    }
  }
  return id;
}

std::size_t Placement::LargestFree() {
  std::size_t largest = tail().size();
  unsigned last = BinMap::kNoBin;
  for (unsigned bin = occupied_.Next(0); bin != BinMap::kNoBin; bin = occupied_.Next(bin + 1))
    last = bin;
  if (last == BinMap::kNoBin) return largest;
  for (Id id = First(last); id != kNone; id = At(id).bin_next)
    largest = std::max(largest, At(id).size);
  return largest;
}

bool Placement::IsConsistent() {
  std::size_t binned = 0;
  for (Id id = top_; At(id).prev != kNone; id = At(id).prev) {
    const Id prev = At(id).prev;
    const bool unmerged = (IsBinned(prev) && At(id).link <= kTail) ||
                          (At(prev).link == kAbsent && At(id).link == kAbsent);
    if (unmerged || At(prev).next != id || RangeOf(prev).end != At(id).begin ||
        At(prev).link == kSpare || (At(prev).link == kTail) != (id == top_)) {
      return false;
    }
    binned += IsBinned(prev) ? 1 : 0;
  }
  for (unsigned bin = BinMap::BinOf(kSmallestUnit); bin < BinMap::kBins; ++bin) {
    if (occupied_.IsSet(bin) != (First(bin) != kNone)) return false;
    Id link = HeadOf(bin);
    for (Id id = First(bin); id != kNone; id = At(id).bin_next, --binned) {
      if (At(id).link != link || BinMap::BinOf(At(id).size) != bin) return false;
      link = id + offsetof(Node, bin_next);
    }
  }
  return binned == 0 && tail_ == At(top_).prev;
}

}  // namespace usmm::internal
