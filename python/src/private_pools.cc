#include "python/src/private_pools.h"

#include <algorithm>
#include <vector>

#include "usmm/adapter.h"

namespace usmm::python {

// NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): it is created as the library loads.
PrivatePools& PrivatePools::instance_ = *new PrivatePools();
constinit std::atomic<bool> PrivatePools::any_waiting_ = false;

void PrivatePools::Begin(int device, PoolId id, void* stream, StreamFilter filter) {
  const Key key = {device, id};
  const Device& owner = CudaDevice(device);
  std::list<Capture> announced;
  announced.push_back({key, stream, std::move(filter)});

  const std::lock_guard lock(mutex_);
  DropFailedLocked(device, stream);
  JoinLocked(device, stream);
  auto entry = pools_.find(key);
  bool resumes = false;
  if (entry == pools_.end()) {
    entry = pools_.emplace(key, PrivatePool{owner, *owner.CreateGraphPool()}).first;
  } else if (entry->second.device != owner) {
    // The device was reset. Graphs from before that still have to be released.
    entry->second.graphs = *owner.CreateGraphPool();
    entry->second.device = owner;
  } else {
    resumes = TryJoin(entry->second, stream);
  }
  PrivatePool& pool = entry->second;
  pool.resumptions = resumes ? pool.resumptions + 1 : 0;
  if (!resumes) ++pool.uses;
  announced.front().seen = resumes;
  captures_.splice(captures_.begin(), announced);
  UpdateWaiting();
}

void PrivatePools::End(int device, PoolId id) noexcept {
  const std::lock_guard lock(mutex_);
  const auto entry = pools_.find({device, id});
  if (entry == pools_.end()) return;
  const auto capture = std::ranges::find(captures_, entry->first, &Capture::key);
  if (capture == captures_.end()) {
    // DropFailed has stood in for this call, and for the Release that follows it.
    ++entry->second.uses;
    return;
  }
  if (!capture->seen) entry->second.any_unseen = true;
  captures_.erase(capture);
  UpdateWaiting();
}

void PrivatePools::Release(int device, PoolId id) noexcept {
  const std::lock_guard lock(mutex_);
  const auto entry = pools_.find({device, id});
  if (entry == pools_.end()) return;
  const bool capturing = std::ranges::count(captures_, entry->first, &Capture::key) > 0;
  // A program that resumes the pool by itself may balance that with a release.
  if (capturing && entry->second.resumptions > 0) {
    --entry->second.resumptions;
  } else {
    DropUse(entry);
  }
}

void PrivatePools::Join(int device, void* stream) {
  const std::lock_guard lock(mutex_);
  JoinLocked(device, stream);
}

void PrivatePools::DropFailed(int device, void* stream) {
  const std::lock_guard lock(mutex_);
  DropFailedLocked(device, stream);
}

void PrivatePools::ReleaseAfter(int device, const std::function<bool()>& synchronize) {
  // Pools that are released during the wait are not covered by it.
  std::unique_lock lock(mutex_);
  std::vector<GraphPool> covered;
  for (const auto& [key, pool] : released_) {
    if (key.first == device) covered.push_back(pool.graphs);
  }
  lock.unlock();
  if (!synchronize()) return;
  lock.lock();
  std::erase_if(released_, [&](const auto& entry) {
    return std::ranges::find(covered, entry.second.graphs) != covered.end();
  });
}

// False if the stream is not capturing, if its capture is in another pool, or after a reset.
bool PrivatePools::TryJoin(PrivatePool& pool, void* stream) {
  const Result<void> joined = pool.graphs.Join(pool.device.Borrow(stream));
  if (joined.code() == ErrorCode::kInvalidArgument || joined.code() == ErrorCode::kDriverGone) {
    return false;
  }
  joined.value();
  pool.any_joined = true;
  return true;
}

void PrivatePools::JoinLocked(int device, void* stream) {
  for (Capture& capture : captures_) {
    if (capture.key.first != device || !capture.filter || !capture.filter(stream)) continue;
    if (!TryJoin(pools_.at(capture.key), stream)) continue;
    capture.filter = nullptr;
    capture.seen = true;
    return UpdateWaiting();
  }
}

// A capture that was never seen stays, since PyTorch also uses pools with no capture at all.
void PrivatePools::DropFailedLocked(int device, void* stream) {
  const auto has_failed = [&](const Capture& capture) {
    return capture.seen && capture.key.first == device && capture.stream == stream &&
           !TryJoin(pools_.at(capture.key), stream);
  };
  for (;;) {
    const auto failed = std::ranges::find_if(captures_, has_failed);
    if (failed == captures_.end()) return;
    const auto entry = pools_.find(failed->key);
    captures_.erase(failed);
    DropUse(entry);
  }
}

void PrivatePools::DropUse(Pools::iterator entry) noexcept {
  if (--entry->second.uses == 0) {
    captures_.remove_if([&](const Capture& capture) { return capture.key == entry->first; });
    Pools::node_type node = pools_.extract(entry);
    const PrivatePool& pool = node.mapped();
    if (pool.any_joined && pool.any_unseen) released_.insert(std::move(node));
  }
  UpdateWaiting();
}

void PrivatePools::UpdateWaiting() noexcept {
  any_waiting_ = std::ranges::any_of(
      captures_, [](const Capture& capture) { return capture.filter != nullptr; });
}

}  // namespace usmm::python
