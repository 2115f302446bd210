// The hook after a reset of the device.

#include <vector>

#include "python/src/private_pools.h"
#include "tests/adapters/torch/fixture.h"

namespace usmm {
namespace {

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

TEST(Reset, LeavesAPrivatePoolUsable) {
  constexpr python::PoolId kId = {0, 1};
  python::PrivatePools& pools = python::PrivatePools::Get();
  std::vector<void*> blocks;
  for (int round = 0; round < 2; ++round) {
    sim::ResetDevice(kReset);
    sim::SetCurrentContext(sim::RetainPrimaryContext(kReset));
    const sim::Handle stream = sim::CreateStream();
    ASSERT_EQ(usmm_torch_adopt_stream(kReset, stream), nullptr);
    for (int graph = 0; graph < 2; ++graph) {
      pools.Begin(kReset, kId, stream, [](void*) { return true; });
      sim::BeginCapture(stream);
      blocks.push_back(usmm_torch_alloc(kBytes, kReset, stream));
      usmm_torch_free(blocks.back());
      sim::DestroyGraph(sim::EndCapture(stream));
      pools.End(kReset, kId);
    }
  }
  EXPECT_EQ(blocks[2], blocks[3]);
  for (std::size_t i = 0; i < blocks.size(); ++i) pools.Release(kReset, kId);
}

}  // namespace
}  // namespace usmm
