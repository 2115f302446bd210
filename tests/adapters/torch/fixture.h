// The PyTorch hook on a simulated driver, whose checker aborts on an unordered reuse or a dead
// handle. What needs PyTorch itself is tested in python/tests.
#ifndef USMM_TESTS_ADAPTERS_TORCH_FIXTURE_H_
#define USMM_TESTS_ADAPTERS_TORCH_FIXTURE_H_

#include <gtest/gtest.h>

#include <array>
#include <cstddef>

#include "python/src/torch_hook.h"
#include "tests/sim/sim.h"
#include "usmm/adapter.h"
#include "usmm/usmm.h"

namespace usmm {

inline constexpr std::size_t kBytes = 1 << 20;

// The hook's devices stay open, so each has one role.
inline constexpr int kReader = 1;
inline constexpr int kUnused = 2;
inline constexpr int kWithThreshold = 3;
inline constexpr int kWithNoThread = 4;
inline constexpr int kReset = 5;
inline constexpr std::array kWithSlabs = {6, 7, 8, 9};  // With a threshold too.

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

}  // namespace usmm

#endif  // USMM_TESTS_ADAPTERS_TORCH_FIXTURE_H_
