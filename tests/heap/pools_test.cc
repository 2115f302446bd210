// Pools and devices coming and going, their limits, and their diagnostics, while the heap fails.

#include <unistd.h>

#include <array>
#include <cstdio>
#include <fstream>
#include <iterator>
#include <optional>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "tests/heap/sweep.h"
#include "tools/trace/reader.h"

namespace usmm::heap {
namespace {

SWEEP_ONCE(OpensAndClosesADevice) {
  const DeviceOptions options = {.max_alloc_size = kMiB, .host_memory_size = 1024 * kMiB};
  const std::string id = Run::DeviceId(0);
  std::optional<Device> device = run.Call([&] { return Device::Open(id, options); });
  Run::Check(device->info().name == run.device().info().name, "the device has another name");
  std::array<void*, 3> blocks = {};
  for (const Kind kind : kAllKinds) {
    blocks[static_cast<int>(kind)] =
        run.Allocate(device->pool(kind), 1000, device->default_stream());
  }
  run.Free([&] { return Free(blocks[0]); });
  run.NoThrow([&] { device.reset(); });
  run.Free([&] { return Free(blocks[1]); });
  run.Free([&] { return FreeAsync(blocks[2], run.device().default_stream()); });
}

SWEEP_ONCE(DescribesDevices) {
  static const DeviceList expected = *ListDevices();
  const DeviceList list = run.Call([] { return ListDevices(); });
  Run::Check(list.devices.size() == expected.devices.size() &&
                 list.devices.back().global_mem_size == expected.devices.back().global_mem_size,
             "the list of devices differs");
  Run::Check(run.Call([&] { return run.device().QueryMemory(); }).free_bytes > 0, "no memory");
}

SWEEP(CreatesAndClosesAPool) {
  const Stream stream = run.NewStream();
  PoolOptions options = run.Options();
  options.initial_size = 4 * kMiB;
  std::optional<Pool> pool =
      run.Call([&] { return run.device().CreatePool(run.variant().kind, options); });
  void* early = run.Allocate(*pool, kMiB, stream);
  void* late = run.Allocate(*pool, 1000, stream);
  run.Free([&] { return FreeAsync(early, stream); });
  run.NoThrow([&] { pool.reset(); });
  run.Free([&] { return FreeAsync(late, stream); });
  run.Call([&] { return stream.Synchronize(); });
}

SWEEP_ONCE(AdoptsAVendorsPool) {
  if (!run.device().info().abilities.driver_pools) return;
  const Stream stream = run.NewStream();
  const std::shared_ptr<void> native(sim::CreatePool(0), sim::DestroyPool);
  std::optional<Pool> pool = run.Call([&] { return run.device().AdoptPool(native.get()); });
  void* block = run.Allocate(*pool, kMiB, stream);
  run.Free([&] { return FreeAsync(block, stream); });
  run.NoThrow([&] { pool.reset(); });
  run.device().Synchronize().value();
}

SWEEP(TrimsAndRetunes) {
  const Pool pool = run.NewPool();
  const Stream stream = run.NewStream();
  std::array<void*, 4> blocks = {};
  for (void*& block : blocks) block = run.Allocate(pool, 20 * kMiB, stream);
  run.Free([&] { return FreeAsync(blocks[1], stream); });
  run.Call([&] { return stream.Synchronize(); });
  run.Call([&] { return pool.Trim(); });
  run.Free([&] { return FreeAsync(blocks[2], stream); });
  run.Call([&] { return pool.SetReleaseThreshold(0); });
  run.Call([&] { return stream.Synchronize(); });
  run.Free([&] { return Free(blocks[0]); });
  run.Free([&] { return FreeAsync(blocks[3], stream); });
  run.Call([&] { return run.device().Synchronize(); });
  const ErrorCode capped = run.Try([&] { return pool.SetMaxSize(8 * kMiB); }).code();
  Run::Check(capped == ErrorCode::kOk || capped == ErrorCode::kUnsupported, ToString(capped));
}

SWEEP(RunsOutAndRecovers) {
  // A few pages each, as every page takes allocations of its own.
  const std::size_t cap = Simulated() ? 32 * kMiB : kMiB / 4;
  const std::size_t bytes = cap / 8 * 5;
  PoolOptions options = run.Options();
  options.max_size = cap;
  if (!run.device().CreatePool(run.variant().kind, options)) return;  // An old vendor's pool.
  const Pool pool = run.NewPool(options);
  const Stream first = run.NewStream();
  const Stream second = run.NewStream();
  // Each request needs the memory that was freed just before it.
  void* block = run.Allocate(pool, bytes, first);
  run.Free([&] { return FreeAsync(block, first); });
  block = run.Allocate(pool, bytes, second);
  run.Free([&] { return Free(block); });
  block = run.Call([&] { return pool.Allocate(bytes); });
  const Result<void*> refused = run.Try([&] { return pool.Allocate(bytes); });
  Run::Check(refused.error().shortage == Shortage::kCap, refused.error().message);

  // The handler's free stays even if the request then fails, so the pool is not watched here.
  run.Free([&] { return FreeIdle(block); });
  const Pool handled = *run.device().CreatePool(run.variant().kind, options);
  void* victim = *handled.Allocate(bytes);
  run.Try([&] {
    handled.SetOutOfMemoryHandler([&](const Error&) {
      return victim != nullptr && FreeIdle(std::exchange(victim, nullptr)).ok();
    });
  });
  block = run.Call([&] { return handled.Allocate(bytes); });
  run.Free([&] { return FreeIdle(block); });
}

SWEEP(ListsLeaks) {
  std::vector<Leak> listed;
  PoolOptions options = run.Options();
  options.on_leaks = [&](const std::vector<Leak>& leaks) {
    const WorkingHeap heap;
    listed = leaks;
  };
  std::optional<Pool> pool = *run.device().CreatePool(run.variant().kind, options);
  run.Try([] { PushTag("the outer tag, which is long"); });
  run.Try([] { PushTag("and the inner one"); });
  run.NoThrow(PopTag);
  void* freed = run.Call([&] { return pool->Allocate(100); });
  void* leaked = run.Call([&] { return pool->Allocate(200); });
  run.NoThrow(PopTag);
  run.Free([&] { return Free(freed); });
  const bool failed_before = run.heap_failed();
  run.NoThrow([&] { pool.reset(); });
  // With no heap to make the list in, there is none.
  Run::Check((listed.empty() && run.heap_failed() && !failed_before) ||
                 (listed.size() == 1 && listed[0].base == leaked &&
                  listed[0].tag == "the outer tag, which is long"),
             "the list of leaks is wrong");
  run.Free([&] { return FreeIdle(leaked); });
}

SWEEP_ONCE(RecordsAWholeTraceOrSaysSo) {
  const std::string path = testing::TempDir() + "usmm-heap-" + std::to_string(getpid()) + ".csv";
  const absl::Cleanup remove_file = [&] { std::remove(path.c_str()); };
  std::ofstream(path) << "older";
  const Pool pool = run.NewPool();
  const Stream stream = run.NewStream();
  const ScopedTag tag("a tag too long for a short string");
  run.Call([&] { return StartTrace(path); },
           [&] {
             std::ifstream file(path);
             return std::string(std::istreambuf_iterator<char>(file), {}) == "older";
           });
  void* block = run.Allocate(pool, 1000, stream);
  Run::Check(!run.Try([&] { return pool.Allocate(SIZE_MAX); }), "no size is too large");
  run.Free([&] { return FreeAsync(block, stream); });
  Result<void> stopped;
  run.NoThrow([&] { stopped = StopTrace(); });
  const trace::Trace trace = *trace::Read(path);
  Run::Check(stopped ? !trace.cut_short && trace.events.size() == 2 && !trace.refusals.empty()
                     : trace.cut_short && stopped.code() == ErrorCode::kIo && run.heap_failed(),
             "StopTrace and the file disagree");
}

SWEEP(SharesABlock) {
  if (!ForeignTicket() || run.variant().kind != Kind::kDevice ||
      run.variant().backing == Backing::kPages) {
    return;
  }
  PoolOptions options;
  options.shareable = true;
  const Pool pool = run.NewPool(options);
  void* block = run.Call([&] { return pool.Allocate(1000); });
  Run::Check(run.Call([&] { return Export(block); }).size == 1000, "the ticket has another size");
  run.Free([&] { return FreeIdle(block); });
  run.Call([&] { return pool.Trim(); });
}

SWEEP_ONCE(ImportsABlock) {
  if (!ForeignTicket()) return;
  ExportedBlock ticket = *ForeignTicket();
  void* view = run.Call([&] { return Import(run.device(), ticket); });
  Run::Check(run.Call([&] { return Import(run.device(), ticket); }) == view, "a second address");
  run.Free([&] { return CloseImport(view); });
  run.Free([&] { return CloseImport(view); });
  Run::Check(!QueryPointer(view), "an import stayed open");
  ticket.size = 1024 * kMiB;
  Run::Check(!run.Try([&] { return Import(run.device(), ticket); }), "a damaged ticket passed");
}

SWEEP_ONCE(RegistersHostMemory) {
  std::vector<char> memory(kMiB);
  const auto unknown = [&] { return !QueryPointer(memory.data()); };
  run.Call([&] { return run.device().RegisterHostMemory(memory.data(), kMiB); }, unknown);
  Run::Check(!unknown(), "registered memory is not found");
  run.Free([&] { return run.device().UnregisterHostMemory(memory.data()); });
  Run::Check(unknown(), "memory stayed registered");
}

SWEEP(GrantsAPeerAccess) {
  if (!Simulated() || run.variant().kind != Kind::kDevice) return;
  const Device peer = *Device::Open(Run::DeviceId(1), {.host_memory_size = 1024 * kMiB});
  const Stream remote = *peer.CreateStream();
  const Pool pool = run.NewPool();
  const Stream stream = run.NewStream();
  void* older = run.Allocate(pool, kMiB, stream);
  Run::Check(run.Call([&] { return peer.CanAccessPeer(run.device()); }), "no peers");
  run.Call([&] { return peer.EnablePeerAccess(run.device()); },
           [&] { return !sim::CanReach(1, older); });
  void* newer = run.Allocate(pool, 100 * kMiB, stream);
  Run::Check(sim::CanReach(1, older) && sim::CanReach(1, newer), "a peer cannot reach a block");
  run.Call([&] { return remote.WaitFor(stream); });
  sim::Read(remote.native(), older, kMiB);
  sim::Read(remote.native(), newer, kMiB);
  run.Free([&] { return FreeAsync(older, remote); });
  run.Free([&] { return Free(newer); });
  void* next = run.Allocate(pool, kMiB, stream);
  run.Call([&] { return peer.Synchronize(); });
  run.Call([&] { return peer.DisablePeerAccess(run.device()); },
           [&] { return sim::CanReach(1, next); });
  run.Free([&] { return FreeAsync(next, stream); });
}

}  // namespace
}  // namespace usmm::heap
