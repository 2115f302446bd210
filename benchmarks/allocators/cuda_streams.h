// What every peer on CUDA needs: the primary context, and streams like those that usmm creates.
#ifndef USMM_BENCHMARKS_ALLOCATORS_CUDA_STREAMS_H_
#define USMM_BENCHMARKS_ALLOCATORS_CUDA_STREAMS_H_

#include <cuda.h>

#include <cstddef>
#include <stdexcept>
#include <string>
#include <vector>

#include "benchmarks/harness/player.h"

namespace usmm::bench {

inline void Check(CUresult result) {
  if (result == CUDA_SUCCESS) [[likely]]
    return;
  const char* name = "an unknown CUDA error";
  cuGetErrorName(result, &name);
  throw std::runtime_error(name);
}

// Peers run on device 0; CUDA_VISIBLE_DEVICES chooses the card.
inline CUcontext EnterContext() {
  static const CUcontext context = [] {
    CUcontext primary = nullptr;
    Check(cuInit(0));
    Check(cuDevicePrimaryCtxRetain(&primary, 0));
    return primary;
  }();
  Check(cuCtxSetCurrent(context));
  return context;
}

inline std::size_t FreeDeviceBytes() {
  std::size_t free = 0;
  std::size_t total = 0;
  Check(cuMemGetInfo(&free, &total));
  return free;
}

// The base of those allocators.
class CudaStreams {
 public:
  explicit CudaStreams(const Setup& setup) : streams_(setup.streams) {
    EnterContext();
    for (CUstream& stream : streams_) Check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    if (setup.job.pattern == "other-stream") Check(cuEventCreate(&order_, CU_EVENT_DISABLE_TIMING));
  }
  CudaStreams(const CudaStreams&) = delete;
  CudaStreams& operator=(const CudaStreams&) = delete;
  ~CudaStreams() {
    for (CUstream stream : streams_) cuStreamDestroy(stream);
    if (order_ != nullptr) cuEventDestroy(order_);
  }

  static void Synchronize() {
    EnterContext();
    Check(cuCtxSynchronize());
  }

 protected:
  CUstream stream(std::size_t number) const { return streams_[number]; }

  // The peers leave it to their caller to order a free after an allocation on another stream.
  CUstream StreamForFree(std::size_t number) const {
    if (order_ != nullptr) {
      Check(cuEventRecord(order_, streams_[0]));
      Check(cuStreamWaitEvent(streams_[number], order_, 0));
    }
    return streams_[number];
  }

 private:
  CUevent order_ = nullptr;
  std::vector<CUstream> streams_;
};

}  // namespace usmm::bench

#endif  // USMM_BENCHMARKS_ALLOCATORS_CUDA_STREAMS_H_
