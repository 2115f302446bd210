// HIP has one context for each device, so working in it means making the device current.
#ifndef USMM_BACKENDS_HIP_CONTEXT_H_
#define USMM_BACKENDS_HIP_CONTEXT_H_

#include <atomic>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "backends/common/gpu.h"
#include "backends/common/reset_marker.h"
#include "backends/hip/api.h"
#include "lib/base/try.h"

namespace usmm::internal::hip {

// Thread-safe. Only the methods that return a Result allocate.
class Context {
 public:
  Context(const Api& api, int ordinal, NativeContext callers)
      : api_(api), ordinal_(ordinal), callers_(callers), marker_(api, ordinal) {}

  // The device is current on this thread from Enter to Leave.
#ifdef __HIP_PLATFORM_NVIDIA__
  // Going back by hipSetDevice would create a context on a device that had none.
  using Previous = CUcontext;

  Reply<Api> Enter(NativeStream /*stream*/, Previous& previous) const {
    cuCtxGetCurrent(&previous);
    return Ask(api_, api_.set_device, ordinal_);
  }

  void Leave(Previous previous) const { cuCtxSetCurrent(previous); }
#else
  using Previous = int;

  Reply<Api> Enter(NativeStream /*stream*/, Previous& previous) const {
    const Reply<Api> asked = Ask(api_, api_.get_device, &previous);
    if (!asked || previous == ordinal_) return asked;
    return Ask(api_, api_.set_device, ordinal_);
  }

  void Leave(Previous previous) const {
    if (previous != ordinal_) (void)Invoke(api_, api_.set_device, previous);
  }
#endif

  // The runtime makes the contexts of all devices when it starts.
  bool IsAbsent() const { return false; }

  // Refuses a caller's context that is not the device's.
  Result<void> AdoptCallers() const {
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

  // The default and per-thread handles always mean this device's streams, until it is reset.
  bool MayDivert(NativeStream /*stream*/) { return WasReset(); }
  Result<std::uint64_t> SubcontextOf(NativeStream /*stream*/) const { return 0; }

  // Between Enter and Leave, in relaxed mode, before anything is made that a reset would destroy.
  Reply<Api> WatchForReset() { return marker_.Place(); }
  std::uint64_t generation() const { return marker_.generation(); }

  bool WasReset() {
    if (!saw_reset() && marker_.IsGone()) saw_reset_.store(true, std::memory_order_relaxed);
    return saw_reset();
  }
  static bool is_primary() { return true; }
  static void Return(const Result<bool>& /*finished*/) {}
  static bool work_is_lost() { return false; }
  // Whether WasReset has been true, without asking the runtime.
  bool saw_reset() const { return saw_reset_.load(std::memory_order_relaxed); }

  // ROCm destroys the device's streams and pools, and all memory that is that device's alone. Host
  // and managed memory is every device's.
  bool SurvivesReset(Resource resource) const {
    if (resource == Resource::kAddresses) return true;
    if (kOnNvidia) return resource == Resource::kPage || resource == Resource::kPool;
    return resource == Resource::kEvent ||
           (resource == Resource::kHostMemory && api_.devices() > 1);
  }

  void RunAfterReset(absl::FunctionRef<Reply<Api>()> call) const {
    Previous previous{};
    if (!Enter(OwnDefault(), previous)) return;
    call();
    Leave(previous);
  }

 private:
  const Api& api_;
  const int ordinal_;
  const NativeContext callers_;
  ResetMarker<Api> marker_;
  std::atomic<bool> saw_reset_ = false;
};

}  // namespace usmm::internal::hip

#endif  // USMM_BACKENDS_HIP_CONTEXT_H_
