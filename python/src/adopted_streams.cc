#include "python/src/adopted_streams.h"

#include <optional>

#include "usmm/adapter.h"

namespace usmm::python {

const AdoptedStream* AdoptedStreams::Search(int device, void* handle) {
  const std::lock_guard lock(mutex_);
  const auto known = streams_.find({device, handle});
  if (known == streams_.end()) return nullptr;
  last_.store(&known->second, std::memory_order_release);
  return &known->second;
}

const AdoptedStream& AdoptedStreams::Adopt(int device, void* handle) {
  if (const AdoptedStream* known = Find(device, handle)) return *known;
  const Stream stream = *CudaDevice(device).AdoptStream(handle);
  const AdoptedStream adopted = {device, handle, &UseDevice(device), stream};
  const std::lock_guard lock(mutex_);
  const AdoptedStream& kept = streams_.try_emplace({device, handle}, adopted).first->second;
  if (home_ == nullptr) home_ = &kept;
  return kept;
}

FrameworkPool& AdoptedStreams::UseDevice(int device) {
  FrameworkPool& pool = FrameworkPool::Of(CudaDevice(device));
  const std::lock_guard lock(mutex_);
  if (std::exchange(devices_[device], &pool) == &pool) return pool;
  for (auto next = streams_.begin(); next != streams_.end();) {
    const auto entry = next++;
    if (entry->second.device == device && entry->second.pool != &pool) {
      retired_.insert(streams_.extract(entry));
    }
  }
  last_ = nullptr;
  return pool;
}

std::vector<int> AdoptedStreams::DevicesInUse() {
  const std::lock_guard lock(mutex_);
  std::vector<int> ordinals;
  ordinals.reserve(devices_.size());
  for (const auto& [ordinal, pool] : devices_) ordinals.push_back(ordinal);
  return ordinals;
}

void AdoptedStreams::FreeLaterBy(FreeRoute route, const void* block) {
  const std::lock_guard lock(mutex_);
  away_.Set(block, route);
  any_away_.store(true, std::memory_order_relaxed);
}

FreeRoute AdoptedStreams::TakeAway(const void* block) noexcept {
  const std::lock_guard lock(mutex_);
  const std::optional<FreeRoute> route = away_.Take(block);
  any_away_.store(!away_.empty(), std::memory_order_relaxed);
  return route ? *route : HomeRoute();
}

}  // namespace usmm::python
