#include "lib/backing/idle_memory.h"

#include <gtest/gtest.h>

#include <new>

#include "tests/unit/print.h"

namespace usmm::internal {
namespace {

Range Granules(std::size_t first, std::size_t end) { return {first * kGranule, end * kGranule}; }

// Three regions that adjoin.
class IdleMemoryTest : public testing::Test {
 protected:
  IdleMemoryTest() {
    idle.AddRegion(Granules(100, 200), kLargeZone, {});
    idle.AddRegion(Granules(200, 300), kLargeZone, {});
    idle.AddRegion(Granules(300, 400), kSmallZone, {});
  }

  // Empty if nothing is lent.
  Range Borrow(const Need& need, Range tail = {}, std::size_t wanted = 0) {
    Range loan;
    const bool lent = *idle.Lend(need, tail, wanted, [&](const Extent& extent) {
      loan = extent.range;
      return Result<void>();
    });
    EXPECT_EQ(lent, !loan.empty());
    return loan;
  }

  IdleMemory idle{/*needed_after_fork=*/false};
};

TEST_F(IdleMemoryTest, RangesMergeInsideARegionAndNotAcrossTwo) {
  for (const Range& range : {Granules(180, 190), Granules(200, 210), Granules(190, 200)}) {
    idle.Insert(range);
  }
  EXPECT_EQ(idle.Ranges(kLargeZone), (Ranges{Granules(180, 200), Granules(200, 210)}));
  EXPECT_EQ(idle.Largest(), 20 * kGranule);
  EXPECT_TRUE(Borrow({21 * kGranule}).empty());
  EXPECT_FALSE(idle.ExtentOf(Granules(180, 200)).wall_before);
  EXPECT_TRUE(idle.ExtentOf(Granules(180, 200)).wall_after);
}

TEST_F(IdleMemoryTest, TakeRemovesAllOfARangeOrNothing) {
  idle.Insert(Granules(110, 120));
  EXPECT_FALSE(idle.Take(Granules(115, 121)));
  EXPECT_FALSE(idle.Take(Granules(109, 115)));
  EXPECT_TRUE(idle.Contains(Granules(110, 120)));
  EXPECT_TRUE(idle.Take(Granules(112, 114)));
  EXPECT_EQ(idle.Ranges(kLargeZone), (Ranges{Granules(110, 112), Granules(114, 120)}));
}

TEST_F(IdleMemoryTest, ALoanComesFromTheBestFitOfItsZone) {
  for (const Range& range : {Granules(110, 130), Granules(140, 145), Granules(300, 303)}) {
    idle.Insert(range);
  }
  EXPECT_EQ(Borrow({2 * kGranule + 1}), Granules(140, 143));
  EXPECT_EQ(Borrow({2 * kGranule, 16 * kGranule}), Granules(112, 114));
  EXPECT_EQ(Borrow({1, 1, kSmallZone}, {}, /*wanted=*/kGiB), Granules(300, 303));
  EXPECT_TRUE(Borrow({1, 1, kSmallZone}).empty());
}

TEST_F(IdleMemoryTest, ALoanExtendsATailButNotAcrossAWall) {
  idle.Insert(Granules(110, 112));
  idle.Insert(Granules(200, 202));
  EXPECT_EQ(Borrow({5 * kGranule}, Granules(106, 110)), Granules(110, 111));
  EXPECT_TRUE(Borrow({5 * kGranule}, Granules(196, 200)).empty());
}

TEST_F(IdleMemoryTest, MemoryStaysIdleIfTheBorrowerFailsOrThrows) {
  idle.Insert(Granules(110, 120));
  const Need need = {kGranule, 16 * kGranule};
  const auto fail = [](const Extent&) -> Result<void> { return Error(ErrorCode::kDriver, ""); };
  const auto run_out = [](const Extent&) -> Result<void> { throw std::bad_alloc(); };
  EXPECT_EQ(idle.Lend(need, {}, 0, fail).code(), ErrorCode::kDriver);
  EXPECT_THROW((void)idle.Lend(need, {}, 0, run_out), std::bad_alloc);
  EXPECT_EQ(idle.Ranges(kLargeZone), Ranges{Granules(110, 120)});
}

TEST_F(IdleMemoryTest, ARemovedRegionsAddressesCanJoinAnotherZone) {
  idle.RemoveRegion(Granules(200, 300));
  idle.AddRegion(Granules(200, 250), kHugeZone, {});
  EXPECT_EQ(idle.ZoneOf(Granules(200, 201)), kHugeZone);
  EXPECT_EQ(idle.ZoneOf(Granules(199, 200)), kLargeZone);
  EXPECT_TRUE(idle.ExtentOf(Granules(199, 200)).wall_after);
}

}  // namespace
}  // namespace usmm::internal
