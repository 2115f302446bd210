#include "lib/placement/range_set.h"

namespace usmm::internal {

void RangeSet::AddRegion(Range region) {
  for (const Address wall : {region.begin, region.end}) ++walls_[wall];
}

void RangeSet::RemoveRegion(Range region) {
  for (const Address wall : {region.begin, region.end}) {
    if (--walls_[wall] == 0) walls_.erase(wall);
  }
}

void RangeSet::Insert(Range range) {
  const Range merged = Widen(range);
  Unlink({merged.begin, range.begin});
  Unlink({range.end, merged.end});
  Link(merged);
}

void RangeSet::Erase(Range range) {
  const Range whole = Around(range.begin);
  Unlink(whole);
  Link({whole.begin, range.begin});
  Link({range.end, whole.end});
}

Range RangeSet::Around(Address address) const {
  const auto found = by_end_.upper_bound(address);
  if (found == by_end_.end() || found->second > address) return {};
  return {found->second, found->first};
}

Range RangeSet::Widen(Range range) const {
  if (const Range before = Around(range.begin - 1); !before.empty() && !IsWall(range.begin)) {
    range.begin = before.begin;
  }
  if (const Range after = Around(range.end); !after.empty() && !IsWall(range.end)) {
    range.end = after.end;
  }
  return range;
}

std::optional<Range> RangeSet::BestFit(std::size_t bytes, std::size_t alignment,
                                       Address last_resort) const {
  std::optional<Range> fit;
  for (auto it = by_size_.lower_bound({bytes, 0}); it != by_size_.end(); ++it) {
    const Range range = {it->second, it->second + it->first};
    if (!range.Fits(bytes, alignment)) continue;
    fit = range;
    if (range.end != last_resort) break;
  }
  return fit;
}

std::vector<Range> RangeSet::SmallestFirst() const {
  std::vector<Range> ranges;
  ranges.reserve(by_size_.size());
  for (const auto& [size, begin] : by_size_) ranges.push_back({begin, begin + size});
  return ranges;
}

void RangeSet::Link(Range range) {
  if (range.empty()) return;
  bytes_ += range.size();
  by_end_[range.end] = range.begin;
  by_size_.insert({range.size(), range.begin});
}

void RangeSet::Unlink(Range range) {
  if (range.empty()) return;
  bytes_ -= range.size();
  by_end_.erase(range.end);
  by_size_.erase({range.size(), range.begin});
}

}  // namespace usmm::internal
