#include "tools/matrix/matrix.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace usmm::matrix {
namespace {

TEST(LimitMatrix, PassesOnEveryDevicePresentInLittleMemory) {
  const DeviceList list = ListDevices().value();
  ASSERT_FALSE(list.devices.empty());
  for (const DeviceInfo& device : list.devices) {
    SCOPED_TRACE(device.id);
    const Report report = matrix::Run(device.id).value();
    EXPECT_THAT(report.failures, ::testing::IsEmpty());
    EXPECT_EQ(report.out_of_memory, 0);
    ASSERT_EQ(report.rows.size(), 6);
    for (const Row& row : report.rows) {
      EXPECT_LT(row.peak_reserved_bytes, std::size_t{256} << 20);
      for (const Tally& tally : row.forms) EXPECT_TRUE(row.unsupported || tally.cases > 0);
    }
  }
}

}  // namespace
}  // namespace usmm::matrix
