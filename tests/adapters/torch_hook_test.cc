// The PyTorch hook on a simulated driver, whose checker aborts on an unordered reuse or a dead
// handle. What needs PyTorch itself is tested in python/tests.
#include "python/src/torch_hook.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <stdexcept>

#include "tests/sim/sim.h"
#include "usmm/adapter.h"
#include "usmm/usmm.h"

namespace usmm {
namespace {

constexpr std::size_t kBytes = 1 << 20;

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

}  // namespace
}  // namespace usmm
