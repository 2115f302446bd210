// Drives the placement code with random requests beside a model that knows each unit's state.

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <vector>

#include "lib/placement/blocks.h"
#include "lib/placement/range_set.h"

namespace usmm::internal {
namespace {

constexpr std::size_t kUnit = 4 * kKiB;
constexpr Address kBase = kGiB;
constexpr std::size_t kGranules = 48;
constexpr std::size_t kGranulesInSlab = 12;  // A wall stands between slabs.

class Model {
 public:
  enum State : char { kAbsent, kFree, kUsed };

  static bool IsWall(Address at) { return (at - kBase) % (kGranulesInSlab * kGranule) == 0; }

  bool All(Range range, State state) const {
    return std::all_of(&units_[Unit(range.begin)], &units_[Unit(range.end)],
                       [&](State unit) { return unit == state; });
  }
  void Set(Range range, State state) {
    std::fill(&units_[Unit(range.begin)], &units_[Unit(range.end)], state);
  }

  std::vector<Range> FreeRanges() const {
    std::vector<Range> ranges;
    for (Address at = kBase; at < kBase + kGranules * kGranule; at += kUnit) {
      if (units_[Unit(at)] != kFree) continue;
      if (ranges.empty() || ranges.back().end != at || IsWall(at)) ranges.push_back({at, at});
      ranges.back().end += kUnit;
    }
    return ranges;
  }

  std::map<Address, std::size_t> live;

 private:
  static std::size_t Unit(Address at) { return (at - kBase) / kUnit; }

  std::vector<State> units_ = std::vector(kGranules * kGranule / kUnit + 1, kAbsent);
};

class PlacementProperty : public testing::TestWithParam<unsigned> {
 protected:
  std::size_t Below(std::size_t bound) { return random_() % bound; }

  void Allocate() {
    const std::size_t bytes = 1 + Below(Below(4) == 0 ? 3 * kGranule : 3 * kUnit);
    const std::size_t alignment = kUnit << (Below(4) == 0 ? Below(6) : 0);
    const std::size_t size = AlignUp(bytes, kUnit);
    const std::vector<Range> free = model_.FreeRanges();
    const auto fits = [&](Range range) { return range.Fits(size, alignment); };

    Address block = alignment == kUnit ? blocks_.Allocate(bytes) : 0;
    if (block != 0) ExpectBestFit(block, size, free);
    if (block == 0) block = blocks_.AllocateThoroughly(bytes, alignment, kSmallZone);
    ASSERT_EQ(block != 0, std::any_of(free.begin(), free.end(), fits));
    if (block == 0) return;

    EXPECT_EQ(block % alignment, 0U);
    EXPECT_TRUE(std::any_of(free.begin(), free.end(), [&](Range range) {
      return range.Contains(block) && block + size <= range.end;
    }));
    model_.Set({block, block + size}, Model::kUsed);
    model_.live[block] = bytes;
  }

  // No hole that fits is in a lower bin than the one taken, and the tail comes after all holes.
  void ExpectBestFit(Address block, std::size_t size, const std::vector<Range>& free) {
    const auto taken =
        std::find_if(free.begin(), free.end(), [&](Range range) { return range.begin == block; });
    ASSERT_NE(taken, free.end());
    const Address top = blocks_.tail(kSmallZone).end;
    for (const Range& hole : free) {
      if (hole.end == top ||
          (hole.size() != size && BinMap::BinOf(hole.size()) <= BinMap::BinOf(size))) {
        continue;
      }
      EXPECT_NE(taken->end, top);
      EXPECT_LE(BinMap::BinOf(taken->size()), BinMap::BinOf(hole.size()));
    }
  }

  void Free() {
    if (model_.live.empty()) return;
    const auto victim =
        std::next(model_.live.begin(), static_cast<long>(Below(model_.live.size())));
    Blocks::Entry& entry = blocks_.Find(victim->first);
    ASSERT_EQ(entry.key, victim->first);
    EXPECT_EQ(blocks_.SizeOf(entry), victim->second);
    blocks_.Release(entry);
    model_.Set({victim->first, AlignUp(victim->first + victim->second, kUnit)}, Model::kFree);
    model_.live.erase(victim);
  }

  void Add() {
    Range range = {kBase + Below(kGranules) * kGranule, 0};
    for (range.end = range.begin + kGranule; !Model::IsWall(range.end) && Below(3) != 0;) {
      range.end += kGranule;
    }
    if (!model_.All(range, Model::kAbsent)) return;
    blocks_.Add({range, Model::IsWall(range.begin), Model::IsWall(range.end)}, kSmallZone);
    model_.Set(range, Model::kFree);
  }

  void RemoveOneRange() {
    const Address begin = kBase + Below(kGranules) * kGranule;
    const Range range = {begin, begin + (1 + Below(3)) * kGranule};
    const bool is_free = std::ranges::any_of(model_.FreeRanges(),
                                             [&](Range free) { return range.Clip(free) == range; });
    ASSERT_EQ(blocks_.RemoveIfFree(range, kSmallZone), is_free);
    if (is_free) model_.Set(range, Model::kAbsent);
  }

  void Remove() {
    for (const Range& range : blocks_.RemoveFreeGranules(kSmallZone)) {
      EXPECT_TRUE(model_.All(range, Model::kFree));
      model_.Set(range, Model::kAbsent);
    }
    for (const Range& range : model_.FreeRanges()) EXPECT_TRUE(range.Granules().empty());
  }

  void Query() {
    const Address address = kBase - kUnit + Below(kGranules * kGranule + 2 * kUnit);
    Address expected = 0;
    if (auto block = model_.live.upper_bound(address); block != model_.live.begin()) {
      --block;
      if (address < block->first + block->second) expected = block->first;
    }
    const Blocks::Entry* found = blocks_.FindLive(address);
    EXPECT_EQ(found != nullptr ? found->address() : 0, expected);
  }

  std::mt19937_64 random_{GetParam()};
  Blocks blocks_{{.unit = kUnit}};
  Model model_;
};

TEST_P(PlacementProperty, AgreesWithTheModel) {
  for (int step = 0; step < 5000 && !HasFailure(); ++step) {
    const std::size_t choice = Below(100);
    if (choice < 38) {
      Allocate();
    } else if (choice < 72) {
      Free();
    } else if (choice < 84) {
      Add();
    } else if (choice < 87) {
      choice == 84 ? Remove() : RemoveOneRange();
    } else {
      Query();
    }
    ASSERT_TRUE(blocks_.IsConsistent()) << "at step " << step;
  }
}

INSTANTIATE_TEST_SUITE_P(Seeds, PlacementProperty, testing::Range(0U, 8U));

class SizeClasses : public testing::TestWithParam<bool> {};
INSTANTIATE_TEST_SUITE_P(Rounding, SizeClasses, testing::Bool());

TEST_P(SizeClasses, ManySmallBlocksStayDisjointThroughTheCache) {
  constexpr Range kHeld = {kBase, kBase + 4 * kGiB};
  std::mt19937_64 random(1);
  Blocks blocks({.unit = 256, .size_classes = GetParam()});
  std::vector<std::pair<Address, std::size_t>> live(20'000);
  blocks.Add({{kHeld.begin, kHeld.end - kGranule}}, kSmallZone);
  for (std::size_t step = 0; step < 10 * live.size(); ++step) {
    if (step == live.size())
      blocks.Add({{kHeld.end - kGranule, kHeld.end}}, kSmallZone);  // Sizes the cache.
    auto& [block, bytes] = live[step < live.size() ? step : random() % live.size()];
    if (block != 0) {
      blocks.Release(blocks.Find(block));
      ASSERT_EQ(blocks.FindLive(block), nullptr);
    }
    bytes = 1 + random() % (100 * kKiB);
    block = blocks.Allocate(bytes);
    ASSERT_EQ(blocks.SizeOf(*blocks.FindLive(block + bytes - 1)), bytes);
  }
  std::sort(live.begin(), live.end());
  for (std::size_t i = 1; i < live.size(); ++i) {
    ASSERT_LE(live[i - 1].first + live[i - 1].second, live[i].first);
  }
  for (const auto& [block, bytes] : live) blocks.Release(blocks.Find(block));
  EXPECT_EQ(blocks.RemoveFreeGranules(kSmallZone), std::vector{kHeld});
}

TEST(Blocks, ShrinkingKeepsTheSurvivorsOfABurst) {
  Blocks blocks({.unit = 256});
  blocks.Add({{kBase, kBase + kGiB}}, kSmallZone);
  blocks.Add({{4 * kBase, 4 * kBase + kGiB}}, kLargeZone);
  const Address large = blocks.Allocate(5 * kMiB);
  std::vector<Address> burst(50'000);
  for (Address& block : burst) block = blocks.Allocate(100);
  for (std::size_t i = 0; i < burst.size(); ++i) {
    if (i % 1000 != 0) blocks.Release(blocks.Find(burst[i]));
  }
  blocks.ShrinkTables();
  EXPECT_LE(blocks.entries().size(), 1024U);
  ASSERT_TRUE(blocks.IsConsistent());
  EXPECT_EQ(blocks.FindLive(large + kMiB)->address(), 4 * kBase);
  for (std::size_t i = 0; i < burst.size(); i += 1000)
    blocks.Release(*blocks.FindLive(burst[i] + 99));
  EXPECT_EQ(blocks.LargestFree(kSmallZone), kGiB);
}

TEST(RangeSet, MergesNeighboursButNotAcrossWalls) {
  RangeSet set;
  set.AddRegion({100, 200});
  for (const Range range : {Range{100, 120}, {150, 200}, {120, 150}, {200, 230}}) set.Insert(range);
  EXPECT_EQ(set.Within({0, 220}), (std::vector<Range>{{100, 200}, {200, 220}}));
  set.Erase({110, 130});
  EXPECT_EQ(set.Around(199), (Range{130, 200}));
  EXPECT_TRUE(set.Around(110).empty());
  EXPECT_EQ(set.bytes(), 110U);
}

TEST(RangeSet, FindsTheSmallestRangeThatFits) {
  RangeSet set;
  for (const Range range : {Range{100, 170}, {200, 210}, {300, 330}}) set.Insert(range);
  EXPECT_EQ(set.BestFit(20, 1), (Range{300, 330}));
  EXPECT_EQ(set.BestFit(20, 64), (Range{100, 170}));
  EXPECT_EQ(set.BestFit(71, 1), std::nullopt);
}

}  // namespace
}  // namespace usmm::internal
