// All that it takes to run usmm's conformance suite on a backend: link this with usmm::conformance.
#include <vector>

#include "devices.h"
#include "heap_backend.h"

std::vector<usmm::conformance::DeviceUnderTest> usmm::conformance::DevicesUnderTest() {
  return {{"heap", [](const DeviceOptions& options) {
             return Device::FromBackend(NewHeapBackend(), options);
           }}};
}
