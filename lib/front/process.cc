#include "lib/front/process.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdlib>
#include <functional>
#include <iterator>
#include <new>
#include <utility>

#include "lib/base/at_load.h"
#include "lib/base/host_heap.h"
#include "lib/base/process_flags.h"
#include "lib/front/fill.h"
#include "lib/front/imports.h"
#include "lib/front/pool_state.h"

namespace usmm::internal {

Process& Process::Get() {
  static Process& process = *new Process;
  return process;
}

Process::Process() {
  AddForkHooks({.in_child = [] { Get().AfterForkInChild(); }});
}

void Process::AfterForkInChild() {
  ++g_forks;
  if (!drivers_.empty()) Set(ProcessFlag::kForked);
  for (const std::shared_ptr<PoolState>& pool : pools_) pool->AfterForkInChild();
}

void Process::WatchDriver(const void* driver) {
  std::unique_lock lock(mutex_);
  if (std::find(drivers_.begin(), drivers_.end(), driver) != drivers_.end()) return;
  drivers_.push_back(driver);
  lock.unlock();
  (void)std::atexit([] { Set(ProcessFlag::kExiting); });
}

void Process::Abandon(std::shared_ptr<void> object) {
  const Lock lock(mutex_);
  if (IfHeapAllows([&] { abandoned_.push_back(object); })) return;
  // A reference whose destructor never runs.
  alignas(std::shared_ptr<void>) std::array<std::byte, sizeof object> place;
  new (place.data()) std::shared_ptr<void>(std::move(object));
}

void Process::Add(std::shared_ptr<PoolState> pool) {
  const Lock lock(mutex_);
  pools_.push_back(std::move(pool));
}

void Process::Remove(const PoolState& pool) {
  const Lock lock(mutex_);
  std::erase_if(pools_, [&](const auto& listed) { return listed.get() == &pool; });
}

std::vector<std::shared_ptr<PoolState>> Process::Pools(const DeviceStreams* caller) {
  std::vector<std::shared_ptr<PoolState>> pools;
  const Lock lock(mutex_);
  pools.reserve(pools_.size());
  std::copy_if(pools_.begin(), pools_.end(), std::back_inserter(pools),
               [&](const auto& pool) { return pool->device().streams().IsOpenTo(caller); });
  return pools;
}

std::vector<std::shared_ptr<PoolState>> Process::PoolsOn(const DeviceStreams& device) {
  std::vector<std::shared_ptr<PoolState>> pools = Pools(&device);
  std::erase_if(pools,
                [&](const auto& pool) { return !pool->device().streams().IsSameDevice(device); });
  return pools;
}

void Process::RequestUpkeep() {
  const Lock lock(mutex_);
  upkeep_needed_ = true;
}

// Only upkeep would miss them: an open pool finishes its own when it needs the memory.
void Process::FinishParkedFrees(const DeviceStreams& caller) {
  if (!upkeep_needed_) return;
  for (const std::shared_ptr<PoolState>& pool : Pools(&caller)) {
    if (!pool->IsGone()) pool->FinishParkedFrees();
  }
}

void Process::DropResetMemory() {
  Imports::Get().DropReset();
  for (const std::shared_ptr<PoolState>& pool : Pools(nullptr)) {
    Backend& backend = pool->device().backend();
    if (IsGone(backend) || !backend.WasReset()) continue;
    any_reset_ = true;
    pool->DropEverything();
  }
}

void Process::Upkeep(const DeviceStreams* caller, bool idle) {
  Imports::Get().Upkeep(caller, idle);
  DropFinishedTiles();
  if (!upkeep_needed_) return;
  IfHeapAllows([&] {
    for (const std::shared_ptr<PoolState>& pool : Pools(caller)) {
      pool->Upkeep(idle && pool->device().streams().IsSameDevice(*caller));
    }
  });
  const Lock lock(mutex_);
  upkeep_needed_ = std::any_of(pools_.begin(), pools_.end(), std::mem_fn(&PoolState::needs_upkeep));
}

USMM_CREATE_AT_LOAD(Process::Get());

}  // namespace usmm::internal
