// What the hook needs from PyTorch beyond the pluggable allocator's callbacks.
//
// One wheel has to build without PyTorch and serve many of its versions, so nothing here includes
// its headers. Functions are found at run time by their mangled names, which spell out their
// parameters: one that has changed is not found, and so is never called wrongly.
#ifndef USMM_PYTHON_SRC_LIBTORCH_H_
#define USMM_PYTHON_SRC_LIBTORCH_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <typeinfo>
#include <vector>

namespace usmm::python {

using DeviceIndex = std::int8_t;

// The layout of c10::cuda::CUDAStream.
struct TorchStream {
  std::int8_t device_type;
  DeviceIndex device;
  std::int64_t id;
};

class LibTorch {
 public:
  // Virtual functions of the allocator that no callback reaches. Each takes `this` first.
  struct Overrides {
    void (*cache_info)(void*, DeviceIndex, std::size_t* largest_block);
    // A c10::DataPtr starts with its address.
    void (*record_stream)(void*, void* const& data_ptr, TorchStream);
    void (*enable_peer_access)(void*, DeviceIndex, DeviceIndex owner);
    int (*memcpy_async)(void*, void* to, int to_device, const void* from, int from_device,
                        std::size_t bytes, void* stream, bool peer_access);
  };

  // Throws std::runtime_error if PyTorch for CUDA is not loaded, or lacks a symbol.
  explicit LibTorch(const Overrides& overrides);

  // Gives PyTorch's current allocator, a CUDAPluggableAllocator, the overrides: what deriving a
  // class from it would do. Its own vtable is copied and left as it is.
  void Subclass() const;

  // c10::OutOfMemoryError, which Python sees as torch.OutOfMemoryError, and on which cuDNN's
  // callers fall back to a smaller workspace.
  [[noreturn]] void ThrowOutOfMemory(const std::string& message) const;

  TorchStream CurrentStream(int device) const;
  void* Handle(const TorchStream& stream) const { return handle_(&stream); }
  // The id of a torch.cuda.ExternalStream is its handle. All others live as long as the process.
  bool IsExternal(const TorchStream& stream) const {
    return stream.id != 0 && stream.id == reinterpret_cast<std::intptr_t>(Handle(stream));
  }

  int (*cuda_memcpy_async)(void*, const void*, std::size_t, int kind, void* stream);
  int (*cuda_memcpy_peer_async)(void*, int, const void*, int, std::size_t, void* stream);

 private:
  using Backtrace = std::shared_ptr<void>;

  TorchStream (*current_stream_)(DeviceIndex);
  void* (*handle_)(const TorchStream*);
  void (*construct_error_)(void*, std::string, Backtrace, const void* caller);
  std::type_info* out_of_memory_type_;
  void** current_allocator_;
  void (*set_allocator_)(std::int8_t device_type, void* allocator, std::uint8_t priority);
  std::vector<void*> vtable_;
};

}  // namespace usmm::python

#endif  // USMM_PYTHON_SRC_LIBTORCH_H_
