#include "tests/sim/model/checker.h"

#include <algorithm>

namespace sim::model {

Checker::Map::iterator Checker::SplitAt(std::uintptr_t address) {
  const auto it = FirstEndingAfter(ranges_, address);
  if (it == ranges_.end() || it->first >= address) return it;
  const auto upper = ranges_.emplace_hint(std::next(it), address, it->second);
  it->second.end = address;
  return upper;
}

std::optional<Point> Checker::Record(const Use& use, const Point& at, const Clock& after) {
  const auto [begin, end] = use.range;
  if (begin == end) return std::nullopt;
  std::optional<Point> race;
  // The rows that one copy reads and writes may interleave.
  const auto check = [&](const Point& earlier) {
    if (earlier.line != at.line && !after.Covers(earlier)) race = earlier;
  };
  // The usual case for the pages inside a large block: the last use had the same range.
  auto it = ranges_.find(begin);
  if (it != ranges_.end() && it->second.end == end && at.line) {
    History& history = it->second;
    check(history.write);
    if (!use.writes) {
      history.reads.Join(at);
      return race;
    }
    for (const Point& read : history.reads.points()) check(read);
    history = {end, at, {}};
    return race;
  }

  SplitAt(end);
  it = SplitAt(begin);
  for (std::uintptr_t next = begin; next < end;) {
    if (it == ranges_.end() || it->first > next) {
      next = it == ranges_.end() ? end : std::min(it->first, end);
      continue;
    }
    History& history = it->second;
    next = history.end;
    check(history.write);
    if (!use.writes) {
      ++it;
      continue;
    }
    for (const Point& read : history.reads.points()) check(read);
    it = ranges_.erase(it);
  }

  if (use.writes) {
    if (at.line) ranges_.emplace_hint(it, begin, History{end, at, {}});
    return race;
  }
  it = ranges_.lower_bound(begin);
  for (std::uintptr_t next = begin; next < end; ++it) {
    if (it == ranges_.end() || it->first > next) {
      const std::uintptr_t gap_end = it == ranges_.end() ? end : std::min(it->first, end);
      it = ranges_.emplace_hint(it, next, History{gap_end, {}, {}});
    }
    it->second.reads.Join(at);
    next = it->second.end;
  }
  return race;
}

}  // namespace sim::model
