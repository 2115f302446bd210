#include "lib/backing/page_plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <optional>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "tests/unit/print.h"

namespace usmm::internal {
namespace {

constexpr std::size_t kUnit = 2 * kMiB;  // The granularity.
constexpr std::size_t kCell = kUnit / 4;

Range Units(std::size_t first, std::size_t count) {
  return {first * kUnit, (first + count) * kUnit};
}

// Addresses from 0, with a character for each cell: '.' is vacant, 'f' free and '#' live.
struct Layout {
  void AddPage(std::string_view page) {
    const Range range = {cells.size() * kCell, (cells.size() + page.size()) * kCell};
    if (page.find_first_not_of('f') == page.npos) spare.push_back({range, range.size()});
    cells += page;
  }
  void Add(char state, std::size_t units) { AddPage(std::string(4 * units, state)); }

  std::string_view In(Range range) const {
    return std::string_view(cells).substr(range.begin / kCell, range.size() / kCell);
  }
  std::size_t Lack(Range window) const {
    const Range units = {AlignDown(window.begin, kUnit), AlignUp(window.end, kUnit)};
    return kCell * std::ranges::count(In(units), '.');
  }

  std::optional<PagePlan> Plan(const Need& need, std::size_t headroom) const {
    std::vector<Span> spans;
    for (std::size_t begin = 0, end = 0; begin < cells.size(); begin = end) {
      end = std::min(cells.find_first_not_of(cells[begin], begin), cells.size());
      if (cells[begin] != '#') spans.push_back({{begin * kCell, end * kCell}, cells[begin] == '.'});
    }
    return PlanPages(need, spans, spare, headroom, kUnit);
  }

  std::string cells;
  std::vector<SparePage> spare;
};

Layout RandomLayout(std::mt19937& random, std::size_t largest_page) {
  Layout layout;
  for (std::size_t pages = 1 + random() % 20; pages > 0; --pages) {
    std::string page(4 * (1 + random() % largest_page), "..ff#"[random() % 5]);
    if (page[0] == '#') {
      std::fill_n(page.begin(), random() % 3, 'f');
      std::fill_n(page.rbegin(), random() % 2, 'f');
    }
    layout.AddPage(page);
  }
  return layout;
}

// By trying every window.
std::optional<std::size_t> LeastLack(const Layout& layout, const Need& need) {
  std::optional<std::size_t> least;
  for (Address at = 0; at + need.bytes <= layout.cells.size() * kCell; at += need.alignment) {
    const Range window = {at, at + need.bytes};
    if (layout.In(window).find('#') != std::string_view::npos) continue;
    least = std::min(least.value_or(SIZE_MAX), layout.Lack(window));
  }
  return least;
}

// Carries the plan out, after which the whole window has to be free memory.
void ExpectSound(Layout layout, const Need& need, const PagePlan& plan) {
  const auto change = [&](Range range, char from, char to) {
    const std::size_t count = range.size() / kCell;
    EXPECT_EQ(range.begin % kUnit + range.end % kUnit, 0u);
    ASSERT_EQ(layout.In(range), std::string(count, from));
    layout.cells.replace(range.begin / kCell, count, count, to);
  };
  for (const PagePlan::Move& move : plan.moves) {
    EXPECT_EQ(std::ranges::count(layout.spare, move.page, &SparePage::range), 1);
    change(move.page, 'f', '#');
    change({move.to, move.to + move.page.size()}, '.', 'f');
  }
  std::size_t growth = 0;
  for (const Range& range : plan.growth) {
    change(range, '.', 'f');
    growth += range.size();
  }
  EXPECT_EQ(plan.growth_bytes, growth);
  EXPECT_EQ(plan.window.begin % need.alignment, 0u);
  EXPECT_EQ(layout.In(plan.window), std::string(need.bytes / kCell, 'f'));
}

template <typename Check>
void ForRandomCases(std::size_t largest_page, std::size_t largest_alignment, const Check& check) {
  std::mt19937 random(1);
  for (int i = 0; i < 3000 && !testing::Test::HasFailure(); ++i) {
    const Layout layout = RandomLayout(random, largest_page);
    const Need need = {kCell * (1 + random() % 24),
                       std::min(kCell << random() % 5, largest_alignment)};
    const std::size_t headroom = kUnit * (random() % 3);
    SCOPED_TRACE(testing::Message() << layout.cells << ": " << need.bytes / kCell << " cells on "
                                    << need.alignment / kCell << ", headroom " << headroom / kCell);
    check(layout, need, headroom);
  }
}

TEST(PlanPages, WithHeadroomItMovesNothingAndGrowsTheLeast) {
  ForRandomCases(3, kUnit, [](const Layout& layout, const Need& need, std::size_t) {
    const std::optional<PagePlan> plan = layout.Plan(need, kUnlimited);
    ASSERT_EQ(plan ? std::optional(plan->growth_bytes) : std::nullopt, LeastLack(layout, need));
    EXPECT_TRUE(!plan || plan->moves.empty());
  });
}

TEST(PlanPages, EqualPagesPayForExactlyWhatTheHeadroomDoesNot) {
  ForRandomCases(1, kUnit, [](const Layout& layout, const Need& need, std::size_t headroom) {
    const std::optional<std::size_t> lack = LeastLack(layout, need);
    const std::optional<PagePlan> plan = layout.Plan(need, headroom);
    ASSERT_EQ(plan.has_value(), lack.has_value());
    if (!plan) return;
    const std::size_t movable = std::ranges::count_if(
        layout.spare, [&](const SparePage& page) { return !page.range.Overlaps(plan->window); });
    EXPECT_EQ(plan->moves.size(), std::min(movable, SaturatingSub(*lack, headroom) / kUnit));
    EXPECT_EQ(plan->growth_bytes, *lack - plan->moves.size() * kUnit);
  });
}

TEST(PlanPages, EveryPlanCanBeCarriedOut) {
  ForRandomCases(4, 4 * kUnit, [](Layout layout, const Need& need, std::size_t headroom) {
    if (const auto plan = layout.Plan(need, headroom)) ExpectSound(layout, need, *plan);
    layout.Add('.', 32);
    const std::optional<PagePlan> plan = layout.Plan(need, headroom);
    ASSERT_TRUE(plan);
    ExpectSound(layout, need, *plan);
  });
}

TEST(PlanPages, TheSmallestHolePaysFirstFromItsTop) {
  std::vector<SparePage> pages = {
      {Units(0, 1), 2 * kUnit}, {Units(1, 1), 2 * kUnit}, {Units(5, 1), kUnit}};
  SortByPreference(pages);
  EXPECT_EQ((Ranges{pages[0].range, pages[1].range, pages[2].range}),
            (Ranges{Units(5, 1), Units(1, 1), Units(0, 1)}));
}

TEST(PlanPages, APageTooLargeForTheBestGapGoesToTheOpenEnd) {
  Layout layout;
  layout.Add('f', 4);
  layout.Add('#', 1);
  layout.Add('f', 4);
  layout.Add('.', 1);
  layout.Add('#', 1);
  const Need need = {5 * kUnit};
  EXPECT_EQ(layout.Plan(need, kUnit).value().window, Units(5, 5));
  EXPECT_FALSE(layout.Plan(need, 0)) << "it should ask for more addresses, and not grow";

  layout.Add('.', 8);
  const PagePlan plan = layout.Plan(need, 0).value();
  EXPECT_EQ(plan.window, Units(11, 5));
  EXPECT_EQ(plan.moves.size(), 2u);
  EXPECT_EQ(plan.growth_bytes, 0u);
}

}  // namespace
}  // namespace usmm::internal
