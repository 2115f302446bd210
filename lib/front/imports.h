// The blocks imported from other processes, and the allocations that they lie in. Many lie in one,
// which some drivers refuse to open twice.
#ifndef USMM_LIB_FRONT_IMPORTS_H_
#define USMM_LIB_FRONT_IMPORTS_H_

#include <atomic>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>

#include "lib/base/mutex.h"
#include "lib/front/device_state.h"
#include "usmm/sharing.h"

namespace usmm::internal {

// Process-wide and thread-safe.
class Imports {
 public:
  static Imports& Get();

  Result<void*> Open(const std::shared_ptr<DeviceState>& device, const ExportedBlock& block);
  // False if no import starts there. Its allocation stays open for the work queued so far. It never
  // throws.
  bool Close(Address address);

  // Closes the allocations that no block and no work uses. A GPU's driver may wait for the device
  // to close one, so it is asked only if it is the caller's and `may_wait`. It never throws.
  void Upkeep(const DeviceStreams* caller, bool may_wait);
  // Forgets the imports of devices that have been reset.
  void DropReset();

 private:
  struct Allocation {
    std::shared_ptr<DeviceState> device;
    void* base = nullptr;
    std::size_t blocks = 0;
    // What it waits for once it has no block. Empty if the heap failed, until the next upkeep.
    std::optional<Points> work = Points();
  };
  using ByDeviceAndHandle = std::map<std::tuple<std::string, IpcHandle>, Allocation, std::less<>>;

  // Whether the allocation, which has no block, is closed afterwards.
  static bool TryClose(Allocation& allocation);

  Mutex mutex_;
  ByDeviceAndHandle open_;
  std::atomic<bool> any_unused_ = false;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_FRONT_IMPORTS_H_
