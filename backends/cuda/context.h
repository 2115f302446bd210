// The CUDA context that a backend works in: the caller's, or the device's primary one.
#ifndef USMM_BACKENDS_CUDA_CONTEXT_H_
#define USMM_BACKENDS_CUDA_CONTEXT_H_

#include <atomic>
#include <mutex>

#include "backends/common/gpu.h"
#include "backends/cuda/api.h"

namespace usmm::internal::cuda {

// Thread-safe. The primary context is retained on first need, since that may create it.
class Context {
 public:
  struct Previous {
    bool pushed = false;
  };

  Context(const Api& api, int ordinal, NativeContext callers)
      : api_(api), ordinal_(ordinal), context_(static_cast<CUcontext>(callers)) {}
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  // Makes the context current on this thread until Leave.
  Result<void> Enter(Previous& previous) {
    CUcontext current = nullptr;
    if (api_.context_current.call(&current) == CUDA_SUCCESS && current != nullptr &&
        current == context_.load(std::memory_order_acquire)) {
      return {};
    }
    return Push(previous);
  }

  void Leave(Previous previous) const {
    CUcontext popped = nullptr;
    if (previous.pushed) api_.context_pop.call(&popped);
  }

  // True if no one in the process has created it. Then it has no work and no capture, and asking
  // the driver about those would create it.
  bool IsAbsent() const { return context_.load() == nullptr && IsPrimaryInactive(); }
  // Refuses a caller's context that belongs to another device.
  Result<void> CheckDevice() const;
  // As Streams::Owns, between Enter and Leave.
  Result<bool> Owns(CUstream stream) const;
  // Null before the first Enter.
  CUcontext handle() const { return context_.load(std::memory_order_acquire); }
  // What another device names to reach this one's memory.
  Result<CUcontext> AsPeer() { return Get(); }

 private:
  bool IsPrimaryInactive() const;
  Result<CUcontext> Get();
  Result<void> Push(Previous& previous);
  Result<int> DeviceOf(CUcontext context) const;

  const Api& api_;
  const int ordinal_;
  std::atomic<CUcontext> context_;
  std::mutex retain_mutex_;
  bool must_release_ = false;
};

}  // namespace usmm::internal::cuda

#endif  // USMM_BACKENDS_CUDA_CONTEXT_H_
