#include "lib/arena/waste_rule.h"

#include <gtest/gtest.h>

#include <cstdint>

namespace usmm::internal {
namespace {

TEST(WasteRule, ASmallPoolIsAllowedAFewPages) {
  EXPECT_EQ(ToleratedBytes(0, {}), 16 * kMiB);
  EXPECT_EQ(ToleratedBytes(100 * kMiB, {SIZE_MAX}), 116 * kMiB);
}

TEST(WasteRule, ALargePoolIsAllowedMoreUnderStrain) {
  EXPECT_EQ(ToleratedBytes(100 * 1000 * kMiB, {}), 101500 * kMiB);
  EXPECT_EQ(ToleratedBytes(100 * 1000 * kMiB, {SIZE_MAX}), 104 * 1000 * kMiB);
}

TEST(WasteRule, OnlyMovesThatNeverDieDownEarnTenPercent) {
  const auto tolerated_after = [](std::uint64_t costly_allocations) {
    Strain strain;
    for (std::uint64_t done = 0; done < 1'000'000; done += 1000) {
      strain.NoteMoves(done < costly_allocations ? 5 : 1, done);
    }
    return ToleratedBytes(1000 * 1000 * kMiB, strain);
  };
  EXPECT_EQ(tolerated_after(100'000), 1015 * 1000 * kMiB);
  EXPECT_EQ(tolerated_after(200'000), 1100 * 1000 * kMiB);
}

TEST(WasteRule, NeitherAHigherPeakNorMoreStrainAllowsLess) {
  for (std::size_t peak = 1; peak < kAddressLimit; peak *= 3) {
    for (std::size_t strain = 0; strain < 200; ++strain) {
      ASSERT_GT(ToleratedBytes(peak + 1, {strain}), ToleratedBytes(peak, {strain}));
      ASSERT_GE(ToleratedBytes(peak, {strain + 1}), ToleratedBytes(peak, {strain}));
    }
  }
}

TEST(WasteRule, WorkingMemoryIsBoundedByLiveBlocksAndByTheZone) {
  EXPECT_EQ(WorkingBytes(0, kGiB), 0u);
  EXPECT_EQ(WorkingBytes(3, kGiB), 3 * kGranule);
  EXPECT_EQ(WorkingBytes(1'000'000, 64 * kMiB), 32 * kMiB);
  EXPECT_EQ(WorkingBytes(1'000'000, kMiB), 512 * kKiB);
}

}  // namespace
}  // namespace usmm::internal
