// The addresses that a bare handle has freed since its last fence. The rest of its lane's free
// memory can change hands without waiting for the next one.
#ifndef USMM_LIB_ARENA_UNFENCED_RANGES_H_
#define USMM_LIB_ARENA_UNFENCED_RANGES_H_

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "lib/base/range.h"

namespace usmm::internal {

// It may cover more than it was given, and never less. Not thread-safe.
class UnfencedRanges {
 public:
  void Clear() { count_ = bytes_ = 0; }

  // In constant time, with no allocation.
  void Add(Range range) {
    constexpr std::size_t kLookBack = 4;
    range = {AlignDown(range.begin, kGranule), AlignUp(range.end, kGranule)};
    for (std::size_t i = count_; i > 0 && count_ - i < kLookBack; --i) {
      Range& known = ranges_[i - 1];
      if (!is_full() && (range.end < known.begin || known.end < range.begin)) continue;
      bytes_ -= known.size();
      known = {std::min(known.begin, range.begin), std::max(known.end, range.end)};
      bytes_ += known.size();
      return;
    }
    ranges_[count_++] = range;
    bytes_ += range.size();
  }

  bool is_full() const { return count_ == ranges_.size(); }
  std::size_t bytes() const { return bytes_; }

  // Appends the parts of `granules` that it does not cover.
  void AppendRestOf(Range granules, std::vector<Range>& rest) {
    const std::span known(ranges_.data(), count_);
    std::ranges::sort(known, {}, &Range::begin);
    for (const Range& range : known) {
      if (!range.Overlaps(granules)) continue;
      if (granules.begin < range.begin) rest.push_back({granules.begin, range.begin});
      granules.begin = range.end;
    }
    if (!granules.empty()) rest.push_back(granules);
  }

 private:
  std::size_t count_ = 0;
  std::size_t bytes_ = 0;
  std::array<Range, 32> ranges_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_ARENA_UNFENCED_RANGES_H_
