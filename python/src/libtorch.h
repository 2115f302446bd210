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
using Deleter = void (*)(void* block);

// The layout of c10::cuda::CUDAStream.
struct TorchStream {
  std::int8_t device_type;
  DeviceIndex device;
  std::int64_t id;
};

inline constexpr std::int8_t kCudaDeviceType = 1;

// The layout of c10::DataPtr.
struct DataPtr {
  void* data;
  std::unique_ptr<void, Deleter> context;
  std::int8_t device_type;
  DeviceIndex device;
};

class LibTorch {
 public:
  // The allocator's virtual functions that the hook replaces. Each takes `this` first.
  struct Overrides {
    DataPtr (*allocate)(void*, std::size_t bytes);
    void* (*raw_alloc)(void*, std::size_t bytes);
    void* (*raw_alloc_with_stream)(void*, std::size_t bytes, void* stream);
    void (*raw_delete)(void*, void* block);
    Deleter (*raw_deleter)(void*);
    void (*cache_info)(void*, DeviceIndex, std::size_t* largest_block);
    void (*record_stream)(void*, const DataPtr&, TorchStream);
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

  DeviceIndex CurrentDevice() const { return current_device_(); }
  // By default, that of the current device.
  TorchStream CurrentStream(int device = -1) const {
    return current_stream_(static_cast<DeviceIndex>(device));
  }
  void* Handle(const TorchStream& stream) const { return handle_(&stream); }
  // The id of a torch.cuda.ExternalStream is its handle. All others live as long as the process.
  bool IsExternal(const TorchStream& stream) const {
    return stream.id != 0 && stream.id == reinterpret_cast<std::intptr_t>(Handle(stream));
  }

  int (*cuda_memcpy_async)(void*, const void*, std::size_t, int kind, void* stream);
  int (*cuda_memcpy_peer_async)(void*, int, const void*, int, std::size_t, void* stream);

 private:
  using Backtrace = std::shared_ptr<void>;

  DeviceIndex (*current_device_)();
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
