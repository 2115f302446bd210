#include "lib/front/process.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <utility>

#include "lib/base/at_load.h"
#include "lib/base/detours.h"
#include "lib/front/pool_state.h"

namespace usmm::internal {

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

void Process::Abandon(std::shared_ptr<void> object) {
  const Lock lock(mutex_);
  abandoned_.push_back(std::move(object));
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

USMM_CREATE_AT_LOAD(Process::Get());

}  // namespace usmm::internal
