// Time limits, fences over the device and advice, against a real driver's kernels and captures.
#include <chrono>
#include <optional>
#include <stdexcept>
#include <thread>

#include "tests/hardware/driver.h"

namespace hardware {
namespace {

TEST_P(HardwareTest, NothingWaitsForAKernelOnAStreamThatUsmmNeverSaw) {
  usmm::PoolOptions options;
  options.max_size = 64 * kMiB;
  options.wait_limit = std::chrono::milliseconds(20);
  for (const usmm::Kind kind : usmm::kAllKinds) {
    std::optional<usmm::Pool> pool = NewPool(kind, options);
    void* block = pool->Allocate(40 * kMiB).value();
    CUstream unseen = CreateStream();
    Stall stall(unseen);
    CU(cuStreamDestroy, unseen);

    usmm::Free(block).value();
    if (pool->strategy() == usmm::Strategy::kArena) {
      EXPECT_EQ(pool->Allocate(40 * kMiB).code(), usmm::ErrorCode::kOutOfMemory);
    }
    pool->Trim().value();
    EXPECT_EQ(pool->stats().pending_bytes, 40 * kMiB);
    pool.reset();
    EXPECT_TRUE(stall.holding());
    stall.Release();
    device().Synchronize().value();
  }
}

TEST_P(HardwareTest, ACaptureOnABareHandleIsSparedHoweverLongItRuns) {
  const usmm::Pool for_graph = NewPool();
  const usmm::Pool pool = NewPool();
  CUstream origin = CreateStream();
  CUstream side = CreateStream();
  CUevent event = nullptr;
  CU(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
  const auto order = [&](CUstream first, CUstream second) {
    CU(cuEventRecord, event, first);
    CU(cuStreamWaitEvent, second, event, 0);
  };
  void* plain = pool.Allocate(64 * kMiB).value();
  void* result = Scratch(kMiB);

  // usmm sees only a stream that was forked into the capture, between other nodes.
  CU(cuStreamBeginCapture, origin, CU_STREAM_CAPTURE_MODE_GLOBAL);
  Set(origin, result, 1, kMiB);
  order(origin, side);
  void* temporary = for_graph.AllocateAsync(kMiB, device().Borrow(side)).value();
  Set(side, temporary, 2, kMiB);
  Copy(side, result, temporary, kMiB);
  usmm::FreeAsync(temporary, device().Borrow(side)).value();
  order(side, origin);
  // One target is enough to show that no clock ends the protection.
  if (GetParam().strategy == usmm::Strategy::kArena) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5100));
  }
  usmm::Free(plain).value();
  pool.Trim().value();
  EXPECT_EQ(pool.stats().pending_bytes, 64 * kMiB);
  CUgraph graph = nullptr;
  CU(cuStreamEndCapture, origin, &graph);
  CU(cuStreamDestroy, side);

  pool.Trim().value();
  EXPECT_EQ(pool.stats().pending_bytes, 0);
  CUgraphExec executable = nullptr;
  CU(cuGraphInstantiateWithFlags, &executable, graph, 0);
  CU(cuGraphLaunch, executable, origin);
  EXPECT_TRUE(Holds(origin, result, 2, kMiB));
  CU(cuGraphExecDestroy, executable);
  CU(cuGraphDestroy, graph);
  CU(cuEventDestroy, event);
  CU(cuStreamDestroy, origin);
}

TEST_P(HardwareTest, ACaptureMayBeginRightAfterAPlainFree) {
  const usmm::Pool pool = NewPool();
  CUstream busy = CreateStream();
  CUstream captured = CreateStream();
  void* target = Scratch(kMiB);
  for (int round = 0; round < 20; ++round) {
    void* block = pool.Allocate(64 * kMiB).value();
    Stall stall(busy);
    usmm::Free(block).value();
    CU(cuStreamBeginCapture, captured, CU_STREAM_CAPTURE_MODE_GLOBAL);
    Set(captured, target, 1, kMiB);
    stall.Release();
    CUgraph graph = nullptr;
    CU(cuStreamEndCapture, captured, &graph);
    CU(cuGraphDestroy, graph);
    device().Synchronize().value();
  }
  pool.Trim().value();
  EXPECT_EQ(pool.stats().reserved_bytes, 0);
  CU(cuStreamDestroy, busy);
  CU(cuStreamDestroy, captured);
}

TEST_P(HardwareTest, TheReleaseThresholdNeedsNoWaitOnAnIdleDevice) {
  usmm::PoolOptions options;
  options.release_threshold = 0;
  const usmm::Stream stream = NewStream();
  for (const usmm::Kind kind : usmm::kAllKinds) {
    const usmm::Pool pool = NewPool(kind, options);
    usmm::Free(pool.Allocate(kMiB).value()).value();
    usmm::FreeAsync(pool.AllocateAsync(kMiB, stream).value(), stream).value();
    device().Synchronize().value();
    EXPECT_EQ(pool.stats().reserved_bytes, 0);

    // A stream's wait covers less, so a fence that is slow to finish may take one more.
    usmm::Free(pool.Allocate(kMiB).value()).value();
    for (int waits = 0; waits < 100 && pool.stats().reserved_bytes > 0; ++waits) {
      stream.Synchronize().value();
    }
    EXPECT_EQ(pool.stats().reserved_bytes, 0);
  }
}

TEST_P(HardwareTest, ANewSharedBlockHasNoAdvice) {
  try {
    Bind("cuMemRangeGetAttribute");
  } catch (const std::runtime_error& error) {
    GTEST_SKIP() << error.what();
  }
  const auto is_read_mostly = [](void* block) {
    int value = -1;
    CU(cuMemRangeGetAttribute, &value, sizeof value, CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY,
       Address(block) + kMiB / 2, std::size_t{1});
    return value != 0;
  };
  const usmm::Pool pool = NewPool(usmm::Kind::kShared);
  void* block = pool.Allocate(kMiB).value();
  usmm::Advise(block, kMiB, usmm::Advice::kSetReadMostly).value();
  EXPECT_TRUE(is_read_mostly(block));
  usmm::FreeIdle(block).value();
  void* next = pool.Allocate(kMiB).value();
  EXPECT_EQ(next, block);
  EXPECT_FALSE(is_read_mostly(next));
  usmm::FreeIdle(next).value();
}

}  // namespace
}  // namespace hardware
