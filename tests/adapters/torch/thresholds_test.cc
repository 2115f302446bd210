// Release thresholds under the hook, which never synchronises through usmm.
#include <pthread.h>

#include <chrono>
#include <system_error>
#include <thread>

#include "python/src/idle_trimmer.h"
#include "tests/adapters/torch/fixture.h"

namespace usmm {
namespace {

using namespace std::chrono_literals;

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

}  // namespace
}  // namespace usmm
