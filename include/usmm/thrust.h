// Thrust's containers and algorithms on usmm's memory. Compile with nvcc.
//
//   thrust::device_vector<int, usmm::ThrustAllocator<int>> keys(count);
//   thrust::sort(usmm::ThrustPolicy(stream), keys.begin(), keys.end());
//
// A refused request throws BadAlloc.
#ifndef USMM_THRUST_H_
#define USMM_THRUST_H_

#include <cuda_runtime_api.h>
#include <thrust/device_malloc_allocator.h>
#include <thrust/device_ptr.h>
#include <thrust/system/cuda/error.h>
#include <thrust/system/cuda/execution_policy.h>
#include <thrust/system_error.h>

#include <cstddef>
#include <type_traits>

#include "usmm/adapter.h"

namespace usmm {

// The CUDA runtime's current device.
inline const Device& CurrentCudaDevice() {
  int ordinal = 0;
  if (const cudaError_t error = cudaGetDevice(&ordinal); error != cudaSuccess) {
    throw thrust::system_error(error, thrust::cuda_category(), "cudaGetDevice");
  }
  return CudaDevice(ordinal);
}

// For containers. It takes no stream on purpose: a container fills and copies itself on the default
// stream, which would race with the last user of a block that is ordered by any other.
template <typename T>
class ThrustAllocator : public thrust::device_malloc_allocator<T> {
 public:
  using pointer = thrust::device_ptr<T>;
  using propagate_on_container_move_assignment = std::true_type;
  using propagate_on_container_swap = std::true_type;
  using is_always_equal = std::false_type;
  template <typename U>
  struct rebind {
    using other = ThrustAllocator<U>;
  };

  ThrustAllocator() : ThrustAllocator(CurrentCudaDevice().pool(Kind::kDevice)) {}
  ThrustAllocator(const Pool& pool) : source_(pool) {}
  template <typename U>
  ThrustAllocator(const ThrustAllocator<U>& other) : source_(other.pool()) {}

  pointer allocate(std::size_t count) const {
    return pointer(static_cast<T*>(source_.Allocate(count, sizeof(T), alignof(T))));
  }
  void deallocate(pointer block, std::size_t /*count*/) const noexcept {
    source_.Free(block.get());
  }

  const Pool& pool() const { return source_.pool(); }

  bool operator==(const ThrustAllocator& other) const { return source_ == other.source_; }
  bool operator!=(const ThrustAllocator& other) const { return !(*this == other); }

 private:
  internal::Source source_;
};

// The temporary storage of an algorithm that runs on `stream`. Like a StreamRef, it owns nothing.
class ThrustScratch {
 public:
  using value_type = char;

  ThrustScratch(const Pool& pool, StreamRef stream) : pool_(&pool), stream_(stream) {}

  char* allocate(std::size_t bytes) const {
    if (bytes == 0) return nullptr;
    return static_cast<char*>(internal::BlockOrThrow(pool_->AllocateAsync(bytes, stream_)));
  }
  void deallocate(char* block, std::size_t /*bytes*/) const noexcept {
    static_cast<void>(FreeAsync(block, stream_));
  }

 private:
  const Pool* pool_;
  StreamRef stream_;
};

// thrust::cuda::par.on(stream), with its temporary storage in the order of that stream. The policy
// must not outlive its arguments.
inline auto ThrustPolicy(const Pool& pool, const Stream& stream) {
  return thrust::cuda::par(ThrustScratch(pool, stream))
      .on(static_cast<cudaStream_t>(stream.native()));
}

// The same for a CUDA stream, from the current device's default pool.
inline auto ThrustPolicy(cudaStream_t stream = nullptr) {
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
  // To usmm, which was compiled without this option, handle 0 is the legacy stream.
  if (stream == nullptr) stream = cudaStreamPerThread;
#endif
  const Device& device = CurrentCudaDevice();
  return thrust::cuda::par(ThrustScratch(device.pool(Kind::kDevice), device.Borrow(stream)))
      .on(stream);
}

}  // namespace usmm

#endif  // USMM_THRUST_H_
