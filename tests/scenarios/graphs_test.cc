// Graph capture: usmm must not break one, nor give a graph's memory to anyone else.
#include <atomic>
#include <thread>

#include "tests/scenarios/scenario.h"

namespace usmm::scenarios {
namespace {

bool CanCapture() { return sim::LoadedDriver().AtLeast(1001, 0); }

SCENARIO_SUITE(Graphs, CanCapture());
SCENARIO_SUITE(MortalGraphs, ReportsDeadGraphs());

constexpr std::size_t kBytes = 3 * kMiB;

void* Scratch(const Pool& pool, StreamRef stream, NativeStream native, std::size_t bytes = kBytes) {
  void* block = *pool.AllocateAsync(bytes, stream);
  sim::Set(native, block, 0xee, 1);
  sim::Write(native, block, bytes);
  FreeAsync(block, stream).value();
  return block;
}

// Ends the capture, which has to be valid, and returns an executable graph.
sim::Handle Finish(NativeStream stream) {
  sim::Handle graph = sim::EndCapture(stream);
  if (graph == nullptr) throw std::runtime_error("the capture was invalidated");
  sim::Handle executable = sim::Instantiate(graph);
  sim::DestroyGraph(graph);
  return executable;
}

TEST_P(Graphs, AUseRecordedDuringAnInvalidCaptureStillCounts) {
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  NativeStream bare = sim::CreateStream();
  void* block = *pool.AllocateAsync(kBytes, stream);
  sim::Wait(bare, stream.native());
  sim::Read(bare, block, kBytes);
  sim::BeginCapture(bare);
  EXPECT_ANY_THROW(sim::Synchronize(bare));
  RecordUse(block, device().Borrow(bare)).value();
  EXPECT_EQ(sim::EndCapture(bare), nullptr);
  FreeAsync(block, stream).value();
  Scratch(pool, stream, stream.native());
  // Tells usmm that the capture is over.
  Scratch(pool, device().Borrow(bare), bare);
  sim::DestroyStream(bare);
}

// From here on, old drivers keep graphs' memory for good, so this file is linked after
// those that capture nothing.

TEST_P(Graphs, FreesAllocationsAndTrimsElsewhereLeaveACaptureValid) {
  const Pool pool = NewPool();
  const Stream a = NewStream();
  const Stream b = NewStream();
  void* used = *pool.AllocateAsync(kBytes, a);
  void* used_too = *pool.AllocateAsync(kBytes, a);
  sim::Write(a.native(), used, kBytes);
  sim::Write(a.native(), used_too, kBytes);
  Scratch(pool, a, a.native(), 100 * kMiB);

  sim::BeginCapture(a.native());
  sim::Read(a.native(), used, kBytes);
  FreeAsync(used, a).value();
  std::thread([&, context = sim::CurrentContext()] {
    sim::SetCurrentContext(context);
    FreeAsync(used_too, b).value();
    Scratch(pool, b, b.native(), 200 * kMiB);
    // Enough to complete a batch, whose wait for the whole device would break the capture.
    for (int i = 0; i < 1000; ++i) Free(*pool.Allocate(kMiB)).value();
    b.Synchronize().value();
    pool.Trim().value();
  }).join();
  sim::Handle executable = Finish(a.native());
  sim::Launch(executable, a.native());
  Scratch(pool, b, b.native());
  sim::DestroyGraph(executable);
  ExpectGraphMemoryBack();
}

// The capture is unknown to usmm: no call names the stream while it lasts.
TEST_P(Graphs, StreamOrderedCallsAndTrimsLeaveAnUnseenCaptureValid) {
  const Pool pool = NewPool();
  const Stream a = NewStream();
  const Stream b = NewStream();
  Scratch(pool, a, a.native(), 100 * kMiB);
  for (NativeStream capturing : {a.native(), sim::kPerThreadStream}) {
    sim::BeginCapture(capturing);
    for (int i = 1; i < 100; ++i) Scratch(pool, b, b.native(), i * kMiB);
    b.Synchronize().value();
    if (variant().pages() || variant().vendor_pool()) pool.Trim().value();
    sim::DestroyGraph(Finish(capturing));
  }
}

TEST_P(Graphs, ACaptureThatBeginsWhileAnotherThreadFencesTheStreamStaysValid) {
  const Pool pool = NewPool();
  const Stream a = NewStream();
  const Stream b = NewStream();
  Scratch(pool, a, a.native());
  void* block = *pool.AllocateAsync(kBytes, a);
  sim::Write(a.native(), block, kBytes);

  sim::Gate gate = sim::Block(sim::Call::kRecordEvent);
  std::thread other([&, context = sim::CurrentContext()] {
    sim::SetCurrentContext(context);
    FreeAsync(block, b).value();
    for (int i = 1; i < 20; ++i) Scratch(pool, b, b.native(), i * kBytes);
    b.WaitFor(NewStream()).value();  // Reaches the gate if nothing above did.
  });
  gate.AwaitArrival();
  sim::BeginCapture(a.native());
  gate.Open();
  other.join();
  sim::DestroyGraph(Finish(a.native()));
}

TEST_P(Graphs, FreshBlocksSurviveReplaysOfAGraphWithTemporaries) {
  const Pool pool = NewPool();
  const Stream a = NewStream();
  const Stream b = NewStream();
  NativeStream bare = sim::CreateStream();
  sim::BeginCapture(a.native());
  b.WaitFor(a).value();
  sim::Wait(bare, a.native());
  for (int i = 0; i < 4; ++i) {
    Scratch(pool, a, a.native());
    Scratch(pool, b, b.native());
    Scratch(pool, device().Borrow(bare), bare);
  }
  a.WaitFor(b).value();
  sim::Wait(a.native(), bare);
  sim::Handle executable = Finish(a.native());

  std::vector<void*> fresh(16);
  for (std::size_t i = 0; i < fresh.size(); ++i) {
    const Stream& stream = i % 2 == 0 ? a : b;
    fresh[i] = *pool.AllocateAsync(kBytes, stream);
    sim::Set(stream.native(), fresh[i], 5, 1);
  }
  pool.Trim().value();
  for (int i = 0; i < 100; ++i) sim::Launch(executable, bare);
  sim::SynchronizeContext();
  for (void* block : fresh) {
    EXPECT_EQ(Peek(block, a.native()), 5);
    FreeAsync(block, a).value();
  }
  sim::DestroyGraph(executable);
  sim::DestroyStream(bare);
  ExpectGraphMemoryBack();
}

// ROCm's update does not pass the new graph's user objects on to the executable.
TEST_P(Graphs, AnUpdatedExecutableKeepsItsMemoryAfterTheGraphIsDestroyed) {
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  const Stream replay = NewStream();
  sim::BeginCapture(stream.native());
  Scratch(pool, stream, stream.native());
  sim::Handle executable = Finish(stream.native());
  sim::BeginCapture(stream.native());
  Scratch(pool, stream, stream.native());
  sim::Handle graph = sim::EndCapture(stream.native());
  sim::Update(executable, graph);
  sim::DestroyGraph(graph);
  device().Synchronize().value();
  pool.Trim().value();

  void* fresh = *pool.AllocateAsync(kBytes, stream);
  sim::Set(stream.native(), fresh, 5, 1);
  sim::Launch(executable, replay.native());
  replay.Synchronize().value();
  EXPECT_EQ(Peek(fresh, stream.native()), 5);
  FreeAsync(fresh, stream).value();
  sim::DestroyGraph(executable);
  ExpectGraphMemoryBack();
}

TEST_P(MortalGraphs, AFreeInACaptureAlsoWaitsForTheWorkBeforeTheCapture) {
  const Pool pool = NewPool();
  const Stream owner = NewStream();
  const Stream user = NewStream();
  for (const StreamRef freeing : {StreamRef(user), device().Borrow(user.native())}) {
    void* block = *pool.AllocateAsync(kBytes, owner);
    user.WaitFor(owner).value();
    const sim::Gate stall = sim::Stall(user.native());
    sim::Write(user.native(), block, kBytes);
    sim::BeginCapture(user.native());
    FreeAsync(block, freeing).value();
    sim::DestroyGraph(Finish(user.native()));
    for (int i = 1; i < 4; ++i) Scratch(pool, owner, owner.native(), i * kBytes);
    pool.Trim().value();
  }
}

TEST_P(MortalGraphs, ACaptureReusesItsOwnTemporaries) {
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  sim::BeginCapture(stream.native());
  for (int i = 0; i < 200; ++i) {
    void* block = *pool.AllocateAsync(kBytes, stream);
    sim::Write(stream.native(), block, kBytes);
    FreeAsync(block, stream).value();
  }
  sim::DestroyGraph(Finish(stream.native()));
  // The CPU may write to the other kinds at once, so each of their blocks needs its own memory.
  if (variant().on_device()) {
    EXPECT_LT(pool.stats().peak_reserved_bytes, 25 * kBytes);
  }
}

TEST_P(MortalGraphs, ReservedMemoryStaysFlatWhileGraphsAreUpdatedAndDestroyed) {
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  sim::Handle executable = nullptr;
  for (int step = 0; step < 1000; ++step) {
    sim::BeginCapture(stream.native());
    Scratch(pool, stream, stream.native());
    sim::Handle graph = sim::EndCapture(stream.native());
    ASSERT_NE(graph, nullptr);
    if (executable == nullptr) executable = sim::Instantiate(graph);
    sim::Update(executable, graph);
    sim::DestroyGraph(graph);
    sim::Launch(executable, stream.native());
  }
  sim::DestroyGraph(executable);
  EXPECT_LT(pool.stats().peak_reserved_bytes, 25 * kBytes);
}

TEST_P(MortalGraphs, ABlockOfACaptureThatIsFreedLaterStillBelongsToTheGraph) {
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  const Stream replay = NewStream();
  sim::BeginCapture(stream.native());
  void* output = *pool.AllocateAsync(kBytes, stream);
  sim::Write(stream.native(), output, kBytes);
  sim::Handle executable = Finish(stream.native());
  FreeAsync(output, stream).value();
  stream.Synchronize().value();
  pool.Trim().value();

  sim::Gate stall = sim::Stall(replay.native());
  sim::Launch(executable, replay.native());
  sim::DestroyGraph(executable);
  Scratch(pool, stream, stream.native());
  stall.Open();
  device().Synchronize().value();
  pool.Trim().value();
  EXPECT_EQ(HeldBytes(), 0);
}

}  // namespace
}  // namespace usmm::scenarios
