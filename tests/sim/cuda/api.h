// For the files of the simulated libcuda.so.1. Including cuda.h checks each prototype against it.
#ifndef USMM_TESTS_SIM_CUDA_API_H_
#define USMM_TESTS_SIM_CUDA_API_H_

#include <cuda.h>

#include "tests/sim/exports.h"

// The header points these names at later ABIs. The driver still exports the first.
#undef cuDevicePrimaryCtxRelease
#undef cuIpcOpenMemHandle
#undef cuMemAdvise
#undef cuMemPrefetchAsync
#undef cuStreamGetCaptureInfo

using SimResult = CUresult;
using sim::Call;
using sim::Status;
using sim::abi::Store;
using sim::abi::StoreIfWanted;
using sim::model::Require;
namespace model = sim::model;

inline CUresult Run(Call call, absl::FunctionRef<void()> body) {
  return static_cast<CUresult>(model::Enter(call, body));
}

inline void* ToPointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

#endif  // USMM_TESTS_SIM_CUDA_API_H_
