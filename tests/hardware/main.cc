#include <iostream>
#include <string>

#include "absl/flags/parse.h"
#include "tests/hardware/driver.h"
#include "tests/sim/sim.h"

namespace hardware {

INSTANTIATE_TEST_SUITE_P(, HardwareTest, testing::ValuesIn(Targets()),
                         testing::PrintToStringParamName());

}  // namespace hardware

int main(int argc, char** argv) {
  const std::string command = argc == 4 ? argv[1] : "";
  if (command == "visit") {
    hardware::Visit(argv[2], std::stoull(argv[3]));
    return 0;
  }
  if (command == "subject") {
    hardware::RunSubject(argv[2], usmm::ParseKind(argv[3]).value());
    return 0;
  }
  // A simulated driver then pins memory as a card does. A real one is not affected.
  sim::Configure({.devices = {{.host_pointers_for_registered_memory = true}}});
  if (const auto device = usmm::Device::Open("cuda:0"); !device) {
    std::cout << "Skipped, for want of an NVIDIA card: " << device.error().message << '\n';
    return 77;
  }
  testing::InitGoogleTest(&argc, argv);
  absl::ParseCommandLine(argc, argv);
  return RUN_ALL_TESTS();
}
