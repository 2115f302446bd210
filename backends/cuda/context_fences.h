// Fences over all the work of a CUDA context, and of its green contexts.
#ifndef USMM_BACKENDS_CUDA_CONTEXT_FENCES_H_
#define USMM_BACKENDS_CUDA_CONTEXT_FENCES_H_

#include "backends/common/fence.h"
#include "backends/common/gpu.h"
#include "backends/cuda/api.h"
#include "backends/cuda/context.h"

namespace usmm::internal::cuda {

class ContextFences final : public DeviceFences {
 public:
  explicit ContextFences(Gpu<Api>& gpu) : gpu_(gpu) {}

  Result<void> Record(NativeFence fence) override {
    // A context that does not exist has no work, and none of its fences has been recorded.
    if (gpu_.context.IsAbsent()) return {};
    USMM_ASSIGN(CUevent event, GpuFence<Api>::EventToRecord(gpu_, fence));
    return gpu_.Inside(
        [&] { return Check(gpu_.api, gpu_.api.context_record, gpu_.context.handle(), event); });
  }

 private:
  Gpu<Api>& gpu_;
};

}  // namespace usmm::internal::cuda

#endif  // USMM_BACKENDS_CUDA_CONTEXT_FENCES_H_
