#include "lib/front/process.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "lib/base/detours.h"
#include "lib/front/pool_state.h"

namespace usmm::internal {
namespace {

template <typename T>
using Held = absl::InlinedVector<std::shared_ptr<T>, 4>;

// The caller declares `held` before its lock, since dropping a last reference calls the driver.
template <typename T>
void HoldLiving(std::vector<std::weak_ptr<T>>& list, Held<T>& held) {
  std::erase_if(list, [&](const std::weak_ptr<T>& weak) {
    std::shared_ptr<T> strong = weak.lock();
    if (strong == nullptr) return true;
    held.push_back(std::move(strong));
    return false;
  });
}

}  // namespace

Process& Process::Get() {
  static Process& process = *new Process;
  return process;
}

void Process::WatchDriver(const void* driver) {
  std::unique_lock lock(mutex_);
  if (std::find(drivers_.begin(), drivers_.end(), driver) != drivers_.end()) return;
  drivers_.push_back(driver);
  lock.unlock();
  (void)std::atexit([] { Set(Detour::kExiting); });
  AddForkHooks({.in_child = [] { Set(Detour::kForked); }});
}

void Process::Abandon(Backend* backend) {
  const Lock lock(mutex_);
  abandoned_.push_back(backend);
}

void Process::Add(const std::shared_ptr<DeviceStreams>& device) {
  const Lock lock(mutex_);
  std::erase_if(devices_, [](const auto& weak) { return weak.expired(); });
  devices_.push_back(device);
}

void Process::MarkAllWork(Points& points) {
  Held<DeviceStreams> devices;
  {
    const Lock lock(mutex_);
    HoldLiving(devices_, devices);
  }
  for (const std::shared_ptr<DeviceStreams>& device : devices) {
    if (!IsGone(device->backend())) device->MarkAllWork(points);
  }
}

std::shared_ptr<OpenDevice> Process::Share(absl::FunctionRef<bool(const OpenDevice&)> matches,
                                           std::shared_ptr<OpenDevice> fresh) {
  Held<OpenDevice> open;
  const Lock lock(mutex_);
  HoldLiving(open_devices_, open);
  for (const std::shared_ptr<OpenDevice>& device : open) {
    if (matches(*device)) return device;
  }
  if (fresh != nullptr) open_devices_.push_back(fresh);
  return fresh;
}

void Process::Add(std::shared_ptr<PoolState> pool) {
  const Lock lock(mutex_);
  pools_.push_back(std::move(pool));
}

void Process::Remove(const PoolState& pool) {
  const Lock lock(mutex_);
  std::erase_if(pools_, [&](const auto& listed) { return listed.get() == &pool; });
}

std::vector<std::shared_ptr<PoolState>> Process::Pools() {
  const Lock lock(mutex_);
  return pools_;
}

std::vector<std::shared_ptr<PoolState>> Process::PoolsOn(const DeviceStreams& device) {
  std::vector<std::shared_ptr<PoolState>> pools = Pools();
  std::erase_if(pools,
                [&](const auto& pool) { return !pool->device().streams().IsSameDevice(device); });
  return pools;
}

void Process::RequestUpkeep() {
  const Lock lock(mutex_);
  upkeep_needed_ = true;
}

void Process::Upkeep() {
  if (!upkeep_needed_) return;
  for (const std::shared_ptr<PoolState>& pool : Pools()) pool->Upkeep();
  const Lock lock(mutex_);
  upkeep_needed_ = std::any_of(pools_.begin(), pools_.end(), std::mem_fn(&PoolState::needs_upkeep));
}

}  // namespace usmm::internal
