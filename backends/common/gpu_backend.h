// A CUDA or HIP device as a Backend: plain allocations, and the other interfaces put together.
#ifndef USMM_BACKENDS_COMMON_GPU_BACKEND_H_
#define USMM_BACKENDS_COMMON_GPU_BACKEND_H_

#include <array>
#include <bit>
#include <cstddef>
#include <memory>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "backends/backends.h"
#include "backends/common/captures.h"
#include "backends/common/gpu.h"
#include "backends/common/interop.h"
#include "backends/common/pinned_memory.h"
#include "backends/common/streams.h"
#include "backends/common/transfers.h"

namespace usmm::internal {

template <typename Api>
Result<int> CountGpus() {
  const Result<Api> api = Api::Load();
  if (!api) return Unavailable(api.error());
  int count = 0;
  const Result<void> counted = Check(*api, api->device_count, &count);
  if (!counted) return Unavailable(counted.error());
  if (count < 1) return Error(ErrorCode::kUnavailable, "the driver finds no device");
  return count;
}

template <typename Api, typename VendorStreams = GpuStreams<Api>>
class GpuBackend final : public Backend, public GpuOwner<Api> {
 public:
  // Asks only questions that need no context.
  static Result<std::unique_ptr<GpuBackend>> Open(const BackendRequest& request) {
    USMM_ASSIGN(Api api, Api::Load());
    USMM_ASSIGN(DeviceInfo info, QueryInfo(api, request));
    TransferLimits limits;
    USMM_ASSIGN(limits.max_pitch, QueryAttribute(api, Api::kMaxPitch, request.ordinal));
    // Both need a device that can fault pages in.
    limits.takes_hints = info.abilities.oversubscription;
    auto backend = std::make_unique<GpuBackend>(std::move(api), request, std::move(info), limits);
    if (request.context != nullptr) USMM_TRY(backend->gpu_.context.AdoptCallers());
    return backend;
  }

  GpuBackend(Api api, const BackendRequest& request, DeviceInfo info, TransferLimits limits)
      : GpuOwner<Api>(std::move(api), request.ordinal, request.context),
        info_(std::move(info)),
        transfers_(gpu_, captures_, limits) {}

  // The vendor's own code adds the interfaces that depend on its headers.
  Gpu<Api>& gpu() { return gpu_; }
  GpuPinnedMemory<Api>& pinned_memory() { return pinned_; }
  void set_page_mapper(std::unique_ptr<PageMapper> pages) { pages_ = std::move(pages); }
  void set_driver_pools(std::unique_ptr<DriverPools> pools) { pools_ = std::move(pools); }
  void set_checker(std::unique_ptr<MemoryChecker> checker) { checker_ = std::move(checker); }
  void set_device_fences(std::unique_ptr<DeviceFences> fences) { fences_ = std::move(fences); }

  DeviceInfo Describe() override { return info_; }

  const void* family() const override { return &kFamily; }

  Result<void> CheckDriverCap() override { return gpu_.api.CheckPoolCap(); }

  Result<void*> Allocate(Kind kind, std::size_t bytes) override {
    const Api& api = gpu_.api;
    if (kind == Kind::kHost) return pinned_.Allocate(bytes);
    typename Api::Pointer base{};
    USMM_TRY(kind == Kind::kDevice
                 ? gpu_.Call(api.allocate_device, &base, bytes)
                 : gpu_.Call(api.allocate_managed, &base, bytes, Api::kAttachGlobal));
    return std::bit_cast<void*>(base);
  }

  Result<void> Free(Kind kind, void* base, std::size_t /*bytes*/) override {
    const Api& api = gpu_.api;
    if (kind == Kind::kHost) return pinned_.Free(base);
    const Resource memory = kind == Kind::kDevice ? Resource::kDeviceMemory : Resource::kHostMemory;
    return ToResult(api, gpu_.GiveBack(memory, api.free_device, gpu_.ToPointer(base)));
  }

  Result<std::size_t> FreeBytes() override {
    std::size_t free = 0;
    std::size_t total = 0;
    USMM_TRY(gpu_.Call(gpu_.api.memory_info, &free, &total));
    return free;
  }

  Streams& streams() override { return streams_; }
  Transfers& transfers() override { return transfers_; }

  PageMapper* page_mapper(Kind kind) override {
    return kind == Kind::kDevice ? pages_.get() : nullptr;
  }
  DriverPools* driver_pools() override { return pools_.get(); }
  Captures* captures() override { return IfSupported(captures_); }
  Sharing* sharing(Kind kind) override {
    return kind == Kind::kDevice ? IfSupported(sharing_) : nullptr;
  }
  Peers* peers() override { return IfSupported(peers_); }
  ForeignMemory* foreign_memory() override { return IfSupported(foreign_memory_); }
  MemoryChecker* checker() override { return checker_.get(); }
  DeviceFences* device_fences() override { return fences_.get(); }

  bool WasReset() override { return gpu_.context.WasReset(); }
  bool borrows_context() const override { return !gpu_.context.is_primary(); }
  void ReturnContext(const Result<bool>& finished) override { gpu_.context.Return(finished); }
  bool work_is_lost() const override { return gpu_.context.work_is_lost(); }

 private:
  using GpuOwner<Api>::gpu_;

  static constexpr char kFamily = 0;

  template <typename Part>
  static Part* IfSupported(Part& part) {
    return part.supported() ? &part : nullptr;
  }

  static Result<DeviceInfo> QueryInfo(const Api& api, const BackendRequest& request) {
    const int ordinal = request.ordinal;
    DeviceInfo info;
    info.id = absl::StrCat(Api::kName, ":", ordinal);
    info.driver = api.Describe();

    std::array<char, 256> name{};
    USMM_TRY(Check(api, api.device_name, name.data(), int{name.size() - 1}, ordinal));
    info.name = name.data();

    USMM_TRY(Check(api, api.device_memory, &info.global_mem_size, ordinal));
    info.max_alloc_size.host = request.host_memory_size;
    info.max_alloc_size.device = info.global_mem_size;
    USMM_ASSIGN(const bool managed, QueryAttribute(api, Api::kManaged, ordinal));
    if (managed && api.allocate_managed) {
      info.max_alloc_size.shared = info.global_mem_size;
      USMM_ASSIGN(info.abilities.oversubscription,
                  QueryAttribute(api, Api::kConcurrentManaged, ordinal));
    }

    // A device with nothing to opt in to may report 0.
    USMM_ASSIGN(info.local_mem_size, api.OptInLocalMemory(ordinal));
    if (info.local_mem_size == 0) {
      USMM_ASSIGN(info.local_mem_size, QueryAttribute(api, Api::kLocalMemory, ordinal));
    }
    return info;
  }

  const DeviceInfo info_;
  GpuPinnedMemory<Api> pinned_{gpu_};
  GpuCaptures<Api> captures_{gpu_};
  VendorStreams streams_{gpu_, captures_};
  GpuTransfers<Api> transfers_;
  GpuSharing<Api> sharing_{gpu_, *this};
  GpuPeers<Api> peers_{gpu_};
  GpuForeignMemory<Api> foreign_memory_{gpu_};
  std::unique_ptr<PageMapper> pages_;
  std::unique_ptr<DriverPools> pools_;
  std::unique_ptr<MemoryChecker> checker_;
  std::unique_ptr<DeviceFences> fences_;
};

}  // namespace usmm::internal

#endif  // USMM_BACKENDS_COMMON_GPU_BACKEND_H_
