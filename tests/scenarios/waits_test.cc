// Waits on a simulated driver: streams that usmm has never seen, dead contexts, and captures that a
// fence over the device would break.

#include <atomic>
#include <chrono>
#include <future>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "tests/scenarios/scenario.h"

namespace usmm::scenarios {
namespace {

SCENARIO_SUITE(Waits, true);
SCENARIO_SUITE(PlainMemoryWaits, !v.pages() && !v.vendor_pool());
SCENARIO_SUITE(CallersContext, sim::LoadedDriver().cuda());
SCENARIO_SUITE(AnotherDevicesContext, sim::LoadedDriver().cuda() && !v.on_device());
SCENARIO_SUITE(ArenaWaits, v.arena());
SCENARIO_SUITE(PageWaits, v.pages());
SCENARIO_SUITE(BareCaptures, v.arena() && sim::LoadedDriver().AtLeast(1001, 0));

// A wait that ignored it would hang the test.
PoolOptions CappedWithLimit(std::chrono::milliseconds wait_limit) {
  PoolOptions options;
  options.max_size = 64 * kMiB;
  options.wait_limit = wait_limit;
  return options;
}

TEST_P(ArenaWaits, LimitsHoldBehindAStreamThatUsmmHasNeverSeen) {
  const Pool pool = NewPool(CappedWithLimit(std::chrono::milliseconds(10)));
  NativeStream unseen = sim::CreateStream();
  void* block = *pool.Allocate(40 * kMiB);
  sim::Gate gate = sim::Stall(unseen);
  sim::Write(unseen, block, 40 * kMiB);
  Free(block).value();
  EXPECT_EQ(pool.Allocate(40 * kMiB).code(), ErrorCode::kOutOfMemory);
  EXPECT_EQ(pool.SetMaxSize(2 * kMiB).code(), ErrorCode::kInvalidArgument);
  pool.Trim().value();
  EXPECT_GE(pool.stats().reserved_bytes, 40 * kMiB);
  gate.Open();
  sim::DestroyStream(unseen);
}

TEST_P(Waits, IdleMemoryStaysWhileGivingItBackWouldBlock) {
  std::optional<Pool> pool = NewPool();
  NativeStream unseen = sim::CreateStream();
  FreeIdle(*pool->Allocate(40 * kMiB)).value();
  sim::Gate gate = sim::Stall(unseen);
  pool->Trim().value();
  pool->SetReleaseThreshold(0).value();
  NewStream().Synchronize().value();
  pool.reset();
  EXPECT_FALSE(sim::IsIdle(unseen));
  gate.Open();
  sim::DestroyStream(unseen);
  device().Synchronize().value();
  EXPECT_EQ(HeldBytes(), 0);
}

TEST_P(PlainMemoryWaits, WorkQueuedJustBeforeTheDriversFreeHoldsNoOneUp) {
  const Pool pool = NewPool();
  NativeStream unseen = sim::CreateStream();
  FreeIdle(*pool.Allocate(40 * kMiB)).value();
  sim::Gate at_free = sim::Block(sim::Call::kFree);
  std::thread trimmer([&] { EXPECT_TRUE(pool.Trim()); });
  at_free.AwaitArrival();
  sim::Gate stall = sim::Stall(unseen);
  at_free.Open();
  trimmer.join();
  EXPECT_TRUE(pool.Trim());
  FreeIdle(*pool.Allocate(80 * kMiB)).value();
  EXPECT_EQ(pool.stats().reserved_bytes, HeldBytes());

  stall.Open();
  sim::DestroyStream(unseen);
  device().Synchronize().value();
  pool.Trim().value();
  EXPECT_EQ(pool.stats().reserved_bytes, 0);
}

TEST_P(PlainMemoryWaits, MemoryThatLeftLateMakesRoomUnderTheCap) {
  if (!variant().takes_cap()) GTEST_SKIP() << "the driver strategy takes no cap here";
  const Pool pool = NewPool(CappedWithLimit(std::chrono::milliseconds(10)));
  NativeStream unseen = sim::CreateStream();
  FreeIdle(*pool.Allocate(40 * kMiB)).value();
  sim::Gate at_free = sim::Block(sim::Call::kFree);
  pool.Trim().value();
  at_free.Open();
  while (HeldBytes() > 0) std::this_thread::yield();

  sim::Gate stall = sim::Stall(unseen);
  // The thread that freed it may still be on its way out of the driver.
  Result<void*> next = pool.Allocate(40 * kMiB);
  for (int i = 0; !next && i < 100; ++i) next = pool.Allocate(40 * kMiB);
  ASSERT_EQ(next.error().message, "");
  FreeIdle(*next).value();
  stall.Open();
  sim::DestroyStream(unseen);
}

TEST_P(Waits, PlainFreesOfEverySizeComeBackThoughWorkIsAlwaysRunningAtTheFree) {
  if (variant().arena() && !variant().pages()) GTEST_SKIP() << "outgrown slabs stay until a trim";
  const Pool pool = NewPool();
  NativeStream unseen = sim::CreateStream();
  for (std::size_t mebibytes = 8; mebibytes < 100; ++mebibytes) {
    void* block = *pool.Allocate(mebibytes * kMiB);
    sim::Gate stall = sim::Stall(unseen);
    Free(block).value();
    stall.Open();
    sim::Synchronize(unseen);
  }
  // The blocks add up to 4,922 MiB.
  if (!variant().vendor_pool()) {
    EXPECT_LE(pool.stats().peak_reserved_bytes, 400 * kMiB);
  }
  EXPECT_LE(pool.stats().pending_bytes, 200 * kMiB);
  sim::DestroyStream(unseen);
}

TEST_P(ArenaWaits, BatchesThatMissedTheirFenceAreNoReasonToGrow) {
  const Pool pool = NewPool();
  NativeStream unseen = sim::CreateStream();
  std::vector<void*> blocks(100);
  for (int round = 0; round < 2; ++round) {
    for (void*& block : blocks) block = *pool.Allocate(16 * kMiB);
    sim::Gate stall = sim::Stall(unseen);
    for (void* block : blocks) Free(block).value();
    stall.Open();
    sim::SynchronizeContext();
  }
  EXPECT_LE(pool.stats().peak_reserved_bytes, 2000 * kMiB);
  sim::DestroyStream(unseen);
}

TEST_P(CallersContext, IsLeftAloneOnceTheDeviceAndItsBlocksAreGone) {
  sim::Handle primary = sim::CurrentContext();
  options.context = sim::CreateContext(0);
  sim::SetCurrentContext(options.context);
  NativeStream unseen = sim::CreateStream();
  sim::Gate stall = sim::Stall(unseen);
  std::thread opener;
  {
    const Device own = OpenDevice(0);
    void* block = *TryNewPool({}, own)->Allocate(16 * kMiB);
    sim::Write(unseen, block, kMiB);
    Free(block).value();
    opener = std::thread([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      stall.Open();
    });
  }
  opener.join();
  EXPECT_EQ(HeldBytes(), 0);
  sim::DestroyStream(unseen);
  sim::SetCurrentContext(primary);
  sim::DestroyContext(std::exchange(options.context, nullptr));
  device().Synchronize().value();
}

TEST_P(AnotherDevicesContext, IsLeftAloneByTheFreesThatWaitedForIt) {
  const Pool pool = NewPool();
  void* block = *pool.Allocate(kMiB);
  options.context = sim::CreateContext(1);
  {
    const Device own = OpenDevice(1);
    const Stream stream = *own.CreateStream();
    sim::Write(stream.native(), block, kMiB);
    Free(block).value();
  }
  sim::DestroyContext(std::exchange(options.context, nullptr));
  device().Synchronize().value();
  pool.Trim().value();
  EXPECT_EQ(pool.stats().reserved_bytes, 0);
}

TEST_P(CallersContext, IsLeftAloneAfterAClosingWaitHasRunOut) {
  ExpectMemoryToStay();
  sim::Handle primary = sim::CurrentContext();
  options.context = sim::CreateContext(0);
  sim::SetCurrentContext(options.context);
  NativeStream unseen = sim::CreateStream();
  sim::Gate stall = sim::Stall(unseen);
  PoolOptions hasty;
  hasty.wait_limit = std::chrono::milliseconds(10);
  void* block = *TryNewPool(hasty, OpenDevice(0))->Allocate(16 * kMiB);
  Free(block).value();
  stall.Open();
  sim::SynchronizeContext();
  sim::DestroyStream(unseen);
  sim::SetCurrentContext(primary);
  // The driver frees what is left in the context, which the checker would call a leak.
  sim::DestroyContext(std::exchange(options.context, nullptr));
  sim::TakeFaults();

  // The driver may hand the address out again, so no pool can go on claiming it.
  EXPECT_NE(Prefetch(block, 1, Location::kHost, NewStream()).code(), ErrorCode::kAlreadyFreed);
  Free(*NewPool().Allocate(16 * kMiB)).value();
  device().Synchronize().value();
}

// Only a kernel's fault proves that the work is over.
TEST_P(AnotherDevicesContext, WhoseClosingWaitFailsBreaksNoPool) {
  ExpectMemoryToStay();
  sim::Handle primary = sim::CurrentContext();
  for (const bool faults : {true, false}) {
    const Pool pool = *TryNewPool({}, *Device::Open("cpu"));
    void* block = *pool.Allocate(128 * kMiB);
    options.context = sim::CreateContext(1);
    sim::SetCurrentContext(options.context);
    NativeStream unseen = sim::CreateStream();
    sim::Gate stall = sim::Stall(unseen);
    if (faults) sim::FaultKernel(unseen);
    {
      const Device own = OpenDevice(1);
      Free(block).value();
      faults ? stall.Open() : sim::Fail(sim::Call::kAny, {.times = UINT64_MAX});
    }
    sim::StopFailing();
    pool.Trim().value();
    EXPECT_EQ(pool.stats().pending_bytes, faults ? 0 : 128 * kMiB);

    stall.Open();
    sim::ClearKernelFault(1);
    sim::SynchronizeContext();
    sim::SetCurrentContext(primary);
    sim::DestroyContext(std::exchange(options.context, nullptr));
    const Result<void*> next = pool.Allocate(256 * kMiB);
    ASSERT_EQ(next.error().message, "");
    FreeIdle(*next).value();
  }
}

TEST_P(Waits, WorkOnTheCpuReusesTemporariesOfAGpusPool) {
  if (variant().on_device()) GTEST_SKIP() << "the CPU cannot use device memory";
  const Pool pool = NewPool();
  const Stream cpu = *Device::Open("cpu")->CreateStream();
  std::promise<void> queued;
  cpu.Enqueue([&] { queued.get_future().wait(); }).value();
  for (int i = 0; i < 100; ++i) {
    cpu.Enqueue([&] { EXPECT_TRUE(Free(*pool.Allocate(8 * kMiB))); }).value();
  }
  queued.set_value();
  cpu.Synchronize().value();
  EXPECT_LE(pool.stats().peak_reserved_bytes, 200 * kMiB);
}

TEST_P(CallersContext, IsLeftAloneByThreadsThatWorkOnOtherDevices) {
  const Stream stream = *Device::Open("cpu")->CreateStream();
  const DeviceOptions usual = options;
  std::atomic<bool> done = false;
  std::thread bystander([&] {
    while (!done) {
      for (int i = 0; i < 100; ++i) EXPECT_TRUE(stream.Synchronize());
      EXPECT_TRUE(Device::Open(DeviceId(0), usual));
    }
  });
  for (int round = 0; round < 200; ++round) {
    DeviceOptions own = usual;
    own.context = sim::CreateContext(1);
    {
      const Device device = *Device::Open(DeviceId(1), own);
      const Stream work = *device.CreateStream();
      FreeAsync(*TryNewPool({}, device)->AllocateAsync(kMiB, work), work).value();
      work.Synchronize().value();
    }
    sim::DestroyContext(own.context);
  }
  done = true;
  bystander.join();
}

TEST_P(Waits, AContextWideFenceReplacesTheWaitForTheDevice) {
  if (!sim::LoadedDriver().AtLeast(1205, 9999)) GTEST_SKIP() << "the driver has no such fence";
  const Pool pool = NewPool();
  const std::uint64_t waits = sim::Calls(sim::Call::kSynchronizeContext);
  for (int i = 0; i < 40; ++i) Free(*pool.Allocate(16 * kMiB)).value();
  EXPECT_EQ(sim::Calls(sim::Call::kSynchronizeContext), waits);
  EXPECT_LE(pool.stats().peak_reserved_bytes, 64 * kMiB);
}

TEST_P(ArenaWaits, ADeadContextGivesItsErrorAtOnce) {
  enum Form { kOwnStream, kDroppedStream, kBareHandle, kPlain };
  for (const Form form : {kOwnStream, kDroppedStream, kBareHandle, kPlain}) {
    SCOPED_TRACE(form);
    const Pool pool = NewPool(CappedWithLimit(std::chrono::hours(1)));
    const Stream faulting = NewStream();
    std::optional<Stream> dropped = NewStream();
    void* block = *pool.Allocate(40 * kMiB);
    sim::Gate gate = sim::Stall(faulting.native());
    sim::FaultKernel(faulting.native());
    dropped->WaitFor(faulting).value();
    if (form == kOwnStream) FreeAsync(block, faulting).value();
    if (form == kDroppedStream) FreeAsync(block, *dropped).value();
    if (form == kBareHandle) FreeAsync(block, device().Borrow(faulting.native())).value();
    if (form == kPlain) Free(block).value();
    dropped.reset();
    gate.Open();

    const Result<void*> next = pool.Allocate(40 * kMiB);
    EXPECT_EQ(next.code(), ErrorCode::kDriver);
    EXPECT_EQ(next.error().driver_code, static_cast<int>(sim::Status::kIllegalAddress));
    EXPECT_EQ(pool.SetMaxSize(2 * kMiB).error().driver_code, next.error().driver_code);
    sim::ClearKernelFault(0);
    device().Synchronize().value();
  }
}

TEST_P(ArenaWaits, AnyCallThatKeepsFailingEndsTheWait) {
  for (const sim::Call call : {sim::Call::kQueryEvent, sim::Call::kRecordEvent, sim::Call::kAny}) {
    const Pool pool = NewPool(CappedWithLimit(std::chrono::hours(1)));
    const Stream stream = NewStream();
    // A large block that its own stream cannot reuse is given its fence at the free.
    if (call == sim::Call::kRecordEvent && !variant().on_device()) continue;
    sim::Gate stall = sim::Stall(stream.native());
    FreeAsync(*pool.AllocateAsync(40 * kMiB, stream), stream).value();
    stall.Open();
    sim::Fail(call, {.status = sim::Status::kIllegalAddress, .times = UINT64_MAX});
    const Result<void*> next = pool.Allocate(40 * kMiB);
    sim::StopFailing();
    EXPECT_EQ(next.error().driver_code, static_cast<int>(sim::Status::kIllegalAddress));
  }
}

TEST_P(PageWaits, AThreadThatGrowsThePoolHoldsUpNoOtherStream) {
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  const Stream other = NewStream();
  FreeIdle(*pool.Allocate(64 * kMiB)).value();
  sim::Gate asking = sim::Block(sim::Call::kDescribe);
  std::thread grower([&] {
    for (const std::size_t bytes : {8 * kGiB, 16 * kGiB}) {
      FreeAsync(*pool.AllocateAsync(bytes, other), other).value();
    }
  });
  asking.AwaitArrival();
  EXPECT_GE(pool.stats().reserved_bytes, 64 * kMiB);
  FreeAsync(*pool.AllocateAsync(kKiB, stream), stream).value();
  asking.Open();
  grower.join();
}

TEST_P(ArenaWaits, TryingARequestTakesOnlyWhatIsAtHand) {
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  EXPECT_EQ(pool.TryAllocateAsync(kKiB, stream), nullptr);
  EXPECT_EQ(pool.stats().reserved_bytes, 0);
  void* first = *pool.AllocateAsync(kKiB, stream);
  EXPECT_EQ(pool.TryAllocateAsync(0, stream), nullptr);
  EXPECT_EQ(pool.TryAllocateAsync(pool.max_alloc_size() + 1, stream), nullptr);
  void* second = pool.TryAllocateAsync(kKiB, stream);
  EXPECT_EQ(Address(second), Address(first) + kKiB);
  for (void* block : {first, second}) FreeAsync(block, stream).value();
}

TEST_P(BareCaptures, ACaptureIsSparedForExactlyAsLongAsItRuns) {
  ExpectGraphMemoryBack();
  const Pool for_graph = NewPool();
  const Pool pool = NewPool(CappedWithLimit(std::chrono::milliseconds(200)));
  NativeStream handle = sim::CreateStream();
  void* plain = *pool.Allocate(40 * kMiB);

  sim::BeginCapture(handle);
  void* captured = *for_graph.AllocateAsync(kMiB, device().Borrow(handle));
  sim::Write(handle, captured, kMiB);
  FreeAsync(captured, device().Borrow(handle)).value();
  Free(plain).value();
  pool.Trim().value();
  EXPECT_EQ(device().Synchronize().code(), ErrorCode::kInvalidArgument);
  sim::Handle graph = sim::EndCapture(handle);
  ASSERT_NE(graph, nullptr);
  EXPECT_EQ(sim::NodeCount(graph), 1);

  // The graph lives on, and usmm never sees the handle again.
  sim::DestroyStream(handle);
  const Result<void*> next = pool.Allocate(40 * kMiB);
  ASSERT_EQ(next.error().message, "");
  FreeIdle(*next).value();
  sim::DestroyGraph(graph);
}

}  // namespace
}  // namespace usmm::scenarios
