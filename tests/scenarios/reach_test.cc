// Which device's streams may touch device memory.

#include "tests/scenarios/scenario.h"
#include "usmm/usmm_c.h"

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

TEST_F(Simulated, TheCInterfaceOpensPoolsToo) {
  usmm_device_t* owner = nullptr;
  usmm_device_t* reader = nullptr;
  ASSERT_EQ(usmm_device_open(DeviceId(0).c_str(), nullptr, &owner), USMM_SUCCESS);
  ASSERT_EQ(usmm_device_open(DeviceId(1).c_str(), nullptr, &reader), USMM_SUCCESS);
  EXPECT_EQ(usmm_device_open_pools_to(owner, nullptr), USMM_ERROR_NULL_HANDLE);
  EXPECT_EQ(usmm_device_open_pools_to(owner, reader), USMM_SUCCESS);
  if (sim::LoadedDriver().cuda() && sim::LoadedDriver().AtLeast(1002, 0)) {
    void* block = *Device::Open(DeviceId(0))->pool(Kind::kDevice).Allocate(kMiB);
    EXPECT_TRUE(sim::CanReach(1, block));
    FreeIdle(block).value();
  }
  usmm_device_release(reader);
  usmm_device_release(owner);
}

}  // namespace
}  // namespace usmm::scenarios
