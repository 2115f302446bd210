#include "python/src/graph_pools.h"

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <optional>
#include <stdexcept>

#include "usmm/adapter.h"
#include "usmm/usmm.h"

namespace usmm::python {
namespace {

struct Capture {
  std::uint64_t id = 0;
  void* graph = nullptr;
};

std::optional<Capture> CaptureOf(const CudaDriver& driver, void* stream) {
  constexpr int kCapturing = 1;
  int status = 0;
  Capture capture;
  const int result =
      driver.capture_info(stream, &status, &capture.id, &capture.graph, nullptr, nullptr);
  if (result != CudaDriver::kSuccess || status != kCapturing) return std::nullopt;
  return capture;
}

// usmm ties a capture's memory to its graph at the first request, even one that finds no memory.
void MakeFirstRequest(int ordinal, void* handle) {
  const Device& device = CudaDevice(ordinal);
  const StreamRef stream = device.Borrow(handle);
  const Result<void*> block = device.pool(Kind::kDevice).AllocateAsync(1, stream);
  if (block.code() != ErrorCode::kOutOfMemory) FreeAsync(*block, stream).value();
}

}  // namespace

void GraphPools::Begin(int device, PoolId id, void* stream, StreamFilter filter) {
  Collect();
  const Key key = {device, id};
  std::list<Announced> announced;
  announced.push_back({key, std::move(filter), CaptureOf(driver_(), stream).has_value()});

  const std::lock_guard lock(mutex_);
  SharedPool& pool = pools_[key];
  if (pool.has_uncopied_graph && !announced.front().nested) {
    throw std::runtime_error(
        "usmm: this pool cannot be shared, because the driver cannot copy one of its graphs; "
        "capture into a pool of its own");
  }
  pool.owner = this;
  ++pool.uses;
  ++pool.captures;
  announced_.splice(announced_.begin(), announced);
  attention_ = true;
}

void GraphPools::End(int device, PoolId id) noexcept {
  const std::lock_guard lock(mutex_);
  const auto announced = std::ranges::find(announced_, Key(device, id), &Announced::key);
  if (announced == announced_.end()) return;
  if (!announced->nested) pools_.at(announced->key).has_unseen_graph = true;
  announced_.erase(announced);
}

void GraphPools::Release(int device, PoolId id) noexcept {
  const std::lock_guard lock(mutex_);
  const auto found = pools_.find({device, id});
  if (found == pools_.end()) return;
  SharedPool& pool = found->second;
  --pool.uses;
  pool.released_at = ++releases_;
  // A graph that shared with no other keeps its own memory for as long as it needs it.
  if (pool.captures == 1) DestroyCopies(pool);
}

void GraphPools::Join(int device, void* stream) {
  const auto find_announced = [&] {
    return std::ranges::find_if(announced_, [&](const Announced& announced) {
      return announced.key.first == device && announced.filter(stream);
    });
  };
  std::unique_lock lock(mutex_);
  if (announced_.empty()) return;
  const CudaDriver& driver = driver_();
  const std::optional<Capture> capture = CaptureOf(driver, stream);
  if (!capture || find_announced() == announced_.end()) return;
  lock.unlock();
  MakeFirstRequest(device, stream);
  lock.lock();
  const auto announced = find_announced();
  if (announced == announced_.end()) return;

  SharedPool& pool = pools_.at(announced->key);
  if (std::ranges::find(pool.copies, capture->id, &Copy::capture) == pool.copies.end()) {
    const RelaxedCaptureMode relaxed(driver);
    Copy& copy = pool.copies.emplace_back(Copy{capture->id, nullptr});
    if (driver.graph_clone(&copy.graph, capture->graph) != CudaDriver::kSuccess) {
      copy.graph = nullptr;
      pool.has_uncopied_graph = true;
    }
    // After the copy is made, which would otherwise count as the graph still living.
    if (!WatchGraph(pool, capture->graph)) pool.has_unseen_graph = true;
  }
  announced_.erase(announced);
}

// A capture that fails is never released, so the driver's word on the graphs is what counts.
bool GraphPools::Collect() noexcept {
  const std::lock_guard lock(mutex_);
  if (!attention_.exchange(!announced_.empty())) return false;
  const std::size_t before = pools_.size();
  for (auto entry = pools_.begin(); entry != pools_.end();) {
    auto& [key, pool] = *entry;
    const bool is_over = pool.living_graphs == 0 && !pool.has_unseen_graph &&
                         std::ranges::find(announced_, key, &Announced::key) == announced_.end();
    if (is_over) DestroyCopies(pool);
    entry = is_over && pool.copies.empty() ? pools_.erase(entry) : std::next(entry);
  }
  return pools_.size() < before;
}

void GraphPools::CollectAfter(int device, const std::function<bool()>& synchronize) {
  std::unique_lock lock(mutex_);
  const std::uint64_t releases_before = releases_;
  lock.unlock();
  if (synchronize()) {
    lock.lock();
    for (auto& [key, pool] : pools_) {
      if (key.first != device || pool.uses > 0 || pool.released_at > releases_before) continue;
      DestroyCopies(pool);
      pool.has_unseen_graph = false;
      attention_ = true;
    }
    lock.unlock();
  }
  Collect();
}

// On a thread of the driver, which forbids driver calls here.
void GraphPools::OnGraphDead(void* pool) {
  GraphPools& owner = *static_cast<SharedPool*>(pool)->owner;
  if (--static_cast<SharedPool*>(pool)->living_graphs == 0) owner.attention_ = true;
}

bool GraphPools::WatchGraph(SharedPool& pool, void* graph) const {
  constexpr unsigned kNoDestructorSync = 1;
  constexpr unsigned kMoveToGraph = 1;
  const CudaDriver& driver = driver_();
  void* object = nullptr;
  if (driver.user_object_create(&object, &pool, OnGraphDead, 1, kNoDestructorSync) !=
      CudaDriver::kSuccess) {
    return false;
  }
  ++pool.living_graphs;
  if (driver.graph_retain(graph, object, 1, kMoveToGraph) == CudaDriver::kSuccess) return true;
  driver.user_object_release(object, 1);
  return false;
}

// A copy that the driver will not destroy stays for the next attempt.
void GraphPools::DestroyCopies(SharedPool& pool) const {
  const CudaDriver& driver = driver_();
  const RelaxedCaptureMode relaxed(driver);
  std::erase_if(pool.copies, [&](const Copy& copy) {
    return copy.graph == nullptr || driver.graph_destroy(copy.graph) == CudaDriver::kSuccess;
  });
}

}  // namespace usmm::python
