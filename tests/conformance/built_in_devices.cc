// The first device of every backend that is present, or only the one that USMM_DEVICE names.

#include <cstdlib>

#include "devices.h"

namespace usmm::conformance {

std::vector<DeviceUnderTest> DevicesUnderTest() {
  std::vector<std::string> ids;
  if (const char* only = std::getenv("USMM_DEVICE")) {
    ids.emplace_back(only);
  } else {
    const DeviceList list = *ListDevices();
    for (const DeviceInfo& info : list.devices) {
      if (info.id == "cpu" || info.id.ends_with(":0")) ids.push_back(info.id);
    }
  }
  std::vector<DeviceUnderTest> devices;
  for (const std::string& id : ids) {
    std::string name = id;
    std::erase(name, ':');
    devices.push_back(
        {name, [id](const DeviceOptions& options) { return Device::Open(id, options); }});
  }
  return devices;
}

}  // namespace usmm::conformance
