// The backends built into the library.
#ifndef USMM_BACKENDS_BACKENDS_H_
#define USMM_BACKENDS_BACKENDS_H_

#include <cstddef>
#include <memory>
#include <span>

#include "usmm/backend.h"

namespace usmm::internal {

struct BackendRequest {
  int ordinal = 0;                  // Below the count of devices.
  NativeContext context = nullptr;  // The caller's, or null for the primary one.
  std::size_t host_memory_size = 0;
};

struct BackendFactory {
  const char* name;  // The part of a device's id before the colon.
  // Loads the driver. At least 1, or kUnavailable with the reason.
  Result<int> (*count_devices)();
  // Creates no context: that waits for the first call that needs one.
  Result<std::unique_ptr<Backend>> (*open)(const BackendRequest& request);
};

// The most preferred first. A backend that was left out of the build has no devices.
std::span<const BackendFactory> BuiltInBackends();

extern const BackendFactory kCpuBackend;
extern const BackendFactory kCudaBackend;
extern const BackendFactory kHipBackend;

}  // namespace usmm::internal

#endif  // USMM_BACKENDS_BACKENDS_H_
