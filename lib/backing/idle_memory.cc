#include "lib/backing/idle_memory.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "lib/base/try.h"

namespace usmm::internal {

void IdleMemory::AddRegion(Range region, Zone zone, RegionNodes nodes) {
  nodes.region.key() = region.begin;
  nodes.region.mapped() = zone;
  const Lock lock(mutex_);
  regions_.insert(std::move(nodes.region));
  ranges_[zone].AddRegion(region, std::move(nodes.walls));
}

void IdleMemory::RemoveRegion(Range region) {
  const Lock lock(mutex_);
  ranges_[FindZone(region)].RemoveRegion(region);
  regions_.erase(region.begin);
}

Zone IdleMemory::FindZone(Range range) const {
  return std::prev(regions_.upper_bound(range.begin))->second;
}

Zone IdleMemory::ZoneOf(Range range) const {
  const Lock lock(mutex_);
  return FindZone(range);
}

Extent IdleMemory::ExtentOf(Range range) const {
  const Lock lock(mutex_);
  return ranges_[FindZone(range)].ExtentOf(range);
}

void IdleMemory::Insert(Range range, RangeSet::Node node) {
  const Lock lock(mutex_);
  ranges_[FindZone(range)].Insert(range, std::move(node));
}

bool IdleMemory::Take(Range range) {
  const Lock lock(mutex_);
  RangeSet& ranges = ranges_[FindZone(range)];
  if (ranges.Around(range.begin).end < range.end) return false;
  ranges.Erase(range);
  return true;
}

bool IdleMemory::Contains(Range range) const {
  const Lock lock(mutex_);
  return ranges_[FindZone(range)].Around(range.begin).end >= range.end;
}

std::size_t IdleMemory::BytesIn(Range range) const {
  const Lock lock(mutex_);
  std::size_t bytes = 0;
  for (const Range& idle : ranges_[FindZone(range)].Within(range)) bytes += idle.size();
  return bytes;
}

Result<bool> IdleMemory::Lend(const Need& need, Range tail, std::size_t wanted, Borrower borrower) {
  const Lock lock(mutex_);
  RangeSet& ranges = ranges_[need.zone];
  Range source = {tail.end, ranges.Widen({tail.end, tail.end}).end};
  Address block = AlignUp(tail.begin, need.alignment);
  if (source.empty() || block + need.bytes > source.end) {
    const std::optional<Range> fit = ranges.BestFit(need.bytes, need.alignment);
    if (!fit) return false;
    block = AlignUp(fit->begin, need.alignment);
    source = {block, fit->end};
  }
  const Address end =
      AlignUp(std::max(block + need.bytes, source.begin + std::max(wanted, kGranule)), kGranule);
  const Range loan = {source.begin, std::min(source.end, end)};
  RangeSet::Node node = ranges.Erase(loan);
  absl::Cleanup undo = [&] { ranges.Insert(loan, std::move(node)); };
  USMM_TRY(borrower(ranges.ExtentOf(loan)));
  std::move(undo).Cancel();
  return true;
}

std::vector<Range> IdleMemory::Ranges(Zone zone) const {
  const Lock lock(mutex_);
  return ranges_[zone].Within({0, UINTPTR_MAX});
}

std::size_t IdleMemory::Largest() const {
  const Lock lock(mutex_);
  std::size_t largest = 0;
  for (const RangeSet& ranges : ranges_) largest = std::max(largest, ranges.Largest());
  return largest;
}

}  // namespace usmm::internal
