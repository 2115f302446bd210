// A CCCL memory resource, for whatever takes a cuda::mr::resource_ref.
//
//   usmm::CcclResource<usmm::Kind::kDevice> resource(usmm::CudaDevice(0));
//   void* block = resource.allocate(stream, bytes);
//   resource.deallocate(stream, block, bytes);
//
// It meets the resource concepts of CCCL 3.1 and later, and the earlier experimental ones. A
// request for no bytes gives null, and a refused one throws BadAlloc.
#ifndef USMM_CCCL_H_
#define USMM_CCCL_H_

#include <cuda/version>

#if CCCL_VERSION < 3002000 && !defined(LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE)
#define LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE
#endif

#include <cstddef>
#include <cuda/memory_resource>
#include <optional>
#include <type_traits>
#include <utility>

#include "usmm/adapter.h"

namespace usmm {

template <Kind kKind>
class CcclResource {
 public:
  explicit CcclResource(const Device& device) : CcclResource(device, device.pool(kKind)) {}

  // A cuda::stream_ref may dangle right after a call, so each free on one records a fence. Requests
  // on `usual_stream` need none. Throws Exception if `pool` is of another kind.
  CcclResource(const Device& device, const Pool& pool,
               std::optional<Stream> usual_stream = std::nullopt)
      : device_(device),
        source_(internal::RequireKind(pool, kKind)),
        usual_stream_(std::move(usual_stream)),
        usual_handle_(usual_stream_ ? usual_stream_->native() : nullptr) {}

  void* allocate(cuda::stream_ref stream, std::size_t bytes, std::size_t alignment = 0) const {
    if (bytes == 0) return nullptr;
    return internal::BlockOrThrow(pool().AllocateAsync(bytes, Resolve(stream.get()), alignment));
  }
  void deallocate(cuda::stream_ref stream, void* block, std::size_t /*bytes*/,
                  std::size_t /*alignment*/ = 0) const noexcept {
    static_cast<void>(internal::FreeInDestructor(block, pool(), Resolve(stream.get())));
  }

  void* allocate_sync(std::size_t bytes, std::size_t alignment = 0) const {
    return source_.Allocate(bytes, 1, alignment);
  }
  void deallocate_sync(void* block, std::size_t /*bytes*/,
                       std::size_t /*alignment*/ = 0) const noexcept {
    source_.Free(block);
  }

#if CCCL_VERSION < 3001000
  void* allocate(std::size_t bytes, std::size_t alignment = 0) const {
    return allocate_sync(bytes, alignment);
  }
  void deallocate(void* block, std::size_t bytes, std::size_t alignment = 0) const noexcept {
    deallocate_sync(block, bytes, alignment);
  }
  void* allocate_async(std::size_t bytes, std::size_t alignment, cuda::stream_ref stream) const {
    return allocate(stream, bytes, alignment);
  }
  void deallocate_async(void* block, std::size_t bytes, std::size_t alignment,
                        cuda::stream_ref stream) const noexcept {
    deallocate(stream, block, bytes, alignment);
  }
#endif

  const Pool& pool() const { return source_.pool(); }

  bool operator==(const CcclResource& other) const { return source_ == other.source_; }
  bool operator!=(const CcclResource& other) const { return !(*this == other); }

  friend constexpr void get_property(const CcclResource&, cuda::mr::device_accessible) noexcept {}
  template <typename Property,
            typename = std::enable_if_t<kKind != Kind::kDevice &&
                                        std::is_same_v<Property, cuda::mr::host_accessible>>>
  friend constexpr void get_property(const CcclResource&, Property) noexcept {}

 private:
  StreamRef Resolve(cudaStream_t handle) const {
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
    // To usmm, which was compiled without this option, handle 0 is the legacy stream.
    if (handle == nullptr) handle = cudaStreamPerThread;
#endif
    // The per-thread handle names `usual_stream` in one thread only.
    const bool usual =
        handle == usual_handle_ && handle != nullptr && handle != cudaStreamPerThread;
    return usual ? *usual_stream_ : device_.Borrow(handle);
  }

  Device device_;
  internal::Source source_;
  std::optional<Stream> usual_stream_;
  NativeStream usual_handle_;
};

}  // namespace usmm

#endif  // USMM_CCCL_H_
