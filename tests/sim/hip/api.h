// For the files of the simulated libamdhip64.so. Including the header checks each prototype that it
// has. Calls newer than ROCm 5.2 take plain pointers and numbers for the types that it lacks.
#ifndef USMM_TESTS_SIM_HIP_API_H_
#define USMM_TESTS_SIM_HIP_API_H_

#include <hip/hip_runtime_api.h>

#include "tests/sim/exports.h"

using SimResult = hipError_t;
using sim::Call;
using sim::Status;
using sim::abi::Store;
using sim::abi::StoreIfWanted;
using sim::model::Require;
namespace model = sim::model;

// Also keeps the thread's last error.
hipError_t Run(Call call, absl::FunctionRef<void()> body);

// Exports `name` under a C++ name of its own, so that newer headers cannot contradict its types.
#define UNDECLARED_SINCE(version, name, parameters)       \
  extern "C" hipError_t Sim_##name parameters asm(#name); \
  extern "C" hipError_t Sim_##name parameters

#endif  // USMM_TESTS_SIM_HIP_API_H_
