// Devices: the way into usmm. A device has limits, streams, and a default pool of each kind.
//
//   usmm::Result<usmm::Device> device = usmm::Device::Open();  // Or "cuda:1", "hip:0", "cpu".
//   usmm::Result<usmm::Stream> stream = device->CreateStream();
//   usmm::Result<void*> block = device->pool(usmm::Kind::kDevice).AllocateAsync(bytes, *stream);
//   usmm::Result<void> freed = usmm::FreeAsync(*block, *stream);
#ifndef USMM_DEVICE_H_
#define USMM_DEVICE_H_

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "usmm/export.h"
#include "usmm/graph_pool.h"
#include "usmm/pool.h"
#include "usmm/result.h"
#include "usmm/stream.h"
#include "usmm/types.h"

namespace usmm {

class Backend;

namespace internal {
struct OpenDevice;
}  // namespace internal

struct DeviceOptions {
  // These lower the device's limits, as USMM_MAX_ALLOC_SIZE and USMM_MAX_LOCAL_MEM_SIZE do. The
  // lowest value holds.
  std::size_t max_alloc_size = kUnlimited;
  std::size_t max_local_mem_size = kUnlimited;
  // The host's memory, in place of what the system and its cgroups report. 0 means detect it.
  std::size_t host_memory_size = 0;
  // Lets shared memory exceed the device's own, up to the host's. An error where unsupported.
  bool oversubscribe_shared = false;
  // The caller's context to work in. Null means the device's primary context. Any other must
  // outlive the Device with its pools, streams and blocks, and usmm never uses it after them. So
  // the last of them waits, within the wait limit, for work that memory may still depend on.
  NativeContext context = nullptr;
};

struct MemoryInfo {
  std::size_t total_bytes = 0;
  std::size_t free_bytes = 0;         // As the driver reports it.
  std::size_t reclaimable_bytes = 0;  // Held by its pools of device memory, but in no live block.
};

// A handle: copies name the same device, and any thread may use them. Pools, streams and blocks may
// outlive it.
class USMM_API Device {
 public:
  // `id` is "cpu", "cuda:N" or "hip:N"; "cuda" and "hip" mean device 0. An empty id means
  // USMM_DEVICE, or else the first GPU, or else the CPU. While a Device is open, opening it with
  // the same options and settings gives the same one, so plug-ins share its pools.
  static Result<Device> Open(std::string_view id = {}, const DeviceOptions& options = {});

  // A device of your own; see usmm/backend.h.
  static Result<Device> FromBackend(std::unique_ptr<Backend> backend,
                                    const DeviceOptions& options = {});

  // There is no empty Device, so a move is a copy.
  Device(const Device&) = default;
  Device& operator=(const Device&) = default;
  ~Device() = default;

  // The limits in force, after options and settings.
  const DeviceInfo& info() const;
  Result<MemoryInfo> QueryMemory() const;
  // kOutOfLocalMemory if a kernel that needs `bytes` of local memory cannot run.
  Result<void> CheckLocalMemory(std::size_t bytes) const;

  // The default pool of a kind. It reserves nothing until it is used.
  const Pool& pool(Kind kind) const;
  Result<Pool> CreatePool(Kind kind, const PoolOptions& options = {}) const;
  // Puts the checks and statistics in front of the caller's pool of device memory, which must
  // outlive the Pool and its blocks.
  Result<Pool> AdoptPool(NativePool pool) const;
  // kUnsupported on a device with no graph capture.
  Result<GraphPool> CreateGraphPool() const;

  Result<Stream> CreateStream() const;
  // A stream that the caller's own scheduler runs. It orders allocations and frees, but cannot take
  // work such as copies.
  Result<Stream> CreateStream(StreamCallbacks callbacks) const;
  // The caller's stream, which must outlive every copy of the result. The per-thread handle gives
  // the calling thread's stream, for use on that thread only. No other thread can fence it, so it
  // orders blocks as a bare handle does.
  Result<Stream> AdoptStream(NativeStream stream) const;
  // The legacy default stream, handle 0. While a green context is current, it is that context's.
  const Stream& default_stream() const;
  // A handle that is only known to be valid during the call that it is passed to, as in a
  // framework's allocator hook. Each call has to identify the stream, which a Stream spares.
  StreamRef Borrow(NativeStream stream) const;

  // Waits for all work on the device, then applies the release thresholds of its pools. Refused
  // during a capture that usmm knows of, which the wait would break.
  Result<void> Synchronize() const;

  // Lets this device use the device memory of `owner`: all its pools, present and future blocks.
  Result<bool> CanAccessPeer(const Device& owner) const;
  Result<void> EnablePeerAccess(const Device& owner) const;
  Result<void> DisablePeerAccess(const Device& owner) const;
  // For a program that enables peer access through the driver, which covers neither mapped pages
  // nor a vendor's pools: opens those of this device to `reader` too. It creates no context.
  Result<void> OpenPoolsTo(const Device& reader) const;

  // Pins the caller's host memory. Until it is unregistered, queries and bounds checks treat it as
  // a host block with no pool.
  Result<void> RegisterHostMemory(void* address, std::size_t bytes) const;
  // As before freeing it, the work that uses the memory has to have finished.
  Result<void> UnregisterHostMemory(void* address) const;

  friend bool operator==(const Device& a, const Device& b) { return a.open_ == b.open_; }
  friend bool operator!=(const Device& a, const Device& b) { return !(a == b); }

 private:
  friend struct internal::Access;
  explicit Device(std::shared_ptr<internal::OpenDevice> open) : open_(std::move(open)) {}

  std::shared_ptr<internal::OpenDevice> open_;
};

struct DeviceList {
  struct Unavailable {
    std::string backend;  // "cuda", "hip"
    std::string reason;
  };
  std::vector<DeviceInfo> devices;  // The best first.
  std::vector<Unavailable> unavailable;
};

// Every device that Device::Open can open, and why a backend has none. It creates no context.
USMM_API Result<DeviceList> ListDevices();

// The library's version, such as "0.1.0".
USMM_API const char* Version();

}  // namespace usmm

#endif  // USMM_DEVICE_H_
