#include "lib/backing/page_plan.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <tuple>
#include <utility>

namespace usmm::internal {
namespace {

// The vacant addresses before each span, so that those of any window are found by subtraction.
class VacantBytes {
 public:
  VacantBytes(std::span<const Span> spans, std::size_t granularity)
      : spans_(spans), granularity_(granularity), before_(spans.size() + 1) {
    for (std::size_t i = 0; i < spans.size(); ++i) {
      before_[i + 1] = before_[i] + (spans[i].vacant ? spans[i].range.size() : 0);
    }
  }

  std::size_t In(Range window) const {
    return Below(AlignUp(window.end, granularity_)) - Below(AlignDown(window.begin, granularity_));
  }

 private:
  std::size_t Below(Address address) const {
    const auto span = std::ranges::partition_point(
        spans_, [&](const Span& other) { return other.range.end <= address; });
    const bool inside = span != spans_.end() && span->vacant;
    return before_[span - spans_.begin()] +
           (inside ? SaturatingSub(address, span->range.begin) : 0);
  }

  std::span<const Span> spans_;
  std::size_t granularity_;
  std::vector<std::size_t> before_;
};

// Of the windows that lack the least, the one in the shortest run of adjoining spans.
std::optional<Range> ChooseWindow(const Need& need, std::span<const Span> spans,
                                  std::size_t granularity) {
  const VacantBytes vacant(spans, granularity);
  std::optional<Range> best;
  std::pair<std::size_t, std::size_t> least = {SIZE_MAX, SIZE_MAX};
  for (std::size_t first = 0, end = 0; first < spans.size(); first = end) {
    Range run = {spans[first].range.begin, spans[first].range.begin};
    for (; end < spans.size() && spans[end].range.begin == run.end; ++end) {
      run.end = spans[end].range.end;
    }
    if (!run.Fits(need.bytes, need.alignment)) continue;
    const auto consider = [&](Address begin) {
      const Range window = {begin, begin + need.bytes};
      if (window.end > run.end) return;
      const std::pair cost = {vacant.In(window), run.size()};
      if (cost < least) std::tie(least, best) = std::pair(cost, window);
    };
    for (std::size_t i = first; i < end; ++i)
      consider(AlignUp(spans[i].range.begin, need.alignment));
    consider(AlignDown(run.end - need.bytes, need.alignment));
  }
  return best;
}

// The window in the longest vacant span, where a page of any size can overhang its end.
std::optional<Range> OpenEndedWindow(const Need& need, std::span<const Span> spans) {
  const auto vacant_bytes = [](const Span& span) { return span.vacant ? span.range.size() : 0; };
  auto span = std::ranges::max_element(spans, {}, vacant_bytes);
  Range run = span->range;
  while (span != spans.begin()) {
    --span;
    if (span->vacant || span->range.end != run.begin) break;
    run.begin = span->range.begin;
  }
  if (!run.Fits(need.bytes, need.alignment)) return std::nullopt;
  const Address begin = AlignUp(run.begin, need.alignment);
  return Range{begin, begin + need.bytes};
}

// The pages of the smallest holes, which are the least likely to serve a request as they are. Among
// those, a few large pages are better than many small ones: a move costs the same for any size.
class SparePages {
 public:
  // `pages` are in the order of preference.
  SparePages(const std::vector<SparePage>& pages, Range window) {
    constexpr std::size_t kWindowsToChooseFrom = 4;
    std::size_t bytes = 0;
    for (const SparePage& page : pages) {
      if (bytes > kWindowsToChooseFrom * window.size()) break;
      if (page.range.Overlaps(window)) continue;
      by_size_[page.range.size()].push_back(page.range);
      bytes += page.range.size();
    }
    for (auto& [size, same_size] : by_size_) std::ranges::reverse(same_size);
  }

  bool empty() const { return by_size_.empty(); }

  // The smallest page with `wanted` bytes, or else the largest. None has more than `most`.
  std::optional<Range> Take(std::size_t wanted, std::size_t most) {
    auto size = by_size_.lower_bound(wanted);
    if (size == by_size_.end() || size->first > most) {
      size = by_size_.upper_bound(std::min(wanted, most));
      if (size == by_size_.begin()) return std::nullopt;
      --size;
    }
    const Range page = size->second.back();
    size->second.pop_back();
    if (size->second.empty()) by_size_.erase(size);
    return page;
  }

 private:
  std::map<std::size_t, std::vector<Range>> by_size_;
};

PagePlan Fill(Range window, std::span<const Span> spans, SparePages& spare, std::size_t headroom,
              std::size_t granularity) {
  const Range pages = {AlignDown(window.begin, granularity), AlignUp(window.end, granularity)};
  PagePlan plan = {window, {}, {}, VacantBytes(spans, granularity).In(window)};
  for (const Span& span : spans) {
    if (!span.vacant || !span.range.Overlaps(pages)) continue;
    Range missing = span.range.Clip(pages);
    while (plan.growth_bytes > headroom && !missing.empty()) {
      const std::optional<Range> page = spare.Take(
          std::min(plan.growth_bytes - headroom, missing.size()), span.range.end - missing.begin);
      if (!page) break;
      plan.moves.push_back({*page, missing.begin});
      plan.growth_bytes -= std::min(page->size(), missing.size());
      missing.begin += page->size();
    }
    if (!missing.empty()) plan.growth.push_back(missing);
  }
  return plan;
}

}  // namespace

// Each hole is emptied from the top, which keeps what remains of it in one piece.
void SortByPreference(std::vector<SparePage>& pages) {
  std::ranges::sort(pages, [](const SparePage& a, const SparePage& b) {
    return std::pair(a.hole_bytes, b.range.begin) < std::pair(b.hole_bytes, a.range.begin);
  });
}

std::optional<PagePlan> PlanPages(const Need& need, std::span<const Span> spans,
                                  std::vector<SparePage> spare, std::size_t headroom,
                                  std::size_t granularity) {
  const std::optional<Range> window = ChooseWindow(need, spans, granularity);
  if (!window) return std::nullopt;
  SortByPreference(spare);
  SparePages left(spare, *window);
  PagePlan plan = Fill(*window, spans, left, headroom, granularity);
  if (plan.growth_bytes <= headroom || left.empty()) return plan;

  // The pages that are left are too large for the gaps of that window.
  const std::optional<Range> open = OpenEndedWindow(need, spans);
  if (!open) return std::nullopt;
  left = SparePages(spare, *open);
  PagePlan other = Fill(*open, spans, left, headroom, granularity);
  if (other.growth_bytes > headroom && !left.empty()) return std::nullopt;
  return other.growth_bytes < plan.growth_bytes ? other : plan;
}

}  // namespace usmm::internal
