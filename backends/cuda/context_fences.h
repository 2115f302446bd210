// Fences over all the work of a CUDA context, and of its green contexts.
#ifndef USMM_BACKENDS_CUDA_CONTEXT_FENCES_H_
#define USMM_BACKENDS_CUDA_CONTEXT_FENCES_H_

#include "backends/common/gpu.h"
#include "backends/cuda/api.h"
#include "backends/cuda/context.h"

namespace usmm::internal::cuda {

class ContextFences final : public DeviceFences {
 public:
  explicit ContextFences(Gpu<Api>& gpu) : gpu_(gpu) {}

  // Work on a stream may not call the driver, so the two scopes are the same. The context exists
  // already, since the fence was made in it.
  Result<void> Record(NativeFence fence, Scope /*scope*/) override {
    return gpu_.Inside([&] {
      return Check(gpu_.api, gpu_.api.context_record, gpu_.context.handle(),
                   static_cast<CUevent>(fence));
    });
  }

 private:
  Gpu<Api>& gpu_;
};

}  // namespace usmm::internal::cuda

#endif  // USMM_BACKENDS_CUDA_CONTEXT_FENCES_H_
