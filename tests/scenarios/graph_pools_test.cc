// Graph pools: their captures share memory, which no one else gets until the pool is gone.
#include <algorithm>
#include <optional>
#include <stdexcept>
#include <vector>

#include "tests/scenarios/scenario.h"

namespace usmm::scenarios {
namespace {

bool CanCapture() { return sim::LoadedDriver().AtLeast(1001, 0); }

// The CPU may write to the other kinds at once, so only device memory is reused in a capture.
SCENARIO_SUITE(GraphPoolReuse, (CanCapture() && v.arena() && v.on_device()));
SCENARIO_SUITE(GraphPoolLifetime, ReportsDeadGraphs());
SCENARIO_SUITE(GraphPoolCalls, CanCapture());

constexpr std::size_t kBytes = 64 * kMiB;

void* Output(const Pool& pool, StreamRef stream, NativeStream native, std::size_t bytes = kBytes) {
  void* block = *pool.AllocateAsync(bytes, stream);
  sim::Write(native, block, bytes);
  return block;
}

void* Scratch(const Pool& pool, StreamRef stream, NativeStream native, std::size_t bytes = kBytes) {
  void* block = Output(pool, stream, native, bytes);
  FreeAsync(block, stream).value();
  return block;
}

// Captures `body`, which has to leave the capture valid, and returns an executable graph.
template <typename Body>
sim::Handle Capture(NativeStream native, const Body& body) {
  sim::BeginCapture(native);
  body();
  sim::Handle graph = sim::EndCapture(native);
  if (graph == nullptr) throw std::runtime_error("the capture was invalidated");
  sim::Handle executable = sim::Instantiate(graph);
  sim::DestroyGraph(graph);
  return executable;
}

template <typename Body>
sim::Handle CaptureInto(const GraphPool& graphs, const Stream& stream, const Body& body) {
  return Capture(stream.native(), [&] {
    graphs.Join(stream).value();
    body();
  });
}

// A layer's input and output, which are live together.
sim::Handle CaptureLayer(const GraphPool& graphs, const Pool& pool, StreamRef stream,
                         NativeStream native, std::size_t bytes) {
  return Capture(native, [&] {
    graphs.Join(stream).value();
    void* input = Output(pool, stream, native, bytes);
    Scratch(pool, stream, native, bytes);
    FreeAsync(input, stream).value();
  });
}

void RunAndDestroy(const std::vector<sim::Handle>& executables, const Stream& stream) {
  for (sim::Handle executable : executables) sim::Launch(executable, stream.native());
  stream.Synchronize().value();
  for (sim::Handle executable : executables) sim::DestroyGraph(executable);
}

std::size_t ReservedAfterTrim(const Device& device, const Pool& pool) {
  device.Synchronize().value();
  pool.Trim().value();
  return pool.stats().reserved_bytes;
}

constexpr std::size_t kGraphs = 32;
constexpr std::size_t kStep = 8 * kMiB;
constexpr std::size_t kLargestGraph = 2 * kGraphs * kStep;
constexpr std::size_t kNearLargest = kLargestGraph + kLargestGraph / 8;

TEST_P(GraphPoolReuse, GraphsOfFallingSizeTakeTheLargestAndNotTheSum) {
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  const GraphPool graphs = *device().CreateGraphPool();
  std::vector<sim::Handle> executables;
  for (std::size_t size = kGraphs; size > 0; --size) {
    executables.push_back(CaptureLayer(graphs, pool, stream, stream.native(), size * kStep));
  }
  EXPECT_LE(pool.stats().peak_reserved_bytes, kNearLargest);
  RunAndDestroy(executables, stream);
  ExpectGraphMemoryBack();
}

TEST_P(GraphPoolReuse, CapturesOnABareHandleShare) {
  const Pool pool = NewPool();
  const GraphPool graphs = *device().CreateGraphPool();
  NativeStream bare = sim::CreateStream();
  std::vector<sim::Handle> executables;
  for (std::size_t size = kGraphs; size > 0; --size) {
    executables.push_back(CaptureLayer(graphs, pool, device().Borrow(bare), bare, size * kStep));
  }
  sim::DestroyStream(bare);
  EXPECT_LE(pool.stats().peak_reserved_bytes, kNearLargest);
  RunAndDestroy(executables, NewStream());
  EXPECT_EQ(sim::Totals().dead_handle_calls, 0);
  ExpectGraphMemoryBack();
}

TEST_P(GraphPoolReuse, CapturesOnDifferentStreamsShare) {
  const Pool pool = NewPool();
  const GraphPool graphs = *device().CreateGraphPool();
  std::vector<sim::Handle> executables;
  for (std::size_t size = kGraphs; size > 0; --size) {
    const Stream stream = NewStream();
    executables.push_back(CaptureLayer(graphs, pool, stream, stream.native(), size * kStep));
  }
  EXPECT_LE(pool.stats().peak_reserved_bytes, kNearLargest);
  RunAndDestroy(executables, NewStream());
  ExpectGraphMemoryBack();
}

TEST_P(GraphPoolReuse, ABlockOfOneCaptureThatIsFreedInTheNextIsReused) {
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  const GraphPool graphs = *device().CreateGraphPool();
  void* block = nullptr;
  sim::Handle first =
      CaptureInto(graphs, stream, [&] { block = Output(pool, stream, stream.native()); });
  sim::Handle second = CaptureInto(graphs, stream, [&] {
    sim::Read(stream.native(), block, kBytes);
    FreeAsync(block, stream).value();
    Scratch(pool, stream, stream.native());
  });
  EXPECT_LT(pool.stats().peak_reserved_bytes, 2 * kBytes);
  RunAndDestroy({first, second}, stream);
  ExpectGraphMemoryBack();
}

TEST_P(GraphPoolReuse, ABlockThatIsFreedBetweenTwoCapturesIsReused) {
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  const GraphPool graphs = *device().CreateGraphPool();
  void* block = nullptr;
  sim::Handle first =
      CaptureInto(graphs, stream, [&] { block = Output(pool, stream, stream.native()); });
  FreeAsync(block, stream).value();
  stream.Synchronize().value();
  sim::Handle second = CaptureInto(graphs, stream, [&] { Scratch(pool, stream, stream.native()); });
  EXPECT_LT(pool.stats().peak_reserved_bytes, 2 * kBytes);
  RunAndDestroy({first, second}, stream);
  ExpectGraphMemoryBack();
}

TEST_P(GraphPoolReuse, NothingOutsideThePoolGetsItsMemory) {
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  const GraphPool graphs = *device().CreateGraphPool();
  std::vector<void*> blocks;
  const auto scratch = [&] { blocks.push_back(Scratch(pool, stream, stream.native())); };
  const std::vector<sim::Handle> executables = {
      CaptureInto(graphs, stream, scratch), Capture(stream.native(), scratch),
      CaptureInto(*device().CreateGraphPool(), stream, scratch)};
  scratch();
  std::ranges::sort(blocks);
  for (std::size_t i = 1; i < blocks.size(); ++i) {
    EXPECT_GE(Address(blocks[i]) - Address(blocks[i - 1]), kBytes);
  }
  RunAndDestroy(executables, stream);
  ExpectGraphMemoryBack();
}

TEST_P(GraphPoolReuse, StatisticsAndOutOfMemoryNameWhatGraphsHold) {
  const Pool pool = NewCappedPool(kBytes + kBytes / 2);
  const Stream stream = NewStream();
  EXPECT_EQ(pool.stats().graph_bytes, 0);
  sim::Handle executable = CaptureInto(*device().CreateGraphPool(), stream,
                                       [&] { Scratch(pool, stream, stream.native()); });
  const PoolStats stats = pool.stats();
  EXPECT_GE(stats.graph_bytes, kBytes);
  EXPECT_LE(stats.graph_bytes, stats.pending_bytes + stats.cached_bytes);
  const Result<void*> refused = pool.AllocateAsync(kBytes, stream);
  ASSERT_EQ(refused.code(), ErrorCode::kOutOfMemory);
  EXPECT_PRED2(Contains, refused.error().message, "held by graphs");

  sim::DestroyGraph(executable);
  ExpectGraphMemoryBack();
  if (!ReportsDeadGraphs()) return;
  Scratch(pool, stream, stream.native());
  EXPECT_EQ(pool.stats().graph_bytes, 0);
}

TEST_P(GraphPoolLifetime, MemoryStaysUntilTheLastGraphOrHandleIsGone) {
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  enum Holder { kFirst, kSecond, kHandle };
  std::vector<Holder> order = {kFirst, kSecond, kHandle};
  do {
    std::optional<GraphPool> graphs = *device().CreateGraphPool();
    void* block = nullptr;
    sim::Handle first =
        CaptureInto(*graphs, stream, [&] { block = Output(pool, stream, stream.native()); });
    // This graph uses the block with no call to usmm.
    sim::Handle second =
        CaptureInto(*graphs, stream, [&] { sim::Write(stream.native(), block, kBytes); });
    FreeAsync(block, stream).value();
    for (const Holder holder : order) {
      ReservedAfterTrim(device(), pool);
      EXPECT_GE(HeldBytes(), kBytes);
      if (holder == kHandle) {
        graphs.reset();
      } else {
        RunAndDestroy({holder == kFirst ? first : second}, stream);
      }
    }
    EXPECT_EQ(ReservedAfterTrim(device(), pool), 0);
  } while (std::ranges::next_permutation(order).found);
}

TEST_P(GraphPoolLifetime, ARunningGraphKeepsTheMemoryAfterItIsDestroyed) {
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  const Stream replay = NewStream();
  sim::Handle executable = CaptureInto(*device().CreateGraphPool(), stream,
                                       [&] { Scratch(pool, stream, stream.native()); });
  sim::Gate stall = sim::Stall(replay.native());
  sim::Launch(executable, replay.native());
  sim::DestroyGraph(executable);
  pool.Trim().value();
  EXPECT_GE(HeldBytes(), kBytes);
  Scratch(pool, stream, stream.native());
  stall.Open();
  EXPECT_EQ(ReservedAfterTrim(device(), pool), 0);
}

TEST_P(GraphPoolLifetime, ALiveBlockOutlastsThePool) {
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  void* block = nullptr;
  RunAndDestroy({CaptureInto(*device().CreateGraphPool(), stream,
                             [&] {
                               block = *pool.AllocateAsync(kBytes, stream);
                               sim::Set(stream.native(), block, 5, 1);
                             })},
                stream);
  ReservedAfterTrim(device(), pool);
  Scratch(pool, stream, stream.native());
  EXPECT_EQ(Peek(block, stream.native()), 5);
  FreeAsync(block, stream).value();
  EXPECT_EQ(ReservedAfterTrim(device(), pool), 0);
}

TEST_P(GraphPoolLifetime, ALateJoinAlsoKeepsWhatTheCaptureAllocatedBefore) {
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  std::optional<GraphPool> graphs = *device().CreateGraphPool();
  void* early = nullptr;
  sim::Handle first = Capture(stream.native(), [&] {
    Scratch(pool, stream, stream.native());
    early = Output(pool, stream, stream.native());
    graphs->Join(stream).value();
    Scratch(pool, stream, stream.native(), kMiB);
  });
  sim::Handle second =
      CaptureInto(*graphs, stream, [&] { sim::Write(stream.native(), early, kBytes); });
  FreeAsync(early, stream).value();
  graphs.reset();
  RunAndDestroy({first}, stream);
  ReservedAfterTrim(device(), pool);
  EXPECT_GE(HeldBytes(), kBytes);

  // The checker sees a race if this gets the memory that the graph writes.
  const Stream other = NewStream();
  Scratch(pool, other, other.native());
  RunAndDestroy({second}, stream);
  EXPECT_EQ(ReservedAfterTrim(device(), pool), 0);
}

TEST_P(GraphPoolLifetime, AFailedCaptureHoldsNothing) {
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  std::optional<GraphPool> graphs = *device().CreateGraphPool();
  sim::BeginCapture(stream.native());
  graphs->Join(stream).value();
  Scratch(pool, stream, stream.native());
  EXPECT_ANY_THROW(sim::Synchronize(stream.native()));
  EXPECT_EQ(sim::EndCapture(stream.native()), nullptr);
  graphs.reset();
  EXPECT_EQ(ReservedAfterTrim(device(), pool), 0);
}

TEST_P(GraphPoolLifetime, TheLastHandleMayGoDuringACapture) {
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  sim::Handle executable = Capture(stream.native(), [&] {
    device().CreateGraphPool()->Join(stream).value();
    Scratch(pool, stream, stream.native());
  });
  ReservedAfterTrim(device(), pool);
  EXPECT_GE(HeldBytes(), kBytes);
  RunAndDestroy({executable}, stream);
  EXPECT_EQ(ReservedAfterTrim(device(), pool), 0);
}

TEST_P(GraphPoolCalls, BlocksListsTheLiveBlocksOfItsCapturesByAddress) {
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  const Stream side = NewStream();
  const GraphPool graphs = *device().CreateGraphPool();
  std::vector<void*> others = {Output(pool, stream, stream.native(), 100)};
  std::vector<void*> own;
  sim::Handle first = Capture(stream.native(), [&] {
    others.push_back(Output(pool, stream, stream.native(), 100));
    graphs.Join(stream).value();
    own.push_back(Output(pool, stream, stream.native(), 1000));
    Scratch(pool, stream, stream.native(), kMiB);
  });
  sim::Handle second = CaptureInto(graphs, stream, [&] {
    side.WaitFor(stream).value();
    own.push_back(Output(pool, side, side.native(), 1000));
    stream.WaitFor(side).value();
  });
  std::ranges::sort(own);
  std::vector<void*> listed;
  for (const GraphPool::Block& block : graphs.blocks()) {
    listed.push_back(block.base);
    EXPECT_EQ(block.size, 1000);
  }
  EXPECT_EQ(listed, own);
  EXPECT_TRUE(device().CreateGraphPool()->blocks().empty());

  RunAndDestroy({first, second}, stream);
  for (void* block : own) FreeAsync(block, stream).value();
  EXPECT_TRUE(graphs.blocks().empty());
  for (void* block : others) FreeAsync(block, stream).value();
  ExpectGraphMemoryBack();
}

using GraphPoolErrors = Simulated;

TEST_F(GraphPoolErrors, JoinIsRefusedWithoutHarmToTheCapture) {
  if (!device().info().abilities.graph_capture) {
    EXPECT_EQ(device().CreateGraphPool().code(), ErrorCode::kUnsupported);
    return;
  }
  const GraphPool graphs = *device().CreateGraphPool();
  const GraphPool other = *device().CreateGraphPool();
  const GraphPool foreign = *OpenDevice(1).CreateGraphPool();
  const Stream stream = NewStream();
  EXPECT_NE(graphs, other);
  EXPECT_EQ(graphs.Join(stream).code(), ErrorCode::kInvalidArgument);
  EXPECT_EQ(graphs.Join(device().default_stream()).code(), ErrorCode::kInvalidArgument);
  sim::DestroyGraph(Capture(stream.native(), [&] {
    EXPECT_EQ(foreign.Join(stream).code(), ErrorCode::kWrongDevice);
    EXPECT_TRUE(graphs.Join(stream));
    EXPECT_TRUE(GraphPool(graphs).Join(device().Borrow(stream.native())));
    EXPECT_EQ(other.Join(stream).code(), ErrorCode::kInvalidArgument);
  }));
  ExpectGraphMemoryBack();
}

// Each pool's memory is next needed inside the following capture, where nothing can be fenced.
TEST_P(GraphPoolLifetime, RecapturingInNewPoolsReachesASteadySize) {
  if (!variant().arena()) GTEST_SKIP() << "only an arena reuses memory with no trim";
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  for (int round = 0; round < 12; ++round) {
    const GraphPool graphs = *device().CreateGraphPool();
    void* passed_on = nullptr;
    sim::Handle first =
        CaptureInto(graphs, stream, [&] { passed_on = Output(pool, stream, stream.native()); });
    sim::Handle second = CaptureInto(graphs, stream, [&] { FreeAsync(passed_on, stream).value(); });
    for (sim::Handle executable : {first, second}) sim::Launch(executable, stream.native());
    sim::Synchronize(stream.native());
    for (sim::Handle executable : {first, second}) sim::DestroyGraph(executable);
  }
  EXPECT_LE(pool.stats().peak_reserved_bytes, 3 * kBytes);
}

TEST_P(GraphPoolReuse, ManyGraphsWithATinyBlockEachSharePages) {
  ExpectGraphMemoryBack();
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  std::vector<sim::Handle> executables(100);
  for (sim::Handle& executable : executables) {
    executable =
        Capture(stream.native(), [&] { Scratch(pool, stream, stream.native(), 4 * kKiB); });
  }
  EXPECT_LE(pool.stats().reserved_bytes, 8 * kMiB);
  RunAndDestroy(executables, stream);
}

TEST_P(GraphPoolLifetime, AGraphMayOutliveItsPoolStreamAndDevice) {
  sim::Handle executable = nullptr;
  {
    const Device own = *Device::Open(DeviceId(0), {.host_memory_size = kGiB});
    const Pool pool = *TryNewPool({}, own);
    const Stream stream = *own.CreateStream();
    const GraphPool graphs = *own.CreateGraphPool();
    void* block = nullptr;
    sim::DestroyGraph(
        CaptureInto(graphs, stream, [&] { block = *pool.AllocateAsync(kKiB, stream); }));
    executable = CaptureInto(graphs, stream, [&] { RecordUse(block, stream).value(); });
    FreeIdle(block).value();
  }
  sim::DestroyGraph(executable);
  EXPECT_TRUE(device().Synchronize());
}

}  // namespace
}  // namespace usmm::scenarios
