// The PyTorch hook on a simulated driver, whose checker aborts on an unordered reuse or a dead
// handle. What needs PyTorch itself is tested in python/tests.
#include "python/src/torch_hook.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <pthread.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <new>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

#include "python/src/block_map.h"
#include "python/src/framework_pool.h"
#include "python/src/graph_api.h"
#include "python/src/graph_pools.h"
#include "tests/heap/failing_heap.h"
#include "tests/sim/sim.h"
#include "usmm/adapter.h"
#include "usmm/usmm.h"

namespace usmm {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kBytes = 1 << 20;

// The hook's devices stay open, so each has one role.
constexpr int kReader = 1;
constexpr int kUnused = 2;
constexpr int kWithThreshold = 3;
constexpr int kWithNoThread = 4;
constexpr int kReset = 5;
constexpr std::array kWithSlabs = {6, 7, 8, 9};  // With a threshold too.

class Devices : public testing::Environment {
  void SetUp() override {
    // Dozens of pools stay open, and ThreadSanitizer leaves few addresses.
    sim::Configure({.devices = std::vector<sim::DeviceConfig>(10),
                    .max_reservation_bytes = std::size_t{8} << 30});
    setenv("USMM_RELEASE_THRESHOLD", "8MiB", 1);
    CudaDevice(kWithThreshold);
    CudaDevice(kWithNoThread);
    setenv("USMM_BACKING", "slabs", 1);
    for (const int device : kWithSlabs) CudaDevice(device);
    unsetenv("USMM_BACKING");
    unsetenv("USMM_RELEASE_THRESHOLD");
  }
};
const testing::Environment* const kDevices = testing::AddGlobalTestEnvironment(new Devices);

bool IsAligned(const void* block) { return reinterpret_cast<std::uintptr_t>(block) % 512 == 0; }

class TorchHook : public testing::Test {
 protected:
  void SetUp() override { sim::SetCurrentContext(sim::RetainPrimaryContext(0)); }
  void TearDown() override { EXPECT_EQ(pool_.stats().live_bytes, 0); }

  static void* Use(sim::Handle stream) {
    void* block = usmm_torch_alloc(kBytes, 0, stream);
    sim::Write(stream, block, kBytes);
    return block;
  }

  const Pool pool_ = CudaDevice(0).pool(Kind::kDevice);
};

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

TEST(BlockMap, AgreesWithAStandardMap) {
  python::BlockMap<int> map;
  std::map<const void*, int> expected;
  std::mt19937 random(1);
  for (int step = 0; step < 100'000; ++step) {
    const void* block = reinterpret_cast<const void*>((random() % 4000 + 1) * 512);
    if (random() % 2 == 0) {
      map.Set(block, expected[block] = step);
    } else {
      const auto entry = expected.extract(block);
      ASSERT_EQ(map.Take(block), entry ? std::optional(entry.mapped()) : std::nullopt);
    }
    ASSERT_EQ(map.empty(), expected.empty());
  }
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

class Threshold : public testing::Test {
 protected:
  void SetUp() override { sim::SetCurrentContext(sim::RetainPrimaryContext(kWithThreshold)); }

  static void Step() {
    void* block = usmm_torch_alloc(256 * kBytes, kWithThreshold, nullptr);
    sim::Write(nullptr, block, 256 * kBytes);
    usmm_torch_free(block);
  }

  static bool FallsToTheThreshold() {
    const auto deadline = std::chrono::steady_clock::now() + 20s;
    while (Reserved() > 8 * kBytes && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(10ms);
    }
    return Reserved() <= 8 * kBytes;
  }

  static std::size_t Reserved() {
    return CudaDevice(kWithThreshold).pool(Kind::kDevice).stats().reserved_bytes;
  }
};

TEST(IdleTrimmer, LeavesSlabsToARequestAndSoBreaksNoUnseenCapture) {
  sim::SetCurrentContext(sim::RetainPrimaryContext(0));
  PoolOptions options;
  options.backing = Backing::kSlabs;
  options.release_threshold = 0;
  const Pool pool = *CudaDevice(0).CreatePool(Kind::kDevice, options);
  static auto& trimmer = *new python::IdleTrimmer(pool);
  FreeIdle(*pool.Allocate(64 * kBytes)).value();
  const sim::Handle stream = sim::CreateStream();
  sim::BeginCapture(stream);
  trimmer.NoteRequest(0);
  const auto deadline = std::chrono::steady_clock::now() + 20s;
  while (!trimmer.has_unfinished_trim() && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(10ms);
  }
  const sim::Handle graph = sim::EndCapture(stream);
  ASSERT_NE(graph, nullptr);
  sim::DestroyGraph(graph);
  sim::DestroyStream(stream);
  while (pool.stats().reserved_bytes > 0 && std::chrono::steady_clock::now() < deadline) {
    trimmer.FinishTrim();
  }
  EXPECT_EQ(pool.stats().reserved_bytes, 0);
}

// Whether a large block's memory goes back while small requests keep coming.
bool RequestsTrim(int device, sim::Handle stream) {
  const Pool pool = CudaDevice(device).pool(Kind::kDevice);
  usmm_torch_free(usmm_torch_alloc(1024 * kBytes, device, stream));
  const auto deadline = std::chrono::steady_clock::now() + 20s;
  while (pool.stats().reserved_bytes >= 1024 * kBytes) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    usmm_torch_free(usmm_torch_alloc(512, device, stream));
    std::this_thread::sleep_for(10ms);
  }
  return true;
}

sim::Handle AdoptedStreamOn(int device) {
  sim::SetCurrentContext(sim::RetainPrimaryContext(device));
  const sim::Handle stream = sim::CreateStream();
  EXPECT_EQ(usmm_torch_adopt_stream(device, stream), nullptr);
  return stream;
}

TEST(ThresholdOnSlabs, HoldsWhenRequestsFallInTheOnlySlab) {
  EXPECT_TRUE(RequestsTrim(kWithSlabs[0], AdoptedStreamOn(kWithSlabs[0])));
}

TEST(ThresholdOnSlabs, HoldsAfterAFreeOnAnExternalStream) {
  const sim::Handle stream = AdoptedStreamOn(kWithSlabs[1]);
  usmm_torch_free(usmm_torch_alloc(512, kWithSlabs[1], sim::CreateStream()));
  EXPECT_TRUE(RequestsTrim(kWithSlabs[1], stream));
}

TEST(ThresholdOnSlabs, HoldsWhileAGraphKeepsMemory) {
  const sim::Handle stream = AdoptedStreamOn(kWithSlabs[2]);
  sim::BeginCapture(stream);
  usmm_torch_free(usmm_torch_alloc(512, kWithSlabs[2], stream));
  const sim::Handle graph = sim::EndCapture(stream);
  EXPECT_TRUE(RequestsTrim(kWithSlabs[2], stream));
  sim::DestroyGraph(graph);
}

TEST(ThresholdOnSlabs, BreaksNoCaptureOfTheRequestThatTrims) {
  sim::SetCurrentContext(sim::RetainPrimaryContext(kWithSlabs[3]));
  const sim::Handle external = sim::CreateStream();
  usmm_torch_free(usmm_torch_alloc(1024 * kBytes, kWithSlabs[3], nullptr));
  sim::BeginCapture(external);
  std::this_thread::sleep_for(1200ms);
  usmm_torch_free(usmm_torch_alloc(512, kWithSlabs[3], external));
  const sim::Handle graph = sim::EndCapture(external);
  ASSERT_NE(graph, nullptr);
  sim::DestroyGraph(graph);
}

TEST(ThresholdWithNoThread, IsAppliedByRequests) {
  sim::SetCurrentContext(sim::RetainPrimaryContext(kWithNoThread));
  pthread_attr_t usual;
  pthread_attr_t impossible;
  pthread_getattr_default_np(&usual);
  pthread_attr_init(&impossible);
  pthread_attr_setstacksize(&impossible, std::size_t{1} << 60);
  pthread_setattr_default_np(&impossible);
  EXPECT_THROW(std::thread([] {}).join(), std::system_error);
  EXPECT_NO_THROW(EXPECT_TRUE(RequestsTrim(kWithNoThread, nullptr)));
  pthread_setattr_default_np(&usual);
}

TEST(Reset, EndsOldTensorsAndServesNewOnesWithinTheSameCap) {
  sim::SetCurrentContext(sim::RetainPrimaryContext(kReset));
  CudaDevice(kReset).pool(Kind::kDevice).SetMaxSize(64 * kBytes).value();
  for (int round = 0; round < 2; ++round) {
    const sim::Handle adopted = sim::CreateStream();
    ASSERT_EQ(usmm_torch_adopt_stream(kReset, adopted), nullptr);
    std::vector<void*> old;
    for (const sim::Handle stream : {sim::Handle(), adopted, sim::CreateStream()}) {
      old.push_back(usmm_torch_alloc(kBytes, kReset, stream));
    }
    sim::ResetDevice(kReset);
    sim::SetCurrentContext(sim::RetainPrimaryContext(kReset));

    void* fresh = usmm_torch_alloc(kBytes, kReset, nullptr);
    for (void* block : old) usmm_torch_free(block);
    EXPECT_TRUE(QueryPointer(fresh));
    usmm_torch_free(fresh);
    usmm_torch_free(usmm_torch_alloc(kBytes, kReset, nullptr));
    const Pool pool = CudaDevice(kReset).pool(Kind::kDevice);
    EXPECT_EQ(pool.stats().live_bytes, 0);
    EXPECT_EQ(pool.max_size(), 64 * kBytes);
  }
}

TEST(Reset, SparesTheNewBlockAtAnOldBlocksAddress) {
  sim::SetCurrentContext(sim::RetainPrimaryContext(kReset));
  PoolOptions options;
  options.backing = Backing::kSlabs;
  const Device old_device = CudaDevice(kReset);
  const Pool old_pool = *old_device.CreatePool(Kind::kDevice, options);
  const StreamRef old_stream = old_device.Borrow(sim::CreateStream());
  static_cast<void>(*old_pool.AllocateAsync(kBytes, old_stream));
  sim::ResetDevice(kReset);
  sim::SetCurrentContext(sim::RetainPrimaryContext(kReset));

  void* fresh = *CudaDevice(kReset).pool(Kind::kDevice).Allocate(kBytes);
  EXPECT_TRUE(internal::FreeInDestructor(fresh, old_pool, old_stream));
  EXPECT_TRUE(Free(fresh));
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

TEST_F(Threshold, WaitsForNoBusyStreamAndKeepsALoopsMemoryUntilItEnds) {
  sim::Gate busy = sim::Stall(nullptr);
  Step();
  const auto unmapped = sim::Calls(sim::Call::kUnmap);
  std::this_thread::sleep_for(800ms);
  Step();
  EXPECT_EQ(sim::Calls(sim::Call::kUnmap), unmapped);
  busy.Open();

  for (int step = 0; step < 100; ++step) {
    Step();
    sim::Synchronize(nullptr);
    std::this_thread::sleep_for(10ms);
  }
  EXPECT_EQ(sim::Calls(sim::Call::kUnmap), unmapped);
  EXPECT_TRUE(FallsToTheThreshold());
}

// Plays PyTorch's part in graphs that share a pool.
class SharedGraphPool : public TorchHook {
 protected:
  static constexpr std::size_t kLarge = 64 * kBytes;
  static constexpr python::PoolId kId = {0, 1};

  void SetUp() override {
    TorchHook::SetUp();
    if (!sim::LoadedDriver().AtLeast(1103, 0)) GTEST_SKIP() << "a graph's memory never comes back";
    ASSERT_EQ(usmm_torch_adopt_stream(0, stream_ = sim::CreateStream()), nullptr);
    SimulateCopies();
    usmm_torch_empty_cache();
  }

  // In the simulation, an executable is the copy that keeps a graph's memory.
  static void SimulateCopies() {
    python::CudaDriver& driver = python::CudaDriver::Get();
    driver.graph_clone = [](void** clone, void* graph) {
      return can_copy_ ? (*clone = sim::Instantiate(graph), 0) : 801;
    };
    driver.graph_destroy = [](void* graph) { return sim::DestroyGraph(graph), 0; };
  }

  template <typename Body>
  sim::Handle Capture(const Body& body, bool joins = true) {
    pools_.Begin(0, kId, stream_, [](void*) { return true; });
    sim::BeginCapture(stream_, sim::CaptureMode::kRelaxed);
    if (joins) pools_.Join(0, stream_);
    body();
    const sim::Handle graph = sim::EndCapture(stream_);
    pools_.End(0, kId);
    const sim::Handle executable = sim::Instantiate(graph);
    sim::DestroyGraph(graph);
    return executable;
  }

  // The second graph writes to a block of the first. Then that block is freed and the first graph
  // destroyed.
  sim::Handle SurvivorOfTwo(bool freed_in_capture, bool joins = true) {
    void* block = nullptr;
    const sim::Handle first = Capture([&] { block = usmm_torch_alloc(kLarge, 0, stream_); });
    const sim::Handle second = Capture(
        [&] {
          sim::Write(stream_, block, kLarge);
          if (freed_in_capture) usmm_torch_free(block);
        },
        joins);
    if (!freed_in_capture) usmm_torch_free(block);
    Destroy(first);
    return second;
  }

  void Destroy(sim::Handle executable) {
    pools_.Release(0, kId);
    sim::DestroyGraph(executable);
  }

  // The driver reports dead graphs from a thread of its own, so a few rounds may be needed.
  bool MemoryComesBack(int rounds = 1000) {
    for (; rounds > 0; --rounds) {
      pools_.Collect();
      static_cast<void>(*pool_.Trim());
      if (pool_.stats().reserved_bytes < kLarge) return true;
      std::this_thread::sleep_for(2ms);
    }
    return false;
  }
  bool MemoryStays() { return !MemoryComesBack(5); }

  static inline bool can_copy_ = true;
  python::GraphPools& pools_ = python::GraphPools::Get();
  sim::Handle stream_ = nullptr;
};

TEST_F(SharedGraphPool, KeepsItsMemoryUntilTheLastLaunchOfItsLastGraph) {
  for (const bool freed_in_capture : {false, true}) {
    const sim::Handle second = SurvivorOfTwo(freed_in_capture);
    EXPECT_TRUE(MemoryStays());
    const sim::Handle launcher = sim::CreateStream();
    sim::Gate busy = sim::Stall(launcher);
    sim::Launch(second, launcher);
    Destroy(second);
    EXPECT_TRUE(MemoryStays());
    busy.Open();
    sim::Synchronize(launcher);
    EXPECT_TRUE(MemoryComesBack());
  }
}

TEST_F(SharedGraphPool, KeepsTheTemporariesOfADeadGraph) {
  const sim::Handle first = Capture([&] { usmm_torch_free(usmm_torch_alloc(kLarge, 0, stream_)); });
  const sim::Handle second = Capture([] {});
  Destroy(first);
  EXPECT_TRUE(MemoryStays());
  Destroy(second);
  EXPECT_TRUE(MemoryComesBack());
}

TEST_F(SharedGraphPool, WaitsForTheDeviceAfterAGraphThatItNeverSaw) {
  const sim::Handle second = SurvivorOfTwo(/*freed_in_capture=*/false, /*joins=*/false);
  const auto synchronize = [] { return CudaDevice(0).Synchronize().ok(); };
  pools_.CollectAfter(0, synchronize);
  EXPECT_TRUE(MemoryStays());
  Destroy(second);
  EXPECT_TRUE(MemoryStays());
  pools_.CollectAfter(0, synchronize);
  EXPECT_TRUE(MemoryComesBack());
}

TEST_F(SharedGraphPool, GivesBackTheMemoryOfACaptureThatIsNeverReleased) {
  pools_.Begin(0, {7, 0}, stream_, [](void*) { return true; });
  sim::BeginCapture(stream_);
  pools_.Join(0, stream_);
  usmm_torch_free(usmm_torch_alloc(kLarge, 0, stream_));
  sim::DestroyGraph(sim::EndCapture(stream_));
  EXPECT_TRUE(MemoryComesBack());
}

TEST_F(SharedGraphPool, IsStillSharedAfterTheLateReleaseOfAFailedCapture) {
  sim::DestroyGraph(Capture([] {}));
  EXPECT_TRUE(MemoryComesBack());
  std::this_thread::sleep_for(50ms);
  void* block = nullptr;
  const sim::Handle retry = Capture([&] { block = usmm_torch_alloc(kLarge, 0, stream_); });
  pools_.Release(0, kId);
  const sim::Handle last = Capture([&] { sim::Write(stream_, block, kLarge); });
  usmm_torch_free(block);
  Destroy(retry);
  EXPECT_TRUE(MemoryStays());
  Destroy(last);
  EXPECT_TRUE(MemoryComesBack());
}

TEST_F(SharedGraphPool, GivesBackWhatWasCapturedAfterEveryLivingGraph) {
  const sim::Handle first = Capture([] {});
  for (int round = 0; round < 3; ++round) {
    Destroy(Capture([&] { usmm_torch_free(usmm_torch_alloc(kLarge, 0, stream_)); }));
    EXPECT_TRUE(MemoryComesBack());
  }
  Destroy(first);
}

TEST_F(SharedGraphPool, KeepsATensorOfADeadGraphForALaterCapture) {
  for (const bool captured_again : {true, false}) {
    const sim::Handle first = Capture([] {});
    void* block = nullptr;
    Destroy(Capture([&] { block = usmm_torch_alloc(kLarge, 0, stream_); }));
    EXPECT_TRUE(MemoryStays());
    const sim::Handle last =
        captured_again ? Capture([&] { sim::Write(stream_, block, kLarge); }) : nullptr;
    usmm_torch_free(block);
    if (captured_again) {
      EXPECT_TRUE(MemoryStays());
      Destroy(last);
    }
    EXPECT_TRUE(MemoryComesBack());
    Destroy(first);
  }
}

TEST_F(SharedGraphPool, KeepsWhatWasCapturedDuringTheCaptureOfALivingGraph) {
  const sim::Handle outer_stream = stream_;
  const sim::Handle inner_stream = sim::CreateStream();
  const sim::Handle outer = Capture([&] {
    stream_ = inner_stream;
    void* block = nullptr;
    const sim::Handle inner = Capture([&] { block = usmm_torch_alloc(kLarge, 0, stream_); });
    stream_ = outer_stream;
    sim::Write(stream_, block, kLarge);
    FreeIdle(block).value();
    Destroy(inner);
  });
  EXPECT_TRUE(MemoryStays());
  Destroy(outer);
  EXPECT_TRUE(MemoryComesBack());
}

TEST_F(SharedGraphPool, LeavesRequestsAloneOnceItsCapturesAreOver) {
  const sim::Handle graph = Capture([] { EXPECT_TRUE(python::GraphPools::needs_attention()); });
  EXPECT_FALSE(python::GraphPools::needs_attention());
  Destroy(graph);
}

TEST_F(SharedGraphPool, StaysSafeWhenTheHeapFails) {
  const sim::Handle first = Capture([] {});
  const auto despite_the_heap = [](const auto& call) {
    for (std::uint64_t nth = 1;; ++nth) {
      heap::Countdown countdown = {nth, heap::Outage::kThread};
      try {
        const heap::FailingHeap failing(countdown);
        return call();
      } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the next round goes on.
      }
    }
  };
  despite_the_heap([&] { pools_.Begin(0, kId, stream_, [](void*) { return true; }); });
  sim::BeginCapture(stream_);
  despite_the_heap([&] { pools_.Join(0, stream_); });
  void* block = *pool_.AllocateAsync(kLarge, CudaDevice(0).Borrow(stream_));
  despite_the_heap([&] { pools_.AfterRequest(stream_, block); });
  sim::DestroyGraph(sim::EndCapture(stream_));
  despite_the_heap([&] { pools_.End(0, kId), pools_.Release(0, kId), pools_.Collect(); });
  EXPECT_TRUE(MemoryStays());

  const sim::Handle last = Capture([&] { sim::Write(stream_, block, kLarge); });
  FreeAsync(block, CudaDevice(0).Borrow(stream_)).value();
  EXPECT_TRUE(MemoryStays());
  Destroy(last);
  Destroy(first);
  EXPECT_TRUE(MemoryComesBack());
}

TEST_F(SharedGraphPool, IsCollectedByTheTrimmerOfAProgramThatHasGoneQuiet) {
  usmm_torch_free(usmm_torch_alloc(512, kWithThreshold, nullptr));
  Destroy(SurvivorOfTwo(/*freed_in_capture=*/false));
  const auto deadline = std::chrono::steady_clock::now() + 20s;
  while (pool_.stats().reserved_bytes >= kLarge && std::chrono::steady_clock::now() < deadline) {
    static_cast<void>(*pool_.Trim());
    std::this_thread::sleep_for(10ms);
  }
  EXPECT_LT(pool_.stats().reserved_bytes, kLarge);
}

TEST_F(SharedGraphPool, IsRefusedIfItsMemoryCannotBeKept) {
  can_copy_ = false;
  const sim::Handle first = Capture([&] { usmm_torch_free(usmm_torch_alloc(kLarge, 0, stream_)); });
  can_copy_ = true;
  EXPECT_THAT([&] { Capture([] {}); },
              testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr("cannot be shared")));
  Destroy(first);
  EXPECT_TRUE(MemoryComesBack());
}

}  // namespace
}  // namespace usmm
