// A backend for device 1 of whichever simulated driver is loaded.
#ifndef USMM_TESTS_BACKENDS_FIXTURE_H_
#define USMM_TESTS_BACKENDS_FIXTURE_H_

#include <gtest/gtest.h>

#include <cstddef>
#include <memory>

#include "backends/backends.h"
#include "tests/sim/sim.h"

namespace usmm::internal {

inline constexpr std::size_t kMiB = std::size_t{1} << 20;

class GpuBackend : public testing::Test {
 protected:
  GpuBackend() {
    sim::Configure({.devices = {{}, {}}});
    // A machine may have one vendor's real driver beside the other's simulated one.
    (void)kCudaBackend.count_devices();
    if (!sim::LoadedDriver().cuda()) (void)kHipBackend.count_devices();
    driver_ = sim::LoadedDriver();
    backend_ = Open(1).value();
  }
  ~GpuBackend() override {
    sim::StopFailing();
    sim::SetCurrentContext(nullptr);
  }

  Result<std::unique_ptr<Backend>> Open(int ordinal, NativeContext context = nullptr) const {
    return (driver_.cuda() ? kCudaBackend : kHipBackend).open({ordinal, context, 1024 * kMiB});
  }
  Streams& streams() { return backend_->streams(); }
  bool TellsWhenGraphsDie() const { return driver_.cuda() && driver_.version >= 1103; }

  sim::Driver driver_;
  std::unique_ptr<Backend> backend_;
};

}  // namespace usmm::internal

#endif  // USMM_TESTS_BACKENDS_FIXTURE_H_
