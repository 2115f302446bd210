// Green contexts and forked streams on the real driver, which the simulation imitates.
#include <cstddef>

#include "tests/hardware/driver.h"

namespace hardware {
namespace {

bool IsCapturing(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  CU(cuStreamIsCapturing, stream, &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

// What usmm relies on to learn, with no timer, that a capture has ended.
TEST_P(HardwareTest, AnIdleForkedStreamFollowsACaptureAndAddsNothing) {
  const usmm::Stream origin = NewStream();
  const usmm::Stream side = NewStream();
  const usmm::Stream idle = NewStream();
  void* scratch = Scratch(kMiB);
  for (const bool from_side : {false, true}) {
    for (const bool invalidate : {false, true}) {
      const usmm::Stream& used = from_side ? side : origin;
      CU(cuStreamBeginCapture, Native(origin), CU_STREAM_CAPTURE_MODE_GLOBAL);
      side.WaitFor(origin).value();
      Set(Native(used), scratch, 1, kMiB);
      idle.WaitFor(used).value();
      Set(Native(used), scratch, 2, kMiB);
      origin.WaitFor(side).value();
      if (invalidate) {
        EXPECT_ANY_THROW(CU(cuStreamSynchronize, Native(origin)));
      }
      EXPECT_TRUE(IsCapturing(Native(idle)));

      CUgraph graph = nullptr;
      if (invalidate) {
        EXPECT_ANY_THROW(CU(cuStreamEndCapture, Native(origin), &graph));
      } else {
        std::size_t nodes = 0;
        CU(cuStreamEndCapture, Native(origin), &graph);
        CU(cuGraphGetNodes, graph, nullptr, &nodes);
        EXPECT_EQ(nodes, 2);
        CU(cuGraphDestroy, graph);
      }
      EXPECT_FALSE(IsCapturing(Native(idle)));
    }
  }
}

TEST_P(HardwareTest, AFreeOnAGreenContextsStreamWaitsForItsWork) {
  if (!GreenContext::IsAvailable() || GetParam().device != "cuda:0") {
    GTEST_SKIP() << "this needs a real CUDA driver from 12.4";
  }
  const usmm::Pool pool = NewPool();
  const usmm::Stream other = NewStream();
  const GreenContext green;
  CUstream created = CreateStream();
  for (CUstream stream : {created, CUstream()}) {
    void* block = pool.AllocateAsync(64 * kMiB, device().Borrow(stream)).value();
    Stall stall(stream);
    Set(stream, block, 1, 64 * kMiB);
    usmm::FreeAsync(block, device().Borrow(stream)).value();
    pool.Trim().value();
    EXPECT_TRUE(stall.holding());
    EXPECT_GE(pool.stats().reserved_bytes, 64 * kMiB);

    void* fresh = pool.AllocateAsync(64 * kMiB, other).value();
    Set(Native(other), fresh, 2, 64 * kMiB);
    stall.Release();
    CU(cuStreamSynchronize, stream);
    EXPECT_TRUE(Holds(Native(other), fresh, 2, 64 * kMiB));
    usmm::FreeAsync(fresh, other).value();
    device().Synchronize().value();
    pool.Trim().value();
  }
  CU(cuStreamDestroy, created);
}

}  // namespace
}  // namespace hardware
