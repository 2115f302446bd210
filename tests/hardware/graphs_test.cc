// Allocation in and around real graph captures, all in the strictest mode.
#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "tests/hardware/driver.h"
#include "usmm/graph_pool.h"

namespace hardware {
namespace {

// Throws if `body` invalidates the capture.
CUgraph Capture(CUstream stream, const std::function<void()>& body) {
  CU(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
  EXPECT_NO_THROW(body());
  CUgraph graph = nullptr;
  CU(cuStreamEndCapture, stream, &graph);
  return graph;
}

// The graph itself is destroyed, so only the executable keeps its memory.
CUgraphExec Instantiate(CUgraph graph) {
  CUgraphExec executable = nullptr;
  CU(cuGraphInstantiateWithFlags, &executable, graph, 0);
  CU(cuGraphDestroy, graph);
  return executable;
}

// Writes `value` to `to` by way of a temporary block.
void SetThroughTemporary(const usmm::Pool& pool, usmm::StreamRef stream, CUstream native, void* to,
                         unsigned char value) {
  void* temporary = pool.AllocateAsync(kMiB, stream).value();
  Set(native, temporary, value, kMiB);
  Copy(native, to, temporary, kMiB);
  usmm::FreeAsync(temporary, stream).value();
}

TEST_P(HardwareTest, ReplayingAGraphOverTwoStreamsSparesFreshBlocks) {
  const usmm::Pool pool = NewPool();
  const usmm::Stream a = NewStream();
  const usmm::Stream b = NewStream();
  void* from_a = Scratch(kMiB);
  void* from_b = Scratch(kMiB);
  CUgraphExec executable = Instantiate(Capture(Native(a), [&] {
    b.WaitFor(a).value();
    for (int step = 0; step < 4; ++step) {
      SetThroughTemporary(pool, a, Native(a), from_a, 1);
      SetThroughTemporary(pool, b, Native(b), from_b, 2);
    }
    a.WaitFor(b).value();
  }));

  std::vector<void*> fresh;
  for (int i = 0; i < 32; ++i) {
    const usmm::Stream& stream = i % 2 == 0 ? a : b;
    fresh.push_back(pool.AllocateAsync(kMiB, stream).value());
    Set(Native(stream), fresh.back(), 3, kMiB);
  }
  device().Synchronize().value();
  pool.Trim().value();
  for (int launch = 0; launch < 100; ++launch) CU(cuGraphLaunch, executable, Native(a));

  EXPECT_TRUE(Holds(Native(a), from_a, 1, kMiB));
  EXPECT_TRUE(Holds(Native(a), from_b, 2, kMiB));
  for (void* block : fresh) {
    EXPECT_TRUE(Holds(Native(a), block, 3, kMiB));
    usmm::FreeAsync(block, a).value();
  }
  CU(cuGraphExecDestroy, executable);
}

TEST_P(HardwareTest, TheGraphsOfAGraphPoolShareMemoryAndKeepTheirResultsApart) {
  constexpr int kGraphs = 16;
  constexpr std::size_t kTemporaryBytes = 32 * kMiB;
  const usmm::Pool pool = NewPool();
  const usmm::Stream stream = NewStream();
  const usmm::GraphPool graphs = device().CreateGraphPool().value();
  // The results come first. One that was allocated in a later capture could lie where an earlier
  // graph has its temporary, and the graphs could then run only in the order of their captures.
  std::vector<void*> results(kGraphs);
  std::vector<CUgraphExec> executables(kGraphs);
  for (int i = 0; i < kGraphs; ++i) {
    executables[i] = Instantiate(Capture(Native(stream), [&] {
      graphs.Join(stream).value();
      if (i == 0) {
        for (void*& result : results) result = pool.AllocateAsync(kMiB, stream).value();
      }
      auto* temporary = static_cast<char*>(pool.AllocateAsync(kTemporaryBytes, stream).value());
      Set(Native(stream), temporary, i + 1, kTemporaryBytes);
      Copy(Native(stream), results[i], temporary + i * kMiB, kMiB);
      usmm::FreeAsync(temporary, stream).value();
    }));
  }
  EXPECT_EQ(graphs.blocks().size(), kGraphs);
  EXPECT_LE(pool.stats().peak_reserved_bytes, kGraphs * kTemporaryBytes / 4);

  device().Synchronize().value();
  pool.Trim().value();
  void* fresh = pool.AllocateAsync(kTemporaryBytes, stream).value();
  Set(Native(stream), fresh, 99, kTemporaryBytes);
  for (int launch = 0; launch < 2 * kGraphs; ++launch) {
    CU(cuGraphLaunch, executables[launch * 7 % kGraphs], Native(stream));
  }
  for (int i = 0; i < kGraphs; ++i) EXPECT_TRUE(Holds(Native(stream), results[i], i + 1, kMiB));
  EXPECT_TRUE(Holds(Native(stream), fresh, 99, kTemporaryBytes));

  // The graphs that are left keep the shared memory when the first one dies.
  CU(cuGraphExecDestroy, executables.front());
  pool.Trim().value();
  Set(Native(stream), results.back(), 0, kMiB);
  CU(cuGraphLaunch, executables.back(), Native(stream));
  EXPECT_TRUE(Holds(Native(stream), results.back(), kGraphs, kMiB));
  for (int i = 1; i < kGraphs; ++i) CU(cuGraphExecDestroy, executables[i]);
  for (void* result : results) usmm::FreeAsync(result, stream).value();
  usmm::FreeAsync(fresh, stream).value();
}

TEST_P(HardwareTest, ABareHandleCanCapture) {
  const usmm::Pool pool = NewPool();
  CUstream stream = CreateStream();
  void* result = Scratch(kMiB);
  SetThroughTemporary(pool, device().Borrow(stream), stream, result, 1);
  CUgraphExec executable = Instantiate(Capture(
      stream, [&] { SetThroughTemporary(pool, device().Borrow(stream), stream, result, 2); }));

  void* fresh = pool.AllocateAsync(kMiB, device().Borrow(stream)).value();
  Set(stream, fresh, 3, kMiB);
  CU(cuGraphLaunch, executable, stream);
  EXPECT_TRUE(Holds(stream, result, 2, kMiB));
  EXPECT_TRUE(Holds(stream, fresh, 3, kMiB));
  usmm::FreeAsync(fresh, device().Borrow(stream)).value();
  CU(cuGraphExecDestroy, executable);
  CU(cuStreamDestroy, stream);
}

#if CUDA_VERSION >= 12000
TEST_P(HardwareTest, AThousandGraphUpdatesKeepMemoryFlat) {
  int version = 0;
  CU(cuDriverGetVersion, &version);
  if (version < 12000) GTEST_SKIP() << "this way to update a graph needs CUDA 12";
  const usmm::Pool pool = NewPool();
  const usmm::Stream stream = NewStream();
  void* result = Scratch(kMiB);
  const auto capture = [&](int step) {
    return Capture(Native(stream),
                   [&] { SetThroughTemporary(pool, stream, Native(stream), result, step % 251); });
  };
  CUgraphExec executable = Instantiate(capture(0));
  for (int step = 1; step <= 1000; ++step) {
    CUgraph graph = capture(step);
    CUgraphExecUpdateResultInfo outcome{};
    CU(cuGraphExecUpdate, executable, graph, &outcome);
    CU(cuGraphDestroy, graph);
    CU(cuGraphLaunch, executable, Native(stream));
    ASSERT_TRUE(Holds(Native(stream), result, step % 251, 1));
  }
  CU(cuGraphExecDestroy, executable);
  // Keeping every step's block would take 1,000 MiB.
  EXPECT_LE(pool.stats().peak_reserved_bytes, 128 * kMiB);
}
#endif

TEST_P(HardwareTest, AnotherThreadLeavesACaptureValid) {
  const usmm::Stream capturing = NewStream();
  void* result = Scratch(kMiB);
  for (const usmm::Kind kind : usmm::kAllKinds) {
    SCOPED_TRACE(usmm::ToString(kind));
    const usmm::Pool pool = NewPool(kind);
    void* earlier = pool.AllocateAsync(kMiB, capturing).value();
    void* plain = pool.Allocate(kMiB).value();
    Set(Native(capturing), earlier, 1, kMiB);

    const auto meddle = [&] {
      const usmm::Stream other = NewStream();
      usmm::FreeAsync(earlier, other).value();
      usmm::Free(plain).value();
      for (const usmm::StreamRef stream :
           {usmm::StreamRef(other), device().Borrow(other.native())}) {
        usmm::FreeAsync(pool.AllocateZeroedAsync(40 * kMiB, stream).value(), stream).value();
        other.Synchronize().value();
        pool.Trim().value();
      }
      device().QueryMemory().value();
    };
    CUgraphExec executable = Instantiate(Capture(Native(capturing), [&] {
      SetThroughTemporary(pool, capturing, Native(capturing), result, 2);
      std::jthread([&] { EXPECT_NO_THROW(meddle()); }).join();
    }));
    CU(cuGraphLaunch, executable, Native(capturing));
    EXPECT_TRUE(Holds(Native(capturing), result, 2, kMiB));
    CU(cuGraphExecDestroy, executable);
  }
}

TEST_P(HardwareTest, CapturedHostWorkRunsAtEachLaunchAndDiesWithTheGraph) {
  const usmm::Stream stream = NewStream();
  const auto runs = std::make_shared<std::atomic<int>>();
  CUgraphExec executable =
      Instantiate(Capture(Native(stream), [&] { stream.Enqueue([runs] { ++*runs; }).value(); }));
  for (int launch = 0; launch < 10; ++launch) CU(cuGraphLaunch, executable, Native(stream));
  stream.Synchronize().value();
  EXPECT_EQ(*runs, 10);

  CU(cuGraphExecDestroy, executable);
  for (int step = 0; step < 2000 && runs.use_count() > 1; ++step) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  EXPECT_EQ(runs.use_count(), 1);
}

}  // namespace
}  // namespace hardware
