// The conformance suite runs on whatever devices this function names. To test a backend of your
// own, define it and link usmm::conformance.
#ifndef USMM_TESTS_CONFORMANCE_DEVICES_H_
#define USMM_TESTS_CONFORMANCE_DEVICES_H_

#include <functional>
#include <string>
#include <vector>

#include "usmm/device.h"

namespace usmm::conformance {

struct DeviceUnderTest {
  std::string name;  // Letters and digits.
  // Devices from two calls must have the same Backend::family().
  std::function<Result<Device>(const DeviceOptions& options)> open;
};

std::vector<DeviceUnderTest> DevicesUnderTest();

}  // namespace usmm::conformance

#endif  // USMM_TESTS_CONFORMANCE_DEVICES_H_
