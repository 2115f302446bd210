#include "tests/adapters/torch/fixture.h"

#include <cstdlib>
#include <vector>

namespace usmm {
namespace {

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

}  // namespace
}  // namespace usmm
