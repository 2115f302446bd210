// Which device's streams may touch device memory.

#include "tests/scenarios/scenario.h"

namespace usmm::scenarios {
namespace {

SCENARIO_SUITE(Reach, v.on_device());

TEST_P(Reach, AFillFromAnotherDeviceNeedsPeerAccess) {
  const Pool pool = NewPool();
  const Device second = OpenDevice(1);
  const Stream far = *second.CreateStream();
  void* block = *pool.Allocate(kKiB);
  const unsigned char value = 7;

  const std::uint64_t transfers = sim::Calls(sim::Call::kTransfer);
  EXPECT_EQ(Fill(block, kKiB, &value, 1, far).code(), ErrorCode::kWrongDevice);
  EXPECT_EQ(Fill2D(block, 64, {32, 4}, &value, 1, second.Borrow(nullptr)).code(),
            ErrorCode::kWrongDevice);
  EXPECT_EQ(sim::Calls(sim::Call::kTransfer), transfers);

  second.EnablePeerAccess(device()).value();
  Fill(block, kKiB, &value, 1, far).value();
  EXPECT_EQ(Peek(block, far.native()), value);
  second.DisablePeerAccess(device()).value();
  EXPECT_EQ(Fill(block, kKiB, &value, 1, far).code(), ErrorCode::kWrongDevice);
  FreeIdle(block).value();
}

TEST_P(Reach, OpeningPoolsGrantsWhatTheDriversOwnPeerAccessDoesNot) {
  const Pool pool = NewPool();
  const Device second = OpenDevice(1);
  void* before = *pool.Allocate(100 * kMiB);
  device().OpenPoolsTo(second).value();
  void* after = *pool.Allocate(100 * kMiB);
  // Plain allocations are left to the program's own call.
  const bool needs_grant = variant().pages() || variant().vendor_pool();
  for (void* block : {before, after}) {
    EXPECT_EQ(sim::CanReach(1, block), needs_grant);
    FreeIdle(block).value();
  }
}

}  // namespace
}  // namespace usmm::scenarios
