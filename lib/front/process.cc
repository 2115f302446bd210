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
namespace {

void AppendOpenTo(const DeviceStreams* caller,
                  const std::map<std::uint64_t, std::shared_ptr<PoolState>>& listed,
                  std::vector<std::shared_ptr<PoolState>>& pools) {
  for (const auto& [serial, pool] : listed) {
    if (pool->device().streams().IsOpenTo(caller)) pools.push_back(pool);
  }
}

}  // namespace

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
  for (const auto* pools : {&pools_, &in_upkeep_}) {
    for (const auto& [serial, pool] : *pools) pool->AfterForkInChild();
  }
}

void Process::WatchDriver(const void* driver) {
  {
    const Lock lock(mutex_);
    if (std::find(drivers_.begin(), drivers_.end(), driver) != drivers_.end()) return;
    drivers_.push_back(driver);
  }
  (void)std::atexit([] { Set(ProcessFlag::kExiting); });
}

void Process::Abandon(std::shared_ptr<void> object) {
  const Lock lock(mutex_);
  const auto keep = [&] {
    mutex_.AssumeHeld();
    abandoned_.push_back(object);
  };
  if (IfHeapAllows(keep)) return;
  // A reference whose destructor never runs.
  alignas(std::shared_ptr<void>) std::array<std::byte, sizeof object> place;
  new (place.data()) std::shared_ptr<void>(std::move(object));
}

void Process::Add(const std::shared_ptr<PoolState>& pool) {
  const Lock lock(mutex_);
  pools_.emplace(pool->serial(), pool);
}

void Process::Remove(const PoolState& pool) {
  const Lock lock(mutex_);
  pools_.erase(pool.serial());
  in_upkeep_.erase(pool.serial());
}

std::vector<std::shared_ptr<PoolState>> Process::Pools(const DeviceStreams* caller) {
  std::vector<std::shared_ptr<PoolState>> pools;
  const Lock lock(mutex_);
  pools.reserve(pools_.size() + in_upkeep_.size());
  AppendOpenTo(caller, pools_, pools);
  AppendOpenTo(caller, in_upkeep_, pools);
  return pools;
}

std::vector<std::shared_ptr<PoolState>> Process::PoolsInUpkeep(const DeviceStreams* caller) {
  std::vector<std::shared_ptr<PoolState>> pools;
  const Lock lock(mutex_);
  pools.reserve(in_upkeep_.size());
  AppendOpenTo(caller, in_upkeep_, pools);
  return pools;
}

std::vector<std::shared_ptr<PoolState>> Process::PoolsOn(const DeviceStreams& device) {
  std::vector<std::shared_ptr<PoolState>> pools = Pools(&device);
  std::erase_if(pools,
                [&](const auto& pool) { return !pool->device().streams().IsSameDevice(device); });
  return pools;
}

void Process::RequestUpkeep(const PoolState& pool) {
  const Lock lock(mutex_);
  in_upkeep_.insert(pools_.extract(pool.serial()));
  upkeep_needed_ = true;
}

// Only upkeep would miss them: an open pool finishes its own when it needs the memory.
void Process::FinishParkedFrees(const DeviceStreams& caller) {
  if (!upkeep_needed_) return;
  for (const std::shared_ptr<PoolState>& pool : PoolsInUpkeep(&caller)) {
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
    for (const std::shared_ptr<PoolState>& pool : PoolsInUpkeep(caller)) {
      pool->Upkeep(idle && pool->device().streams().IsSameDevice(*caller));
    }
  });
  const Lock lock(mutex_);
  for (auto next = in_upkeep_.begin(); next != in_upkeep_.end();) {
    const auto entry = next++;
    if (!entry->second->needs_upkeep()) pools_.insert(in_upkeep_.extract(entry));
  }
  upkeep_needed_ = !in_upkeep_.empty();
}

USMM_CREATE_AT_LOAD(Process::Get());

}  // namespace usmm::internal
