// Pinned host memory on CUDA and HIP.
//
// The driver's own call faults in one small page after another on one thread. Large allocations are
// several times faster if the memory is made resident first, and then registered with the driver.
#ifndef USMM_BACKENDS_COMMON_PINNED_MEMORY_H_
#define USMM_BACKENDS_COMMON_PINNED_MEMORY_H_

#include <atomic>
#include <cstddef>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "backends/common/gpu.h"
#include "backends/common/resident_memory.h"
#include "lib/base/host_heap.h"
#include "lib/base/system.h"

namespace usmm::internal {

// Thread-safe.
template <typename Api>
class GpuPinnedMemory {
 public:
  // Below this there is too little work to share between threads.
  static constexpr std::size_t kLeastRegisteredBytes = std::size_t{32} << 20;

  explicit GpuPinnedMemory(Gpu<Api>& gpu) : gpu_(gpu) {}

  // Only where kernels can use registered memory at its host address.
  void RegisterLargeAllocations() {
    registers_ = gpu_.api.host_register && gpu_.api.host_unregister;
  }

  Result<void*> Allocate(std::size_t bytes) {
    if (bytes >= kLeastRegisteredBytes && registers_) {
      // A device that cannot be used at all should fail before any memory is touched.
      USMM_TRY(gpu_.Inside([] { return Result<void>(); }));
      Result<void*> base = MapAndRegister(bytes);
      if (base || base.code() == ErrorCode::kOutOfMemory) return base;
    }
    void* base = nullptr;
    USMM_TRY(gpu_.Call(gpu_.api.allocate_host, &base, bytes, Api::kHostFlags));
    return base;
  }

  // Waits for the device. After a failure the memory is still there. Allocates only to report one.
  Result<void> Free(void* base) {
    const Api& api = gpu_.api;
    const std::optional<std::size_t> bytes = RegisteredSize(base);
    if (!bytes) return ToResult(api, gpu_.GiveBack(Resource::kHostMemory, api.free_host, base));

    // The driver's own free waits for queued work. Unregistering makes no such promise.
    USMM_TRY(ToResult(api, gpu_.GiveBack(Resource::kHostMemory, api.synchronize_all)));
    USMM_TRY(ToResult(api, gpu_.GiveBack(Resource::kHostMemory, api.host_unregister, base)));
    {
      const std::lock_guard lock(mutex_);
      registered_.erase(base);
    }
    // A context that was reset or returned to its owner has not been asked, and may still list the
    // range. It would take whatever was mapped there next for these pages, so the addresses stay.
    if (gpu_.context.WasReset()) return system::Decommit(base, *bytes);
    system::Unmap(base, *bytes);
    return {};
  }

 private:
  using Sizes = std::map<void*, std::size_t>;

  Result<void*> MapAndRegister(std::size_t bytes) {
    // Made first, so that nothing can fail once the driver has the memory.
    auto entry = NewNode<Sizes>();
    USMM_ASSIGN(void* const base, MapResident(bytes));
    absl::Cleanup unmap = [&] { system::Unmap(base, bytes); };
    const Result<void> done = gpu_.Call(gpu_.api.host_register, base, bytes, Api::kRegisterFlags);
    if (!done) {
      // This refusal would come every time, and each attempt touches all of the memory.
      if (done.error().driver_code == Api::kNotSupported) registers_ = false;
      return done.error();
    }
    std::move(unmap).Cancel();
    entry.key() = base;
    entry.mapped() = bytes;
    const std::lock_guard lock(mutex_);
    registered_.insert(std::move(entry));
    return base;
  }

  std::optional<std::size_t> RegisteredSize(void* base) {
    const std::lock_guard lock(mutex_);
    const auto found = registered_.find(base);
    return found == registered_.end() ? std::nullopt : std::optional(found->second);
  }

  Gpu<Api>& gpu_;
  std::atomic<bool> registers_ = false;

  std::mutex mutex_;  // Guards registered_, and is never held across a call.
  Sizes registered_;
};

}  // namespace usmm::internal

#endif  // USMM_BACKENDS_COMMON_PINNED_MEMORY_H_
