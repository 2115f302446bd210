// The allocation-limit matrix at its full sizes, which only a simulated device can afford.
#include "tools/matrix/matrix.h"

#include "tests/scenarios/scenario.h"

namespace usmm::scenarios {
namespace {

using Matrix = Simulated;

TEST_F(Matrix, PassesAtFullSize) {
  const matrix::Report report = *matrix::Run(DeviceId(0), {.full_size = true});
  EXPECT_GT(report.cases(), 1000);
  EXPECT_EQ(report.failures, std::vector<std::string>());
}

}  // namespace
}  // namespace usmm::scenarios
