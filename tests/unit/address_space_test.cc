#include "lib/backing/address_space.h"

#include <gtest/gtest.h>
#include <sys/resource.h>

#include <cstdlib>
#include <deque>

#include "tests/unit/fake_page_mapper.h"

namespace usmm::internal {
namespace {

constexpr std::size_t kUnit = FakePageMapper::kGranularity;

class AddressSpaceTest : public testing::Test {
 protected:
  ~AddressSpaceTest() override {
    addresses.RemoveIf([](Range) { return true; });
    EXPECT_EQ(mapper.reserved_bytes, 0u);
  }

  FakePageMapper mapper;
  AddressSpace addresses{mapper, kUnit};
};

TEST_F(AddressSpaceTest, ARegionIsInProportionToTheCap) {
  for (const std::size_t cap : {16 * kMiB, kGiB, 80 * kGiB}) {
    EXPECT_EQ(addresses.Extend({kUnit}, cap)->size(), 4 * cap);
    EXPECT_LE(addresses.Extend({256, 1, kSmallZone}, cap)->size(), cap);
    addresses.RemoveIf([](Range) { return true; });
  }
}

TEST_F(AddressSpaceTest, RegionsNeverTouch) {
  const Range first = *addresses.Extend({kUnit}, kGiB);
  EXPECT_LT(first.end, addresses.Extend({kUnit}, kGiB)->begin);
}

TEST_F(AddressSpaceTest, ARegionFitsANeedWhoseAlignmentExceedsTheCap) {
  for (int i = 0; i < 3; ++i) {
    EXPECT_TRUE(addresses.Extend({3 * kMiB, kGiB}, 4 * kMiB)->Fits(3 * kMiB, kGiB));
  }
}

TEST_F(AddressSpaceTest, ARefusalLeadsToSmallerRegionsAndThenToUnsupported) {
  mapper.largest_reservation = 100 * kMiB;
  EXPECT_GE(addresses.Extend({90 * kMiB}, 80 * kGiB)->size(), 90 * kMiB);
  EXPECT_EQ(addresses.Extend({200 * kMiB}, 80 * kGiB).code(), ErrorCode::kUnsupported);
  EXPECT_EQ(addresses.regions().size(), 1u);
}

void ReserveUnderALimit() {
  constexpr std::size_t kLimit = 64 * kGiB;
  constexpr std::size_t kPools = 100;
  const rlimit limit = {kLimit, kLimit};
  ASSERT_EQ(setrlimit(RLIMIT_AS, &limit), 0);
  FakePageMapper mapper;
  std::deque<AddressSpace> pools;
  const auto add_pool = [&] {
    return pools.emplace_back(mapper, kUnit).Extend({kUnit}, 80 * kGiB)->size();
  };
  const std::size_t first = add_pool();
  while (pools.size() < kPools) EXPECT_GE(add_pool(), kUnit);
  EXPECT_LE(mapper.reserved_bytes, kLimit / 8 + kPools * 2 * kUnit);
  for (AddressSpace& pool : pools) pool.RemoveIf([](Range) { return true; });
  EXPECT_EQ(add_pool(), first);
  std::_Exit(testing::Test::HasFailure() ? 1 : 0);
}

TEST(AddressSpaceDeathTest, AllPoolsTogetherTakeAShareOfTheAddressLimit) {
  if (WITH_SANITIZER) GTEST_SKIP() << "a sanitizer's own addresses exceed any useful limit";
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(ReserveUnderALimit(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace usmm::internal
