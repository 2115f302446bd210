// Memory that crosses a border on CUDA and HIP: between processes, between devices, or from the
// caller's own allocations.
#ifndef USMM_BACKENDS_COMMON_INTEROP_H_
#define USMM_BACKENDS_COMMON_INTEROP_H_

#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "backends/common/gpu.h"

namespace usmm::internal {

// Plain allocations and classic IPC handles, because those are what MPI libraries understand.
template <typename Api>
class GpuSharing final : public Sharing {
 public:
  GpuSharing(Gpu<Api>& gpu, Backend& backend) : gpu_(gpu), backend_(backend) {}

  bool supported() const { return gpu_.api.ipc_export && gpu_.api.ipc_open && gpu_.api.ipc_close; }

  Result<void*> Allocate(std::size_t bytes) override {
    return backend_.Allocate(Kind::kDevice, bytes);
  }

  Result<void> Free(void* base, std::size_t bytes) override {
    return backend_.Free(Kind::kDevice, base, bytes);
  }

  Result<IpcHandle> Export(void* base) override {
    typename Api::IpcHandle handle{};
    USMM_TRY(gpu_.Call(gpu_.api.ipc_export, &handle, gpu_.ToPointer(base)));
    return std::bit_cast<IpcHandle>(handle);
  }

  Result<void*> Open(const IpcHandle& handle) override {
    typename Api::Pointer base{};
    USMM_TRY(gpu_.Call(gpu_.api.ipc_open, &base, std::bit_cast<typename Api::IpcHandle>(handle),
                       Api::kIpcEnablePeerAccess));
    return std::bit_cast<void*>(base);
  }

  Result<void> Close(void* base) override {
    return ToResult(
        gpu_.api, gpu_.GiveBack(Resource::kDeviceMemory, gpu_.api.ipc_close, gpu_.ToPointer(base)));
  }

  Result<std::size_t> SizeOf(void* base) override {
    if (!gpu_.api.address_range) return kUnlimited;
    typename Api::Pointer start{};
    std::size_t size = 0;
    USMM_TRY(gpu_.Call(gpu_.api.address_range, &start, &size, gpu_.ToPointer(base)));
    // A driver may open a larger mapping, in which the allocation does not come first.
    return size - (std::bit_cast<std::uintptr_t>(base) - std::bit_cast<std::uintptr_t>(start));
  }

 private:
  Gpu<Api>& gpu_;
  Backend& backend_;
};

template <typename Api>
class GpuPeers final : public Peers {
 public:
  explicit GpuPeers(Gpu<Api>& gpu) : gpu_(gpu) {}

  bool supported() const {
    return gpu_.api.can_access_peer && gpu_.api.enable_peer && gpu_.api.disable_peer;
  }

  Result<bool> CanAccess(Backend& owner) override {
    const Result<Gpu<Api>*> other = GpuOwner<Api>::GpuOf(owner);
    if (!other) return false;
    if ((*other)->ordinal == gpu_.ordinal) return true;
    int can = 0;
    USMM_TRY(Check(gpu_.api, gpu_.api.can_access_peer, &can, gpu_.ordinal, (*other)->ordinal));
    return can != 0;
  }

  Result<void> SetAccess(Backend& owner, bool allowed) override {
    const Api& api = gpu_.api;
    USMM_ASSIGN(Gpu<Api>* const other, GpuOwner<Api>::GpuOf(owner));
    if (other->ordinal == gpu_.ordinal) return {};
    USMM_TRY(other->CheckNotReset());
    USMM_ASSIGN(const auto peer, other->context.AsPeer());
    Result<void> set =
        allowed ? gpu_.Call(api.enable_peer, peer, 0u) : gpu_.Call(api.disable_peer, peer);
    const auto repeated = allowed ? Api::kPeerAlreadyEnabled : Api::kPeerNotEnabled;
    if (set.error().driver_code == repeated) return {};
    return set;
  }

 private:
  Gpu<Api>& gpu_;
};

template <typename Api>
class GpuForeignMemory final : public ForeignMemory {
 public:
  explicit GpuForeignMemory(Gpu<Api>& gpu) : gpu_(gpu) {}

  bool supported() const {
    const Api& api = gpu_.api;
    return api.host_register && api.host_unregister && api.pointer_query && api.address_range;
  }

  Result<void> Register(void* address, std::size_t bytes) override {
    return gpu_.Call(gpu_.api.host_register, address, bytes, Api::kRegisterFlags);
  }

  Result<void> Unregister(void* address) override {
    return ToResult(gpu_.api,
                    gpu_.GiveBack(Resource::kHostMemory, gpu_.api.host_unregister, address));
  }

  Result<std::optional<Allocation>> Query(const void* address) override {
    const Api& api = gpu_.api;
    return gpu_.Inside([&]() -> Result<std::optional<Allocation>> {
      USMM_ASSIGN(const std::optional<Kind> kind, api.KindOf(address, gpu_.ordinal));
      if (!kind) return std::nullopt;
      typename Api::Pointer base{};
      std::size_t size = 0;
      USMM_TRY(Check(api, api.address_range, &base, &size, gpu_.ToPointer(address)));
      return Allocation{*kind, std::bit_cast<void*>(base), size};
    });
  }

 private:
  Gpu<Api>& gpu_;
};

}  // namespace usmm::internal

#endif  // USMM_BACKENDS_COMMON_INTEROP_H_
