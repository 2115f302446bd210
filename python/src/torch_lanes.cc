#include "python/src/torch_lanes.h"

#include <optional>

#include "usmm/adapter.h"

namespace usmm::python {

const TorchLane* TorchLanes::Search(int device, void* handle) {
  const std::lock_guard lock(mutex_);
  const auto known = lanes_.find({device, handle});
  if (known == lanes_.end()) return nullptr;
  last_.store(&known->second, std::memory_order_release);
  return &known->second;
}

const TorchLane& TorchLanes::Adopt(int device, void* handle) {
  if (const TorchLane* known = Find(device, handle)) return *known;
  const Stream stream = *CudaDevice(device).AdoptStream(handle);
  const TorchLane lane = {device, handle, &UseDevice(device), stream};
  const std::lock_guard lock(mutex_);
  const TorchLane& kept = lanes_.try_emplace({device, handle}, lane).first->second;
  if (home_ == nullptr) home_ = &kept;
  return kept;
}

FrameworkPool& TorchLanes::UseDevice(int device) {
  FrameworkPool& pool = FrameworkPool::Of(CudaDevice(device));
  const std::lock_guard lock(mutex_);
  if (std::exchange(devices_[device], &pool) == &pool) return pool;
  for (auto next = lanes_.begin(); next != lanes_.end();) {
    const auto entry = next++;
    if (entry->second.device == device && entry->second.pool != &pool) {
      retired_.insert(lanes_.extract(entry));
    }
  }
  last_ = nullptr;
  return pool;
}

std::vector<int> TorchLanes::DevicesInUse() {
  const std::lock_guard lock(mutex_);
  std::vector<int> ordinals;
  ordinals.reserve(devices_.size());
  for (const auto& [ordinal, pool] : devices_) ordinals.push_back(ordinal);
  return ordinals;
}

void TorchLanes::FreeLaterBy(FreeRoute route, const void* block) {
  const std::lock_guard lock(mutex_);
  away_.Set(block, route);
  any_away_.store(true, std::memory_order_relaxed);
}

FreeRoute TorchLanes::TakeAway(const void* block) noexcept {
  const std::lock_guard lock(mutex_);
  const std::optional<FreeRoute> route = away_.Take(block);
  any_away_.store(!away_.empty(), std::memory_order_relaxed);
  return route ? *route : HomeRoute();
}

}  // namespace usmm::python
