// Several devices, and contexts, streams, pools and memory that the application made itself.
#include <future>
#include <thread>

#include "tests/scenarios/scenario.h"

namespace usmm::scenarios {
namespace {

SCENARIO_SUITE(TwoDevices, true);
SCENARIO_SUITE(Peers, v.on_device());
SCENARIO_SUITE(Contexts, sim::LoadedDriver().cuda());
using Foreign = Simulated;

TEST_P(TwoDevices, EachPoolUsesItsOwnDevice) {
  const Pool first = NewPool();
  const Pool second = *TryNewPool({}, OpenDevice(1));
  void* on_first = *first.Allocate(kMiB);
  EXPECT_EQ(sim::Held(1).device_bytes + sim::Held(1).managed_bytes + sim::Held(1).pinned_bytes, 0);
  const sim::Ledger before = sim::Held(0);
  void* on_second = *second.Allocate(kMiB);
  EXPECT_EQ(sim::Held(0).device_bytes, before.device_bytes);
  EXPECT_EQ(QueryPointer(on_first).value().device->id, DeviceId(0));
  EXPECT_EQ(QueryPointer(on_second).value().device->id, DeviceId(1));
  FreeIdle(on_first).value();
  FreeIdle(on_second).value();
}

TEST_P(TwoDevices, AFreeWithTheWrongDeviceCurrentUsesTheOwnersContext) {
  const Device second = OpenDevice(1);
  const Pool pool = *TryNewPool({}, second);
  const Stream stream = *second.CreateStream();
  const sim::Handle current = sim::CurrentContext();
  const std::uint64_t wrong = sim::Totals().wrong_context_frees;
  for (int i = 0; i < 300; ++i) {
    void* block = *pool.Allocate(kMiB);
    sim::Write(stream.native(), block, kMiB);
    Free(block).value();
  }
  second.Synchronize().value();
  pool.Trim().value();
  EXPECT_EQ(HeldBytes(), 0);
  EXPECT_EQ(sim::Totals().wrong_context_frees, wrong);
  EXPECT_EQ(sim::CurrentContext(), current);
}

TEST_P(TwoDevices, OnlyHostAndSharedBlocksWorkOnAnotherDevicesStream) {
  const Pool pool = NewPool();
  const Stream near = NewStream();
  const Device second = OpenDevice(1);
  const Stream far = *second.CreateStream();
  const Result<void*> block = pool.AllocateAsync(kMiB, far);
  if (variant().on_device()) {
    EXPECT_EQ(block.code(), ErrorCode::kWrongDevice);
    return;
  }
  sim::Gate stall = sim::Stall(far.native());
  sim::Write(far.native(), *block, kMiB);
  FreeAsync(*block, far).value();
  void* next = *pool.AllocateAsync(kMiB, near);
  sim::HostWrite(next, kMiB);
  FreeAsync(next, near).value();
  stall.Open();
}

TEST_P(TwoDevices, APlainFreeCoversWorkOnEveryDeviceThatCanReachTheBlock) {
  config.queries_per_progress = 10;
  const Pool pool = NewPool();
  const Device second = OpenDevice(1);
  second.EnablePeerAccess(device()).value();
  const Stream far = *second.CreateStream();
  for (int i = 0; i < 1000; ++i) {
    void* block = *pool.Allocate(kMiB);
    sim::Write(nullptr, block, kMiB);
    sim::Wait(far.native(), nullptr);
    sim::Read(far.native(), block, kMiB);
    Free(block).value();
  }
  second.Synchronize().value();
  second.DisablePeerAccess(device()).value();
}

TEST_P(Peers, AnotherDevicesHandleIsRefused) {
  const Pool pool = NewPool();
  const Stream far = *OpenDevice(1).CreateStream();
  // CUDA cannot tell a stream's context before 9.2.
  if (!sim::LoadedDriver().AtLeast(902, 0)) GTEST_SKIP() << "no cuStreamGetCtx";
  EXPECT_EQ(device().AdoptStream(far.native()).code(), ErrorCode::kWrongDevice);
  EXPECT_EQ(pool.AllocateAsync(1, device().Borrow(far.native())).code(), ErrorCode::kWrongDevice);
}

TEST_P(Peers, AccessCoversMemoryFromBeforeAndAfter) {
  const Pool pool = NewPool();
  const Device second = OpenDevice(1);
  const Stream far = *second.CreateStream();
  void* before = *pool.Allocate(100 * kMiB);
  EXPECT_FALSE(sim::CanReach(1, before));
  EXPECT_TRUE(*second.CanAccessPeer(device()));
  second.EnablePeerAccess(device()).value();
  second.EnablePeerAccess(device()).value();
  const Pool later_pool = NewPool();
  const std::vector<void*> blocks = {before, *pool.Allocate(100 * kMiB),
                                     *later_pool.Allocate(100 * kMiB)};
  for (void* block : blocks) sim::Write(far.native(), block, 100 * kMiB);
  far.Synchronize().value();
  second.DisablePeerAccess(device()).value();
  for (void* block : blocks) {
    EXPECT_FALSE(sim::CanReach(1, block));
    EXPECT_TRUE(sim::CanReach(0, block));
    FreeIdle(block).value();
  }
}

TEST_P(Peers, APeersUseHoldsBackReuse) {
  const Pool pool = NewPool();
  const Device second = OpenDevice(1);
  second.EnablePeerAccess(device()).value();
  const Stream near = NewStream();
  const Stream far = *second.CreateStream();
  sim::Gate stall = sim::Stall(far.native());
  for (int i = 0; i < 4; ++i) {
    void* block = *pool.AllocateAsync(kMiB, near);
    sim::Write(near.native(), block, kMiB);
    far.WaitFor(near).value();
    sim::Read(far.native(), block, kMiB);
    if (i % 2 == 0) RecordUse(block, far).value();
    FreeAsync(block, i % 2 == 0 ? near : far).value();
  }
  stall.Open();
  second.DisablePeerAccess(device()).value();
}

TEST_F(Foreign, PeerAccessIsAnErrorWhereTheDevicesLackIt) {
  config.devices[1].peer_access = false;
  const Device second = OpenDevice(1);
  EXPECT_FALSE(*second.CanAccessPeer(device()));
  EXPECT_EQ(second.EnablePeerAccess(device()).code(), ErrorCode::kUnsupported);
}

TEST_P(Contexts, TheCallersOwnContextIsUsedAndLeftAsItWas) {
  const sim::Handle primary = sim::CurrentContext();
  options.context = sim::CreateContext(0);
  sim::SetCurrentContext(options.context);
  NativeStream native = sim::CreateStream();
  sim::SetCurrentContext(primary);
  EXPECT_EQ(Device::Open(DeviceId(1), options).code(), ErrorCode::kWrongDevice);
  {
    const Device own = OpenDevice(0);
    const Pool pool = *TryNewPool({}, own);
    const Stream stream = *own.AdoptStream(native);
    for (int i = 0; i < 300; ++i) {
      void* block = *pool.AllocateAsync(kMiB, i % 2 == 0 ? stream : own.Borrow(native));
      sim::Write(native, block, kMiB);
      (i % 3 == 0 ? Free(block) : FreeAsync(block, stream)).value();
    }
    own.Synchronize().value();
    EXPECT_EQ(sim::CurrentContext(), primary);
  }
  // This is a fault if usmm has left memory in it.
  sim::DestroyContext(options.context);
}

TEST_F(Foreign, AnAdoptedStreamOutlivesItsWrapper) {
  NativeStream native = sim::CreateStream();
  FreeAsync(*device().pool(Kind::kDevice).AllocateAsync(kMiB, *device().AdoptStream(native)),
            *device().AdoptStream(native))
      .value();
  sim::DestroyStream(native);
  device().pool(Kind::kDevice).Trim().value();
  Free(*device().pool(Kind::kDevice).Allocate(kGiB)).value();
}

TEST_F(Foreign, AnAdoptedStreamMayDieWhileAnotherThreadLooksAtIt) {
  if (!device().info().abilities.graph_capture) GTEST_SKIP() << "there is nothing to look for";
  NativeStream native = sim::CreateStream();
  std::optional<Stream> adopted = *device().AdoptStream(native);
  sim::Gate gate = sim::Block(sim::Call::kQueryCapture);
  const std::jthread looker([&] { device().Synchronize().value(); });
  gate.AwaitArrival();
  std::future<void> owner = std::async(std::launch::async, [&] {
    adopted.reset();
    sim::DestroyStream(native);
  });
  // The owner has to be held up, so this only gives it the chance to go wrong.
  owner.wait_for(std::chrono::milliseconds(20));
  gate.Open();
}

TEST_F(Foreign, AnAdoptedPoolIsCheckedCountedAndLeftAlive) {
  if (!device().info().abilities.driver_pools) {
    EXPECT_EQ(device().AdoptPool(&config).code(), ErrorCode::kUnsupported);
    return;
  }
  NativePool native = sim::CreatePool(0);
  {
    const Pool pool = *device().AdoptPool(native);
    const Stream stream = NewStream();
    EXPECT_EQ(pool.native(), native);
    EXPECT_EQ(pool.AllocateAsync(SIZE_MAX, stream).code(), ErrorCode::kInvalidSize);
    void* block = *pool.AllocateAsync(kMiB, stream);
    EXPECT_EQ(pool.stats().live_bytes, kMiB);
    EXPECT_EQ(sim::Held().device_bytes, 32 * kMiB);
    FreeAsync(block, stream).value();
    stream.Synchronize().value();
  }
  sim::DestroyPool(native);
}

TEST_F(Foreign, TheDriverIsAskedAboutForeignPointersOnlyOnRequest) {
  auto* foreign = static_cast<char*>(sim::AllocateDeviceMemory(kMiB));
  auto* own = static_cast<char*>(*device().pool(Kind::kDevice).Allocate(100));
  const std::uint64_t calls = sim::Calls();
  EXPECT_FALSE(QueryPointer(foreign));
  EXPECT_EQ(Free(foreign).code(), ErrorCode::kForeignPointer);
  EXPECT_EQ(QueryPointer(own + 99, device())->value().size, 100) << "the block, not its slab";
  EXPECT_FALSE(*QueryPointer(own + 100, device()));
  EXPECT_EQ(sim::Calls(), calls);

  const PointerInfo info = QueryPointer(foreign + 5, device())->value();
  EXPECT_EQ(info.base, foreign);
  EXPECT_EQ(info.size, kMiB);
  EXPECT_EQ(info.kind, Kind::kDevice);
  EXPECT_FALSE(info.pool);
  EXPECT_FALSE(*QueryPointer(&calls, device()));
  FreeIdle(own).value();
  sim::FreeDeviceMemory(foreign);
}

TEST_F(Foreign, AForeignPointerIsNotClaimedByTheWrongDevice) {
  if (!sim::LoadedDriver().AtLeast(902, 0)) GTEST_SKIP() << "the driver names no pointer's device";
  sim::SetCurrentContext(sim::RetainPrimaryContext(1));
  void* foreign = sim::AllocateDeviceMemory(kMiB);
  EXPECT_EQ(QueryPointer(foreign, device()).code(), ErrorCode::kWrongDevice);
  const Device second = OpenDevice(1);
  EXPECT_EQ(QueryPointer(foreign, second)->value().device->id, DeviceId(1));
  sim::FreeDeviceMemory(foreign);
}

}  // namespace
}  // namespace usmm::scenarios
