// The CUDA context that a backend works in: the caller's, or the device's primary one.
#ifndef USMM_BACKENDS_CUDA_CONTEXT_H_
#define USMM_BACKENDS_CUDA_CONTEXT_H_

#include <atomic>
#include <cstdint>
#include <mutex>

#include "absl/functional/function_ref.h"
#include "backends/common/gpu.h"
#include "backends/common/reset_marker.h"
#include "backends/cuda/api.h"

namespace usmm::internal::cuda {

// Thread-safe. The primary context is retained on first need, since that may create it. Only the
// methods that return a Result allocate.
class Context {
 public:
  struct Previous {
    bool pushed = false;
    bool counted = false;  // In entered_.
  };

  Context(const Api& api, int ordinal, NativeContext callers)
      : api_(api),
        ordinal_(ordinal),
        context_(static_cast<CUcontext>(callers)),
        is_primary_(callers == nullptr),
        marker_(api, ordinal) {}
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  // For a caller's context, before any other use. Refuses one that belongs to another device.
  Result<void> AdoptCallers();

  // Makes the context current on this thread until Leave, unless `stream` is a stream of the green
  // context that is current.
  Reply<Api> Enter(NativeStream stream, Previous& previous) {
    if (!is_primary_) [[unlikely]] {
      return EnterCallers(stream, previous);
    }
    return MakeCurrent(stream, previous);
  }

  void Leave(Previous previous) const {
    CUcontext popped = nullptr;
    if (previous.pushed) api_.context_pop.call(&popped);
    if (previous.counted) --entered_;
  }

  // As Backend::ReturnContext.
  void Return(const Result<bool>& finished);
  bool work_is_lost() const { return returned_ && !saw_reset_; }

  // Null before the first Enter.
  CUcontext handle() const { return context_.load(std::memory_order_acquire); }
  bool is_primary() const { return is_primary_; }
  // True if no one in the process has created it. Then it has no work and no capture, and asking
  // the driver about those would create it.
  bool IsAbsent() const { return handle() == nullptr && IsPrimaryInactive(); }
  // As Streams::Owns, between Enter and Leave.
  Result<bool> Owns(CUstream stream) const;
  // What another device names to reach this one's memory.
  Result<CUcontext> AsPeer();

  // For a default or per-thread handle: whether it may not mean this context's stream now. The id
  // of the current context tells of a green context, a foreign one and a reset, all in one call.
  bool MayDivert(NativeStream stream) {
    unsigned long long current = 0;
    if (api_.context_id && api_.context_id.call(nullptr, &current) == CUDA_SUCCESS &&
        current == id_.load(std::memory_order_relaxed)) {
      return false;
    }
    return MayDivertElsewhere(stream);
  }
  // As StreamIdentity::subcontext. kWrongDevice if the handle means a foreign context's stream.
  Result<std::uint64_t> SubcontextOf(NativeStream stream);

  // Between Enter and Leave, in relaxed mode, before anything is made that a reset would destroy.
  Reply<Api> WatchForReset() {
    return is_primary_ && !api_.context_id ? marker_.Place() : Reply<Api>();
  }
  bool WasReset();
  // Whether WasReset has been true, without asking the driver.
  bool saw_reset() const { return saw_reset_.load(std::memory_order_relaxed); }
  // Addresses, pages and pools belong to the device and not to a context.
  static bool SurvivesReset(Resource resource) {
    return resource == Resource::kAddresses || resource == Resource::kPage ||
           resource == Resource::kPool;
  }
  // Brings the primary context back to life only if `call` turns out to need it.
  void RunAfterReset(absl::FunctionRef<Reply<Api>()> call) const;

 private:
  static constexpr unsigned long long kNoId = ~0ull;

  // Whose stream a default or per-thread handle means.
  struct Owner {
    enum class Type : std::uint8_t { kThis, kGreen, kForeign };
    Type type = Type::kThis;
    unsigned long long green_id = 0;
  };

  Reply<Api> MakeCurrent(NativeStream stream, Previous& previous) {
    CUcontext current = nullptr;
    if (api_.context_current.call(&current) == CUDA_SUCCESS && current != nullptr &&
        current == handle()) {
      return {};
    }
    return Push(stream, previous);
  }

  Reply<Api> EnterCallers(NativeStream stream, Previous& previous);
  bool IsPrimaryInactive() const;
  Reply<Api> Retain();
  Reply<Api> Push(NativeStream stream, Previous& previous);
  Result<int> DeviceOf(CUcontext context) const;
  Reply<Api> FindOwner(NativeStream stream, Owner& owner);
  bool MayDivertElsewhere(NativeStream stream);
  bool AskIfReset() const;

  const Api& api_;
  const int ordinal_;
  std::atomic<CUcontext> context_;
  std::atomic<unsigned long long> id_ = kNoId;  // Set before context_, where the driver has ids.
  bool is_primary_;
  std::atomic<bool> saw_reset_ = false;
  std::atomic<bool> returned_ = false;
  mutable std::atomic<int> entered_ = 0;  // Threads inside a caller's context.
  ResetMarker<Api> marker_;
  std::mutex retain_mutex_;
  bool must_release_ = false;
};

}  // namespace usmm::internal::cuda

#endif  // USMM_BACKENDS_CUDA_CONTEXT_H_
