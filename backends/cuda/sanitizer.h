// Shows the blocks inside a pool to compute-sanitizer, through NVTX memory annotations.
#ifndef USMM_BACKENDS_CUDA_SANITIZER_H_
#define USMM_BACKENDS_CUDA_SANITIZER_H_

#include <memory>

#include "backends/common/gpu.h"
#include "backends/cuda/api.h"
#include "backends/cuda/context.h"

namespace usmm::internal::cuda {

// Null unless the process runs under the tool and usmm was built with NVTX's headers.
std::unique_ptr<MemoryChecker> AttachedSanitizer(Gpu<Api>& gpu);

}  // namespace usmm::internal::cuda

#endif  // USMM_BACKENDS_CUDA_SANITIZER_H_
