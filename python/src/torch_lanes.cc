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
  devices_.insert(device);
  return pool;
}

std::set<int> TorchLanes::DevicesInUse() {
  const std::lock_guard lock(mutex_);
  return devices_;
}

void TorchLanes::FreeLaterOn(const TorchLane* lane, const void* block) {
  const std::lock_guard lock(mutex_);
  away_.Set(block, lane);
  any_away_.store(true, std::memory_order_relaxed);
}

const TorchLane* TorchLanes::TakeAway(const void* block) noexcept {
  const std::lock_guard lock(mutex_);
  const std::optional<const TorchLane*> lane = away_.Take(block);
  any_away_.store(!away_.empty(), std::memory_order_relaxed);
  return lane ? *lane : home_.load();
}

}  // namespace usmm::python
