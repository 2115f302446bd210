// Requests and frees through the PyTorch hook.
#include <gmock/gmock.h>

#include <cstdint>
#include <cstdlib>
#include <new>
#include <stdexcept>
#include <string>
#include <vector>

#include "python/src/framework_pool.h"
#include "tests/adapters/torch/fixture.h"
#include "tests/heap/failing_heap.h"

namespace usmm {
namespace {

bool IsAligned(const void* block) { return reinterpret_cast<std::uintptr_t>(block) % 512 == 0; }

TEST_F(TorchHook, ReusesAtOnceOnAdoptedStreamsWithNoFence) {
  const sim::Handle side = sim::CreateStream();
  ASSERT_EQ(usmm_torch_adopt_stream(0, side), nullptr);
  for (const sim::Handle stream : {sim::Handle(), side}) {
    void* first = Use(stream);
    const auto fences = sim::Calls(sim::Call::kRecordEvent);
    usmm_torch_free(first);
    EXPECT_EQ(Use(stream), first);
    usmm_torch_free(first);
    EXPECT_EQ(sim::Calls(sim::Call::kRecordEvent), fences);
  }
  EXPECT_NE(usmm_torch_adopt_stream(0, sim::kPerThreadStream), nullptr);
}

TEST_F(TorchHook, NeverTouchesAnExternalStreamAtTheFree) {
  for (int round = 0; round < 1000; ++round) {
    const sim::Handle stream = sim::CreateStream();
    void* block = Use(stream);
    sim::DestroyStream(stream);
    usmm_torch_free(block);
  }
  EXPECT_EQ(sim::Totals().dead_handle_calls, 0);
  EXPECT_LT(pool_.stats().reserved_bytes, 1000 * kBytes);
}

TEST_F(TorchHook, ThrowsInsteadOfReturningNull) {
  EXPECT_EQ(usmm_torch_alloc(0, 0, nullptr), nullptr);
  EXPECT_THROW(usmm_torch_alloc(SIZE_MAX, 0, nullptr), std::bad_alloc);
  EXPECT_THROW(usmm_torch_alloc(1, 100, nullptr), std::runtime_error);
}

TEST_F(TorchHook, ReportsARefusedFreeOnceAtTheNextRequest) {
  void* block = Use(nullptr);
  usmm_torch_free(block);
  usmm_torch_free(block);
  EXPECT_THAT([] { Use(nullptr); },
              testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr("earlier free")));
  usmm_torch_free(Use(nullptr));
}

TEST_F(TorchHook, EmptyCacheReleasesEverythingButSparesACapture) {
  usmm_torch_free(Use(nullptr));
  usmm_torch_empty_cache();
  EXPECT_EQ(pool_.stats().reserved_bytes, 0);

  const sim::Handle stream = sim::CreateStream();
  ASSERT_EQ(usmm_torch_adopt_stream(0, stream), nullptr);
  sim::BeginCapture(stream);
  usmm_torch_empty_cache();
  const sim::Handle graph = sim::EndCapture(stream);
  ASSERT_NE(graph, nullptr);
  sim::DestroyGraph(graph);
}

TEST_F(TorchHook, AlignsEveryBlockForTextures) {
  const sim::Handle external = sim::CreateStream();
  std::vector<void*> blocks;
  for (std::size_t bytes = 1; bytes < 3 * kBytes; bytes += bytes / 3 + 1) {
    for (const sim::Handle stream : {sim::Handle(), external}) {
      blocks.push_back(usmm_torch_alloc(bytes, 0, stream));
      EXPECT_TRUE(IsAligned(blocks.back())) << bytes;
    }
  }
  for (void* block : blocks) usmm_torch_free(block);
}

TEST_F(TorchHook, AlignsBesideAnotherUserOfTheStream) {
  const Stream stream = CudaDevice(0).default_stream();
  python::FrameworkPool& shared = python::FrameworkPool::Of(CudaDevice(0));
  std::vector<void*> blocks;
  for (int round = 0; round < 100; ++round) {
    blocks.push_back(*pool_.AllocateAsync(256, stream));
    blocks.push_back(usmm_torch_alloc(1000, 0, nullptr));
    EXPECT_TRUE(IsAligned(blocks.back()));
    blocks.push_back(*pool_.AllocateAsync(256, stream));
    blocks.push_back(shared.TryAllocate(1000, stream));
    EXPECT_TRUE(IsAligned(blocks.back()));
  }
  for (void* block : blocks) FreeAsync(block, stream).value();
}

TEST_F(TorchHook, OpensBlocksToAGpuThatOnlyReads) {
  void* early = Use(nullptr);
  sim::RetainPrimaryContext(kReader);
  void* late = usmm_torch_alloc(512 * kBytes, 0, nullptr);
  EXPECT_TRUE(sim::CanReach(kReader, early));
  EXPECT_TRUE(sim::CanReach(kReader, static_cast<char*>(late) + 511 * kBytes));

  // Access between the contexts is still the program's to enable.
  void* plain = sim::AllocateDeviceMemory(kBytes);
  EXPECT_FALSE(sim::CanReach(kReader, plain));
  sim::FreeDeviceMemory(plain);
  usmm_torch_free(early);
  usmm_torch_free(late);
}

TEST_F(TorchHook, CreatesNoContextOnAGpuThatIsNeverUsed) {
  const sim::Handle external = sim::CreateStream();
  for (int round = 0; round < 300; ++round) usmm_torch_free(Use(external));
  usmm_torch_empty_cache();
  EXPECT_EQ(sim::ContextsEverCreated(kUnused), 0);
}

// Fails the first host allocation of a request, then the second, and so on until it succeeds.
void* AllocateDespiteTheHeap(const Pool& pool, sim::Handle stream) {
  const std::size_t live = pool.stats().live_bytes;
  for (std::uint64_t nth = 1;; ++nth) {
    heap::Countdown countdown = {nth, heap::Outage::kThread};
    try {
      const heap::FailingHeap failing(countdown);
      return usmm_torch_alloc(512, 0, stream);
    } catch (const std::bad_alloc&) {
      EXPECT_EQ(pool.stats().live_bytes, live);
    }
  }
}

void FreeWithNoHeap(void* block) {
  heap::Countdown countdown = {1, heap::Outage::kThread};
  const heap::FailingHeap failing(countdown);
  usmm_torch_free(block);
}

TEST_F(TorchHook, ARequestChangesNothingAndAFreeSucceedsWhenTheHeapFails) {
  for (const bool adopted : {true, false}) {
    const sim::Handle stream = sim::CreateStream();
    if (adopted) {
      ASSERT_EQ(usmm_torch_adopt_stream(0, stream), nullptr);
    }
    const std::uint64_t failures = heap::Failures();
    std::vector<void*> blocks(2000);
    for (void*& block : blocks) block = AllocateDespiteTheHeap(pool_, stream);
    EXPECT_GT(heap::Failures(), failures);
    for (void* block : blocks) FreeWithNoHeap(block);
    EXPECT_EQ(pool_.stats().live_blocks, 0);
  }
}

TEST_F(TorchHook, KeepsTheReasonForARefusedFreeWhenTheHeapFails) {
  int foreign = 0;
  FreeWithNoHeap(&foreign);
  EXPECT_THAT([] { Use(nullptr); },
              testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr("earlier free")));
}

TEST(Peers, AGpuThatFailsKeepsNoOtherOut) {
  sim::RetainPrimaryContext(kWithThreshold);
  int kept_out = 0;
  for (std::uint64_t skip = 1; skip < 40; ++skip) {
    // Other settings make other Devices, which are opened afresh.
    setenv("USMM_MAX_ALLOC_SIZE", std::to_string((64 + skip) * kBytes).c_str(), 1);
    const Device owner = *Device::Open("cuda:0");
    sim::Fail(sim::Call::kDescribe, {.skip = skip});
    python::FrameworkPool& pool = python::FrameworkPool::Of(owner);
    sim::StopFailing();
    void* block = *pool.Allocate(kBytes, owner.default_stream());
    if (!sim::CanReach(kReader, block)) {
      ++kept_out;
      EXPECT_TRUE(sim::CanReach(kWithThreshold, block)) << skip;
    }
    FreeIdle(block).value();
  }
  unsetenv("USMM_MAX_ALLOC_SIZE");
  EXPECT_GT(kept_out, 0);
}

}  // namespace
}  // namespace usmm
