// What differs between HIP's two platforms. On AMD's, HIP is a library that is loaded at run time.
// On NVIDIA's, it is inline wrappers around CUDA, which lets this backend be tested on such a card.
#ifndef USMM_BACKENDS_HIP_PLATFORM_H_
#define USMM_BACKENDS_HIP_PLATFORM_H_

#include <hip/hip_runtime_api.h>

#include <bit>
#include <type_traits>

#ifdef __HIP_PLATFORM_NVIDIA__

namespace usmm::internal::hip {

inline constexpr bool kOnNvidia = true;
using NativeUserObject = hipUserObject_t;

// The headers give these wrappers to nvcc only.
#define USMM_HIP_FORWARD(name) \
  hipError_t hip##name(auto... args) { return hipCUDAErrorTohipError(cuda##name(args...)); }
USMM_HIP_FORWARD(GraphRetainUserObject)
USMM_HIP_FORWARD(LaunchHostFunc)
USMM_HIP_FORWARD(StreamGetCaptureInfo)
USMM_HIP_FORWARD(StreamGetCaptureInfo_v2)
USMM_HIP_FORWARD(StreamIsCapturing)
USMM_HIP_FORWARD(ThreadExchangeStreamCaptureMode)
USMM_HIP_FORWARD(UserObjectCreate)
USMM_HIP_FORWARD(UserObjectRelease)
#undef USMM_HIP_FORWARD

// An address, for wrappers that take a pointer and for those that take an integer.
template <typename Pointer, typename Integer>
struct Address {
  operator Pointer() const { return value; }
  operator Integer() const { return std::bit_cast<Integer>(value); }
  Pointer value;
};

template <typename T>
auto Adapt(T argument) {
  if constexpr (std::is_same_v<T, void*>) {
    return Address<void*, hipDeviceptr_t>{argument};
  } else if constexpr (std::is_same_v<T, void**>) {
    return Address<void**, hipDeviceptr_t*>{argument};
  } else {
    return argument;
  }
}

}  // namespace usmm::internal::hip

#define USMM_HIP_REQUIRED(name) {[](auto... args) { return name(Adapt(args)...); }, #name}
#define USMM_HIP_OPTIONAL(name) USMM_HIP_REQUIRED(name)

#else

struct hipUserObject;  // The headers have it from ROCm 5.3.

namespace usmm::internal::hip {

inline constexpr bool kOnNvidia = false;
using NativeUserObject = hipUserObject*;

}  // namespace usmm::internal::hip

// `#` does not expand macros, so a header's redirection to a newer ABI cannot change the symbol.
#define USMM_HIP_REQUIRED(name) library_.Require(#name)
#define USMM_HIP_OPTIONAL(name) library_.Find(#name)

#endif

#endif  // USMM_BACKENDS_HIP_PLATFORM_H_
