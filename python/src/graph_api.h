// The few calls that the PyTorch hook makes to the CUDA driver itself. usmm has loaded it by then.
#ifndef USMM_PYTHON_SRC_GRAPH_API_H_
#define USMM_PYTHON_SRC_GRAPH_API_H_

#include <cstddef>
#include <cstdint>

#include "usmm/export.h"

namespace usmm::python {

// Each returns a CUresult. One that the driver lacks returns CUDA_ERROR_NOT_SUPPORTED.
struct USMM_API CudaDriver {
  static constexpr int kSuccess = 0;

  // Call it only after a CUDA device was opened. Tests fill in what their driver lacks.
  static CudaDriver& Get() noexcept;

  int (*exchange_capture_mode)(int* mode);
  int (*capture_info)(void* stream, int* status, std::uint64_t* id, void** graph,
                      const void** dependencies, std::size_t* dependency_count);
  int (*graph_clone)(void** clone, void* graph);
  int (*graph_destroy)(void* graph);
  int (*user_object_create)(void** object, void* data, void (*destroy)(void*), unsigned references,
                            unsigned flags);
  int (*user_object_release)(void* object, unsigned references);
  int (*graph_retain)(void* graph, void* object, unsigned references, unsigned flags);
};

// While it lives, this thread's calls do not break a graph capture by merely being made.
class RelaxedCaptureMode {
 public:
  explicit RelaxedCaptureMode(const CudaDriver& driver)
      : driver_(driver), exchanged_(driver.exchange_capture_mode(&mode_) == CudaDriver::kSuccess) {}
  RelaxedCaptureMode(const RelaxedCaptureMode&) = delete;
  RelaxedCaptureMode& operator=(const RelaxedCaptureMode&) = delete;
  ~RelaxedCaptureMode() {
    if (exchanged_) driver_.exchange_capture_mode(&mode_);
  }

 private:
  const CudaDriver& driver_;
  int mode_ = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED, and then the mode to restore.
  const bool exchanged_;
};

}  // namespace usmm::python

#endif  // USMM_PYTHON_SRC_GRAPH_API_H_
