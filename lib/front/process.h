// What there is one of in a process: the lists of devices and pools, and the watch for fork and
// exit. It is never destroyed, so handles in statics and thread-locals can go in any order.
#ifndef USMM_LIB_FRONT_PROCESS_H_
#define USMM_LIB_FRONT_PROCESS_H_

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "lib/base/mutex.h"
#include "lib/base/weak_list.h"
#include "lib/streams/device_streams.h"

namespace usmm::internal {

class PoolState;
struct OpenDevice;

// Thread-safe. No driver call is made under its mutex.
class Process {
 public:
  static Process& Get();

  // Call once a driver is initialised. Exit handlers run in reverse, so usmm's then runs before the
  // driver's own, and stops all later calls to it.
  void WatchDriver(const void* driver);
  // Keeps an object that must never be destroyed, where a leak checker can see it. It never throws.
  void Abandon(std::shared_ptr<void> object);
  // In a pointer that owns nothing, since making one that does could fail.
  void Abandon(void* object) { Abandon({std::shared_ptr<void>(), object}); }

  // Grouped by DeviceOptions::context.
  WeakList<OpenDevice>& open_devices() { return open_devices_; }

  // The process owns a pool until it is closed and empty.
  void Add(const std::shared_ptr<PoolState>& pool);
  // The caller holds a reference.
  void Remove(const PoolState& pool);
  // Those that are open to `caller`, as in DeviceStreams::IsOpenTo.
  std::vector<std::shared_ptr<PoolState>> Pools(const DeviceStreams* caller);
  std::vector<std::shared_ptr<PoolState>> PoolsOn(const DeviceStreams& device);

  // Applies release thresholds, gives back the memory of closed pools, and closes imports. `caller`
  // is the device that the present call is about, or null, and is `idle` if it has just been waited
  // for. It never throws, and blocks only for a pool that is closing in a context of the caller's.
  void Upkeep(const DeviceStreams* caller, bool idle = false);
  // Call after a pool has begun to need that. It never throws.
  void RequestUpkeep(const PoolState& pool);
  // Before a wait for a device, so that the wait covers them too.
  void FinishParkedFrees(const DeviceStreams& caller);
  // Lets go of all that pools and imports held on devices that have been reset, whose addresses the
  // driver will hand out again.
  void DropResetMemory();
  // Whether that has ever found one.
  static bool any_reset() { return any_reset_; }

 private:
  Process();

  // Runs while the forking thread holds mutex_.
  void AfterForkInChild() USMM_UNCHECKED_LOCKING;
  std::vector<std::shared_ptr<PoolState>> PoolsInUpkeep(const DeviceStreams* caller);

  WeakList<OpenDevice> open_devices_;
  Mutex mutex_;
  std::vector<const void*> drivers_ USMM_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<void>> abandoned_ USMM_GUARDED_BY(mutex_);
  // By serial. Each pool is in one of the two, so that upkeep need not look at them all.
  std::map<std::uint64_t, std::shared_ptr<PoolState>> pools_ USMM_GUARDED_BY(mutex_);
  std::map<std::uint64_t, std::shared_ptr<PoolState>> in_upkeep_ USMM_GUARDED_BY(mutex_);
  Relaxed<bool> upkeep_needed_ = false;
  static inline constinit Relaxed<bool> any_reset_ = false;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_FRONT_PROCESS_H_
