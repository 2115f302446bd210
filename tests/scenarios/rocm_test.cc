// Where ROCm's runtime is harsher than CUDA's driver. The right outcome is the same on both.
#include "tests/scenarios/scenario.h"

namespace usmm::scenarios {
namespace {

SCENARIO_SUITE(RocmRules, sim::LoadedDriver().AtLeast(1001, 0));

constexpr std::size_t kBytes = 3 * kMiB;

void UseTemporary(const Pool& pool, StreamRef stream, NativeStream native, std::size_t bytes) {
  void* block = *pool.AllocateAsync(bytes, stream);
  sim::Write(native, block, bytes);
  FreeAsync(block, stream).value();
}

TEST_P(RocmRules, AFreeOnAStreamThatIsThenDestroyedIsReclaimed) {
  const Pool pool = NewPool();
  NativeStream bare = sim::CreateStream();
  UseTemporary(pool, device().Borrow(bare), bare, kBytes);
  sim::DestroyStream(bare);
  const Stream other = NewStream();
  UseTemporary(pool, other, other.native(), 40 * kBytes);
  device().Synchronize().value();
  pool.Trim().value();
  EXPECT_EQ(HeldBytes(), 0);
}

TEST_P(RocmRules, ReclaimingAnEarlierFreeLeavesItsStreamsCaptureValid) {
  const Pool pool = NewPool();
  const Stream other = NewStream();
  NativeStream bare = sim::CreateStream();
  UseTemporary(pool, device().Borrow(bare), bare, kBytes);
  sim::BeginCapture(bare);
  for (int i = 1; i < 20; ++i) UseTemporary(pool, other, other.native(), i * kBytes);
  sim::Handle graph = sim::EndCapture(bare);
  ASSERT_NE(graph, nullptr);
  sim::DestroyGraph(graph);
  sim::DestroyStream(bare);
}

TEST_P(RocmRules, PlainFreesLeaveACaptureOnAnotherDeviceValid) {
  const Pool pool = NewPool();
  const Device other = OpenDevice(1);
  const Stream capturing = *other.CreateStream();
  sim::BeginCapture(capturing.native());
  for (int i = 0; i < 1000; ++i) Free(*pool.Allocate(kMiB)).value();
  pool.Trim().value();
  EXPECT_EQ(device().Synchronize().ok(), sim::LoadedDriver().cuda());
  sim::Handle graph = sim::EndCapture(capturing.native());
  ASSERT_NE(graph, nullptr);
  sim::DestroyGraph(graph);
}

using RocmPages = Simulated;

TEST_F(RocmPages, AreOfferedOnlyWhereATrimGivesTheirMemoryBack) {
  const sim::Driver driver = sim::LoadedDriver();
  const bool leaks = driver.hip() && (driver.version == 604 || driver.version == 702);
  PoolOptions pool_options;
  pool_options.backing = Backing::kPages;
  const Result<Pool> pool = device().CreatePool(Kind::kDevice, pool_options);
  EXPECT_EQ(pool.code(),
            driver.AtLeast(1002, 0) && !leaks ? ErrorCode::kOk : ErrorCode::kUnsupported);
  if (!pool) return;
  const std::size_t before = sim::Held().device_bytes;
  Free(*pool->Allocate(100 * kMiB)).value();
  device().Synchronize().value();
  pool->Trim().value();
  EXPECT_EQ(pool->stats().reserved_bytes, 0);
  EXPECT_EQ(sim::Held().device_bytes, before);
}

}  // namespace
}  // namespace usmm::scenarios
