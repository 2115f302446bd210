// The backends when operator new fails: nothing is lost, and giving back needs no memory.
#include <atomic>
#include <cstdlib>
#include <functional>
#include <memory>
#include <new>

#include "absl/cleanup/cleanup.h"
#include "tests/backends/fixture.h"

namespace {

// How many more of this thread's allocations succeed. Negative means all.
thread_local int allocations_left = -1;

}  // namespace

void* operator new(std::size_t bytes) {
  if (allocations_left >= 0 && !sim::InsideDriver()) {
    if (allocations_left == 0) throw std::bad_alloc();
    --allocations_left;
  }
  if (void* memory = std::malloc(bytes == 0 ? 1 : bytes)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }

namespace usmm::internal {
namespace {

// Whether `body` ran to its end with only so many allocations.
template <typename Body>
bool RunsWith(int allocations, Body body) {
  allocations_left = allocations;
  bool finished = true;
  try {
    body();
  } catch (const std::bad_alloc&) {
    finished = false;
  }
  allocations_left = -1;
  return finished;
}

// Makes one of each driver object and gives it back, even when it is left by an exception.
void UseEverything(Backend& backend) {
  Streams& streams = backend.streams();
  const Result<NativeStream> stream = streams.Create();
  if (!stream) return;
  const absl::Cleanup destroy_stream = [&] { streams.Destroy(*stream); };
  const Result<NativeFence> fence = streams.CreateFence();
  if (!fence) return;
  const absl::Cleanup destroy_fence = [&] { streams.DestroyFence(*fence); };
  (void)streams.RecordFence(*fence, *stream);
  (void)streams.Owns(*stream);
  if (DriverPools* pools = backend.driver_pools()) (void)pools->Create(0);
  if (PageMapper* pages = backend.page_mapper(Kind::kDevice)) {
    const Result<void*> address = pages->Reserve(2 * kMiB, 1024 * kMiB);
    if (!address) return;
    const absl::Cleanup unreserve = [&] { pages->Unreserve(*address, 2 * kMiB); };
    const Result<PageMapper::Page> page = pages->Create(2 * kMiB);
    if (!page) return;
    const absl::Cleanup release = [&] { pages->Release(*page, 2 * kMiB); };
    if (pages->Map(*address, 2 * kMiB, *page)) (void)pages->Unmap(*address, 2 * kMiB);
  }
}

TEST_F(GpuBackend, NoDriverObjectIsLostWhicheverAllocationAndCallFail) {
  sim::Configure({.devices = {{}, {}}, .reservations_ignore_alignment = true});
  sim::RetainPrimaryContext(1);
  sim::Handle current = sim::RetainPrimaryContext(0);
  sim::SetCurrentContext(current);
  streams().SynchronizeAll().value();
  const sim::Ledger before = sim::Held();
  bool struck = true;
  for (std::uint64_t call = 0; struck; ++call) {
    bool finished = false;
    for (int allocations = 0; !finished; ++allocations) {
      const std::uint64_t failures = sim::Totals().injected_failures;
      sim::Fail(sim::Call::kAny, {.skip = call, .spare_cleanup = true});
      finished = RunsWith(allocations, [&] {
        const Result<std::unique_ptr<Backend>> backend = Open(1);
        if (backend) UseEverything(**backend);
      });
      sim::StopFailing();
      struck = sim::Totals().injected_failures > failures;
      streams().SynchronizeAll().value();
      ASSERT_EQ(sim::ToString(sim::Held()), sim::ToString(before)) << call << ", " << allocations;
      ASSERT_EQ(sim::CurrentContext(), current);
    }
  }
}

TEST_F(GpuBackend, MethodsWithNoResultNeedNoMemoryEvenIfTheDriverFails) {
  for (const bool driver_fails : {false, true}) {
    NativeStream stream = streams().Create().value();
    NativeFence fence = streams().CreateFence().value();
    streams().RecordFence(fence, stream).value();
    void* block = backend_->Allocate(Kind::kDevice, kMiB).value();
    PageMapper* pages = backend_->page_mapper(Kind::kDevice);
    void* address = pages != nullptr ? pages->Reserve(2 * kMiB, 0).value() : nullptr;
    std::unique_ptr<DriverPool> pool;
    if (backend_->driver_pools() != nullptr) pool = backend_->driver_pools()->Create(0).value();
    EXPECT_TRUE(RunsWith(0, [&] { backend_->Free(Kind::kDevice, block, kMiB).value(); }));
    sim::Gate gate = sim::Stall(stream);

    if (driver_fails) sim::Fail(sim::Call::kAny, {.times = UINT64_MAX});
    EXPECT_TRUE(RunsWith(0, [&] {
      if (Captures* captures = backend_->captures()) {
        for (NativeStream each : {stream, NativeStream()}) {
          captures->MayBeCapturing(each);
          captures->MayBeDiverted(each);
        }
      }
      backend_->WasReset();
      if (pages != nullptr) pages->Unreserve(address, 2 * kMiB);
      pool = nullptr;
      streams().DestroyFence(fence);
      streams().Destroy(stream);
      backend_ = nullptr;
    }));
    sim::StopFailing();
    gate.Open();
    backend_ = Open(1).value();
  }
}

TEST_F(GpuBackend, LargePinnedMemoryIsNotLostToAFailingHeapAndGoesBackWithNoAllocation) {
  constexpr std::size_t kBytes = 32 * kMiB;
  backend_ = nullptr;
  sim::Configure({.devices = {{}, {.host_pointers_for_registered_memory = true}}});
  backend_ = Open(1).value();
  const std::size_t before = sim::Held().pinned_bytes;
  void* base = nullptr;
  const auto pin = [&] { base = backend_->Allocate(Kind::kHost, kBytes).value(); };
  for (int allocations = 0; !RunsWith(allocations, pin); ++allocations) {
    ASSERT_EQ(sim::Held().pinned_bytes, before) << allocations;
  }
  EXPECT_TRUE(RunsWith(0, [&] { backend_->Free(Kind::kHost, base, kBytes).value(); }));
  EXPECT_EQ(sim::Held().pinned_bytes, before);
}

std::atomic<int> releases = 0;
void CountRelease() { ++releases; }

TEST_F(GpuBackend, APlainFunctionIsToldOfAGraphsEndWithNoAllocation) {
  if (!TellsWhenGraphsDie()) GTEST_SKIP() << "this driver cannot tell";
  Captures& captures = *backend_->captures();
  NativeStream stream = streams().Create().value();
  sim::BeginCapture(stream);
  EXPECT_TRUE(RunsWith(0, [&] { captures.OnGraphReleased(stream, &CountRelease).value(); }));

  // The object that the graph refuses must go, and in silence.
  const std::size_t objects = sim::Held().user_objects;
  for (const auto& released : {std::function<void()>(&CountRelease), {[] { ++releases; }}}) {
    bool finished = false;
    for (int allocations = 0; !finished; ++allocations) {
      sim::Fail(sim::Call::kRetainUserObject, {.skip = 1});
      finished = RunsWith(allocations, [&] { (void)captures.OnGraphReleased(stream, released); });
      EXPECT_EQ(sim::Held().user_objects, objects);
    }
  }
  EXPECT_EQ(releases, 0);
  sim::DestroyGraph(sim::EndCapture(stream));
  EXPECT_EQ(releases.exchange(0), 1);
  streams().Destroy(stream);
}

}  // namespace
}  // namespace usmm::internal
