// What each generation of driver can do, and drivers that fail.
#include <cstdlib>

#include "tests/scenarios/scenario.h"

namespace usmm::scenarios {
namespace {

SCENARIO_SUITE(Failures, true);
using Versions = Simulated;

PoolOptions DriverOptions(std::size_t max_size = 0) {
  PoolOptions options;
  options.strategy = Strategy::kDriver;
  options.max_size = max_size;
  return options;
}

TEST_F(Versions, AbilitiesFollowTheRunningDriver) {
  const sim::Driver driver = sim::LoadedDriver();
  const DeviceInfo& info = device().info();
  EXPECT_EQ(info.driver, (driver.cuda() ? "CUDA " : "HIP ") + std::to_string(driver.version / 100) +
                             "." + std::to_string(driver.version % 100));
  EXPECT_EQ(info.abilities.page_mapping, driver.AtLeast(1002, 0));
  EXPECT_EQ(info.abilities.driver_pools, driver.AtLeast(1102, 602));
  EXPECT_EQ(info.abilities.graph_capture, driver.AtLeast(1000, 0));
  PoolOptions pages;
  pages.backing = Backing::kPages;
  EXPECT_EQ(device().CreatePool(Kind::kDevice, pages).code(),
            driver.AtLeast(1002, 0) ? ErrorCode::kOk : ErrorCode::kUnsupported);
}

TEST_F(Versions, NothingIsReservedUnasked) {
  const Pool pool = *device().CreatePool(Kind::kDevice);
  EXPECT_EQ(sim::Held().device_bytes + sim::Held().pinned_bytes + sim::Held().managed_bytes, 0);
}

TEST_F(Versions, ADriverPoolsCapIsKeptOrRefusedButNeverDropped) {
  const sim::Driver driver = sim::LoadedDriver();
  const Result<Pool> pool = device().CreatePool(Kind::kDevice, DriverOptions(33 * kMiB));
  if (!driver.AtLeast(1202, 0)) {
    EXPECT_EQ(pool.code(), ErrorCode::kUnsupported);
    EXPECT_TRUE(Contains(pool.error().message, "12.2") && Contains(pool.error().message, "arena"));
    const Pool uncapped = *device().CreatePool(Kind::kDevice, DriverOptions());
    EXPECT_EQ(uncapped.native() != nullptr, driver.version >= 1102);
    return;
  }
  if (pool->native() != nullptr) {
    EXPECT_EQ(sim::PoolMaxSize(pool->native()), driver.cuda() ? 33 * kMiB : 0);
  }
  // CUDA would round the cap up to 64 MiB, and HIP would refuse after the trim.
  for (int round = 0; round < 2; ++round) {
    void* block = *pool->Allocate(33 * kMiB);
    EXPECT_EQ(pool->Allocate(1).error().shortage, Shortage::kCap);
    Free(block).value();
    device().Synchronize().value();
    pool->Trim().value();
  }
}

TEST_F(Versions, ADriverPoolKeepsMemoryUpToItsThreshold) {
  if (!device().info().abilities.driver_pools) GTEST_SKIP() << "the driver has no pools";
  const Pool pool = *device().CreatePool(Kind::kDevice, DriverOptions());
  const Stream stream = NewStream();
  FreeAsync(*pool.AllocateAsync(100 * kMiB, stream), stream).value();
  stream.Synchronize().value();
  EXPECT_EQ(sim::Held().device_bytes, 128 * kMiB);
  pool.SetReleaseThreshold(0).value();
  stream.Synchronize().value();
  EXPECT_EQ(sim::Held().device_bytes, 0);
}

TEST_F(Versions, AFailedPoolCreationGivesTheDriversError) {
  if (!device().info().abilities.driver_pools) GTEST_SKIP() << "the driver has no pools";
  sim::Fail(sim::Call::kCreatePool, {.status = sim::Status::kIllegalState});
  const Error error = device().CreatePool(Kind::kDevice, DriverOptions()).error();
  EXPECT_EQ(error.code, ErrorCode::kDriver);
  EXPECT_EQ(error.driver_code, 401);
}

TEST_F(Versions, AnUnknownErrorKeepsItsCodeAndGetsAName) {
  const Device& opened = device();
  sim::Fail(sim::Call::kCreateStream, {.status = static_cast<sim::Status>(987)});
  const Error error = opened.CreateStream().error();
  EXPECT_EQ(error.driver_code, 987);
  EXPECT_NE(error.driver_name, "");
}

TEST_F(Versions, StreamOrderedCallsWorkOnADeviceWithoutPools) {
  config.devices[0].pools = false;
  EXPECT_FALSE(device().info().abilities.driver_pools);
  const Stream stream = NewStream();
  for (const Pool& pool :
       {device().pool(Kind::kDevice), *device().CreatePool(Kind::kDevice, DriverOptions())}) {
    void* block = *pool.AllocateAsync(kMiB, stream);
    sim::Write(stream.native(), block, kMiB);
    FreeAsync(block, stream).value();
  }
}

// A program's life with a pool. Every step may fail, and is then tried again and has to succeed.
void LiveWithOneFailure(const std::function<Result<Device>()>& open,
                        const std::function<Result<Pool>(const Device&)>& create) {
  const auto step = [](const auto& call) {
    auto result = call();
    if (!result) {
      const Error& error = result.error();
      EXPECT_TRUE(error.code == ErrorCode::kUnavailable || error.driver_code != 0) << error.message;
      result = call();
    }
    return std::move(result).value();
  };
  const Device device = step(open);
  const Pool pool = step([&] { return create(device); });
  const Stream a = step([&] { return device.CreateStream(); });
  const Stream b = step([&] { return device.CreateStream(); });
  NativeStream bare = sim::CreateStream();
  for (int round = 0; round < 2; ++round) {
    void* shared = step([&] { return pool.AllocateAsync(5 * kMiB, a); });
    sim::Write(a.native(), shared, 5 * kMiB);
    step([&] { return b.WaitFor(a); });
    sim::Read(b.native(), shared, 5 * kMiB);
    step([&] { return RecordUse(shared, b); });
    step([&] { return FreeAsync(shared, a); });

    void* hooked = step([&] { return pool.AllocateZeroedAsync(kKiB, device.Borrow(bare)); });
    sim::Write(bare, hooked, kKiB);
    step([&] { return FreeAsync(hooked, device.Borrow(bare)); });

    void* plain = step([&] { return pool.Allocate(40 * kMiB); });
    sim::Write(bare, plain, 40 * kMiB);
    step([&] { return Free(plain); });
    step([&] { return pool.Trim(); });
  }
  sim::DestroyStream(bare);
  step([&] { return device.Synchronize(); });
  EXPECT_EQ(pool.stats().live_bytes, 0);
  sim::StopFailing();
  device.Synchronize().value();
}

class EveryCall : public Scenario {
 protected:
  void FailEach(sim::Failure failure) {
    for (;; ++failure.skip) {
      SCOPED_TRACE("failing call " + std::to_string(failure.skip));
      const std::uint64_t injected = sim::Totals().injected_failures;
      sim::Configure(config);
      sim::Fail(sim::Call::kAny, failure);
      ASSERT_NO_THROW(LiveWithOneFailure(
          [&] { return Device::Open(DeviceId(0), options); },
          [&](const Device& device) { return TryNewPool(pool_options, device); }));
      CloseAndCheck();
      if (HasFailure() || sim::Totals().injected_failures == injected) break;
    }
    EXPECT_GT(failure.skip, 20);
  }

  PoolOptions pool_options;
};

INSTANTIATE_TEST_SUITE_P(, EveryCall,
                         testing::ValuesIn(Variants([](const Variant&) { return true; })),
                         testing::PrintToStringParamName());

TEST_P(EveryCall, FailingInTurnGivesAClearErrorAndLeaksNothing) {
  FailEach({.status = sim::Status::kUnknown, .spare_cleanup = true});
}

TEST_P(EveryCall, RunningOutOfMemoryInTurnLeaksNothing) {
  FailEach({.status = sim::Status::kOutOfMemory, .spare_cleanup = true});
}

TEST_P(EveryCall, FailingInTurnIsSafeInGuardMode) {
  config.queries_per_progress = 2;
  pool_options.guard = true;
  FailEach({.status = sim::Status::kUnknown, .spare_cleanup = true});
}

TEST_P(Failures, AZeroedBlockIsNotLostWhenTheDriverKeepsFailing) {
  const Pool pool = NewPool();
  NativeStream bare = sim::CreateStream();
  for (std::uint64_t skip = 0; skip < 40; ++skip) {
    sim::Fail(sim::Call::kAny, {.skip = skip, .times = SIZE_MAX, .spare_cleanup = true});
    const Result<void*> block = pool.AllocateZeroedAsync(kKiB, device().Borrow(bare));
    sim::StopFailing();
    if (block) FreeAsync(*block, device().Borrow(bare)).value();
    ASSERT_EQ(pool.stats().live_blocks, 0) << skip;
  }
  sim::DestroyStream(bare);
}

// What the driver would not take back stays on the pool's books, and goes at the next try.
TEST_P(Failures, MemoryThatTheDriverWouldNotReleaseIsNotForgotten) {
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  for (const sim::Call call : {sim::Call::kFree, sim::Call::kUnmap, sim::Call::kPoolFree}) {
    void* block = *pool.AllocateAsync(100 * kMiB, stream);
    sim::Fail(call);
    if (!FreeAsync(block, stream)) FreeAsync(block, stream).value();
    static_cast<void>(device().Synchronize());
    static_cast<void>(pool.Trim());
    sim::StopFailing();
    device().Synchronize().value();
    pool.Trim().value();
    EXPECT_EQ(HeldBytes(), 0);
    EXPECT_EQ(pool.stats().reserved_bytes, 0);
  }
}

}  // namespace
}  // namespace usmm::scenarios
