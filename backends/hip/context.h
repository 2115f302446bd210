// HIP has one context for each device, so working in it means making the device current.
#ifndef USMM_BACKENDS_HIP_CONTEXT_H_
#define USMM_BACKENDS_HIP_CONTEXT_H_

#include "absl/strings/str_cat.h"
#include "backends/common/gpu.h"
#include "backends/hip/api.h"
#include "lib/base/try.h"

namespace usmm::internal::hip {

// Constant, so any thread may use it.
class Context {
 public:
  Context(const Api& api, int ordinal, NativeContext callers)
      : api_(api), ordinal_(ordinal), callers_(callers) {}

  // The device is current on this thread from Enter to Leave.
#ifdef __HIP_PLATFORM_NVIDIA__
  // Going back by hipSetDevice would create a context on a device that had none.
  using Previous = CUcontext;

  Result<void> Enter(Previous& previous) const {
    cuCtxGetCurrent(&previous);
    return Check(api_, api_.set_device, ordinal_);
  }

  void Leave(Previous previous) const { cuCtxSetCurrent(previous); }
#else
  using Previous = int;

  Result<void> Enter(Previous& previous) const {
    USMM_TRY(Check(api_, api_.get_device, &previous));
    if (previous == ordinal_) return {};
    return Check(api_, api_.set_device, ordinal_);
  }

  void Leave(Previous previous) const {
    if (previous != ordinal_) (void)Invoke(api_, api_.set_device, previous);
  }
#endif

  // The runtime makes the contexts of all devices when it starts.
  bool IsAbsent() const { return false; }

  // Refuses a caller's context that is not the device's.
  Result<void> CheckDevice() const {
    if (!api_.primary_retain || !api_.primary_release) {
      return Error(ErrorCode::kUnsupported, "this HIP runtime has no contexts");
    }
    hipCtx_t primary = nullptr;
    USMM_TRY(Check(api_, api_.primary_retain, &primary, ordinal_));
    (void)Invoke(api_, api_.primary_release, ordinal_);
    if (primary == callers_) return {};
    return Error(ErrorCode::kWrongDevice,
                 absl::StrCat("the context is not that of hip:", ordinal_));
  }

  // As Streams::Owns.
  Result<bool> Owns(hipStream_t stream) const {
    const int device = api_.stream_device ? api_.stream_device.call(stream) : -1;
    return device < 0 || device == ordinal_;
  }

  // What another device names to reach this one's memory.
  Result<int> AsPeer() const { return ordinal_; }

 private:
  const Api& api_;
  const int ordinal_;
  const NativeContext callers_;
};

}  // namespace usmm::internal::hip

#endif  // USMM_BACKENDS_HIP_CONTEXT_H_
