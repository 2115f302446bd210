#include "lib/placement/range_set.h"

#include "lib/base/checks.h"

namespace usmm::internal {

void RangeSet::AddRegion(Range region, WallNodes nodes) {
  nodes[0].value() = region.begin;
  nodes[1].value() = region.end;
  for (Walls::node_type& node : nodes) walls_.insert(std::move(node));
}

void RangeSet::RemoveRegion(Range region) {
  for (const Address wall : {region.begin, region.end}) walls_.erase(walls_.find(wall));
}

void RangeSet::Insert(Range range, Node node) {
  USMM_INVARIANT(!Overlaps(range));
  const Range merged = Widen(range);
  if (merged == range && node.by_end.empty()) node = Node::New();
  if (merged.begin < range.begin) node = Unlink({merged.begin, range.begin});
  if (range.end < merged.end) node = Unlink({range.end, merged.end});
  Link(merged, std::move(node));
}

RangeSet::Node RangeSet::Erase(Range range, Node node) {
  const Range whole = Around(range.begin);
  USMM_INVARIANT(range.end <= whole.end);
  const Range before = {whole.begin, range.begin};
  const Range after = {range.end, whole.end};
  const bool splits = !before.empty() && !after.empty();
  if (splits && node.by_end.empty()) node = Node::New();
  Node own = Unlink(whole);
  if (range == whole) return own;
  Link(before.empty() ? after : before, std::move(own));
  if (splits) Link(after, std::move(node));
  return {};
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

bool RangeSet::Overlaps(Range range) const {
  const auto next = by_end_.upper_bound(range.begin);
  return next != by_end_.end() && next->second < range.end;
}

std::optional<Range> RangeSet::BestFit(std::size_t bytes, std::size_t alignment) const {
  for (auto it = by_size_.lower_bound({bytes, 0}); it != by_size_.end(); ++it) {
    const Range range = {it->second, it->second + it->first};
    if (range.Fits(bytes, alignment)) return range;
  }
  return std::nullopt;
}

std::vector<Range> RangeSet::Within(Range bounds) const {
  std::vector<Range> ranges;
  for (auto it = by_end_.upper_bound(bounds.begin); it != by_end_.end() && it->second < bounds.end;
       ++it) {
    ranges.push_back(Range{it->second, it->first}.Clip(bounds));
  }
  return ranges;
}

void RangeSet::Link(Range range, Node node) {
  bytes_ += range.size();
  node.by_end.key() = range.end;
  node.by_end.mapped() = range.begin;
  node.by_size.value() = {range.size(), range.begin};
  by_end_.insert(std::move(node.by_end));
  by_size_.insert(std::move(node.by_size));
}

RangeSet::Node RangeSet::Unlink(Range range) {
  bytes_ -= range.size();
  return {by_end_.extract(range.end), by_size_.extract({range.size(), range.begin})};
}

}  // namespace usmm::internal
