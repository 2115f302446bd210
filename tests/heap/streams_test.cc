// Streams of every sort, and captures, while the heap fails.

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>

#include "tests/heap/sweep.h"

namespace usmm::heap {
namespace {

// Sends blocks to and fro between a stream and a plain one, and returns one that is still live.
void* Exercise(Run& run, const Pool& pool, StreamRef stream, NativeStream native) {
  const Stream plain = run.NewStream();
  void* own = run.Allocate(pool, kMiB, stream, native);
  run.Free([&] { return FreeAsync(own, stream); });
  void* lent = run.Allocate(pool, kMiB, plain);
  if (Simulated()) {
    sim::Wait(native, plain.native());
    sim::Read(native, lent, kMiB);
  }
  run.Call([&] { return RecordUse(lent, stream); });
  run.Free([&] { return FreeAsync(lent, plain); });
  void* next = run.Allocate(pool, kMiB, plain);
  run.Free([&] { return FreeAsync(next, plain); });
  return run.Allocate(pool, 1000, stream, native);
}

void ExerciseAndDrop(Run& run, const Pool& pool, std::optional<Stream>& stream,
                     NativeStream native) {
  void* survivor = Exercise(run, pool, *stream, native);
  run.NoThrow([&] { stream.reset(); });
  run.Free([&] { return FreeAsync(survivor, run.device().default_stream()); });
}

// A stream that usmm has not seen, where the device has such a thing.
std::shared_ptr<void> ForeignStream(const Run& run) {
  if (Simulated()) return {sim::CreateStream(), sim::DestroyStream};
  const Stream stream = run.NewStream();
  return {stream.native(), [stream](void*) {}};
}

SWEEP(UsesACreatedStream) {
  std::optional<Stream> stream = run.Call([&] { return run.device().CreateStream(); });
  ExerciseAndDrop(run, run.NewPool(), stream, stream->native());
}

SWEEP(UsesAnAdoptedStream) {
  const std::shared_ptr<void> native = ForeignStream(run);
  std::optional<Stream> stream = run.Call([&] { return run.device().AdoptStream(native.get()); });
  ExerciseAndDrop(run, run.NewPool(), stream, native.get());
}

SWEEP(UsesAStreamOfCallbacks) {
  // The callbacks may outlive the run's own variables.
  const std::shared_ptr<void> native = Simulated() ? ForeignStream(run) : nullptr;
  const auto handle = [](std::uint64_t fence) { return reinterpret_cast<sim::Handle>(fence); };
  const StreamCallbacks callbacks = {
      [native] {
        const WorkingHeap heap;
        return native ? reinterpret_cast<std::uint64_t>(sim::CreateFence(native.get())) : 0;
      },
      [handle](std::uint64_t fence) {
        const WorkingHeap heap;
        return fence == 0 || sim::HasFinished(handle(fence));
      },
      [handle](std::uint64_t fence) {
        const WorkingHeap heap;
        if (fence != 0) sim::DestroyFence(handle(fence));
      }};
  std::optional<Stream> stream = run.Call([&] { return run.device().CreateStream(callbacks); });
  ExerciseAndDrop(run, run.NewPool(), stream, native.get());
}

void ExerciseBare(Run& run, NativeStream native) {
  void* survivor = Exercise(run, run.NewPool(), run.device().Borrow(native), native);
  run.Free([&] { return FreeAsync(survivor, run.device().Borrow(native)); });
}

SWEEP(UsesABareHandle) { ExerciseBare(run, ForeignStream(run).get()); }
SWEEP(UsesTheDefaultStream) { ExerciseBare(run, nullptr); }
SWEEP(UsesThePerThreadStream) {
  if (Simulated()) ExerciseBare(run, sim::kPerThreadStream);
}

SWEEP(FreesOnAHandleThatIsNewToUsmm) {
  const std::shared_ptr<void> native = ForeignStream(run);
  const Pool pool = run.NewPool();
  void* block = *pool.Allocate(kMiB);
  if (Simulated()) sim::Write(native.get(), block, kMiB);
  run.Free([&] { return FreeAsync(block, run.device().Borrow(native.get())); });
  block = run.Allocate(pool, kMiB, run.device().default_stream());
  run.Free([&] { return Free(block); });
}

SWEEP_ONCE(RunsWorkOnceOrNotAtAll) {
  const Stream stream = run.NewStream();
  const Stream waiter = run.NewStream();
  std::atomic<int> ran = 0;
  run.Call([&] { return stream.Enqueue([&] { ++ran; }); });
  {
    const auto stall = Run::Stall(stream);
    run.Call([&] { return stream.Enqueue([&] { ran += 10; }); });
    run.Call([&] { return waiter.WaitFor(stream); });
  }
  run.Call([&] { return waiter.Synchronize(); });
  Run::Check(ran == 11, "work was lost or repeated");
  run.Call([&] { return run.device().Synchronize(); });
}

// Both a graph's temporary and an older block that it frees stay its own while it can be launched.
void Capture(Run& run, StreamRef stream, NativeStream native) {
  const Pool pool = run.NewPool();
  const Stream outside = run.NewStream();
  void* older = run.Allocate(pool, kMiB, stream, native);
  sim::BeginCapture(native);
  void* temporary = run.Allocate(pool, kMiB, stream, native);
  sim::Read(native, older, kMiB);
  run.Free([&] { return FreeAsync(temporary, stream); });
  run.Free([&] { return FreeAsync(older, stream); });
  void* output = run.Allocate(pool, 1000, stream, native);
  sim::Handle graph = sim::EndCapture(native);
  Run::Check(graph != nullptr, "the capture was invalidated");
  sim::Handle executable = sim::Instantiate(graph);
  sim::DestroyGraph(graph);
  run.Free([&] { return Free(output); });
  run.Call([&] { return run.device().Synchronize(); });

  std::array<void*, 2> others = {};
  for (void*& block : others) block = run.Allocate(pool, kMiB, outside);
  sim::Launch(executable, native);
  sim::Synchronize(native);
  run.NoThrow([&] { sim::DestroyGraph(executable); });
  for (void* block : others) run.Free([&] { return FreeAsync(block, outside); });
  run.Call([&] { return run.device().Synchronize(); });
  run.Call([&] { return pool.Trim(); });
}

SWEEP(CapturesAStream) {
  if (!ReportsDeadGraphs()) return;
  const Stream stream = run.NewStream();
  Capture(run, stream, stream.native());
}

SWEEP(CapturesABareHandle) {
  if (!ReportsDeadGraphs()) return;
  const std::shared_ptr<void> native = ForeignStream(run);
  Capture(run, run.device().Borrow(native.get()), native.get());
}

}  // namespace
}  // namespace usmm::heap
