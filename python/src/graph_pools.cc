#include "python/src/graph_pools.h"

#include <algorithm>
#include <iterator>
#include <new>
#include <optional>
#include <stdexcept>
#include <tuple>

#include "python/src/graph_api.h"
#include "usmm/adapter.h"
#include "usmm/usmm.h"

namespace usmm::python {
namespace {

struct Capture {
  std::uint64_t id = 0;
  void* graph = nullptr;
};

std::optional<Capture> CaptureOf(void* stream) {
  constexpr int kCapturing = 1;
  int status = 0;
  Capture capture;
  const int result = CudaDriver::Get().capture_info(stream, &status, &capture.id, &capture.graph,
                                                    nullptr, nullptr);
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

// Whether it did. A copy that the driver will not destroy stays for the next attempt.
bool DestroyCopy(void*& copy) {
  if (copy == nullptr) return false;
  const CudaDriver& driver = CudaDriver::Get();
  const RelaxedCaptureMode relaxed(driver);
  if (driver.graph_destroy(copy) != CudaDriver::kSuccess) return false;
  copy = nullptr;
  return true;
}

}  // namespace

// NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): it is created as the library loads.
GraphPools& GraphPools::instance_ = *new GraphPools();
constinit std::atomic<unsigned> GraphPools::attention_ = 0;

void GraphPools::Begin(int device, PoolId id, void* stream, StreamFilter filter) {
  const Key key = {device, id};
  const bool nested = CaptureOf(stream).has_value();
  std::list<Announced> announced;
  announced.push_back({key, std::move(filter), nested});

  const std::lock_guard lock(mutex_);
  CollectLocked();
  SharedPool& pool = pools_.try_emplace(key, SharedPool{.device = device}).first->second;
  if (!nested) CheckShareable(pool);
  if (pool.generation == 0 || (pool.open_captures == 0 && !nested)) ++pool.generation;
  ++pool.open_captures;
  ++pool.uses;
  announced_.splice(announced_.begin(), announced);
  attention_ |= kCapturing;
}

void GraphPools::End(int device, PoolId id) noexcept {
  const std::lock_guard lock(mutex_);
  const auto found = pools_.find({device, id});
  if (found == pools_.end()) return;
  SharedPool& pool = found->second;
  if (pool.open_captures > 0) --pool.open_captures;
  const auto announced = std::ranges::find(announced_, found->first, &Announced::key);
  if (announced != announced_.end()) {
    if (!announced->nested) pool.newest_unseen = pool.generation;
    announced_.erase(announced);
  }
  CollectLocked();
}

void GraphPools::Release(int device, PoolId id) noexcept {
  const std::lock_guard lock(mutex_);
  const auto found = pools_.find({device, id});
  if (found == pools_.end()) return;
  SharedPool& pool = found->second;
  if (pool.uses > 0) --pool.uses;
  pool.released_at = ++releases_;
  CollectLocked();
}

void GraphPools::CheckShareable(int device, PoolId id) {
  const std::lock_guard lock(mutex_);
  CollectLocked();
  const auto found = pools_.find({device, id});
  if (found != pools_.end()) CheckShareable(found->second);
}

void GraphPools::CheckShareable(const SharedPool& pool) const {
  const auto lacks_copy = [&](const auto& entry) {
    return entry.second.pool == &pool && entry.second.copy_failed;
  };
  if (std::ranges::any_of(graphs_, lacks_copy)) {
    throw std::runtime_error(
        "usmm: this pool cannot be shared, because the driver cannot copy one of its graphs; "
        "capture into a pool of its own");
  }
}

void GraphPools::Join(int device, void* stream) {
  const auto find_announced = [&] {
    return std::ranges::find_if(announced_, [&](const Announced& announced) {
      return announced.key.first == device && announced.filter(stream);
    });
  };
  std::unique_lock lock(mutex_);
  if (announced_.empty()) return;
  const std::optional<Capture> capture = CaptureOf(stream);
  if (!capture || find_announced() == announced_.end()) return;
  lock.unlock();
  MakeFirstRequest(device, stream);
  lock.lock();
  const auto announced = find_announced();
  if (announced == announced_.end()) return;

  SharedPool& pool = pools_.at(announced->key);
  const auto [first, last] = graphs_.equal_range(capture->id);
  if (std::none_of(first, last, [&](const auto& entry) { return entry.second.pool == &pool; })) {
    Graph& graph =
        graphs_.emplace(std::piecewise_construct, std::tuple(capture->id), std::tuple())->second;
    graph.pool = &pool;
    graph.generation = pool.generation;
    const CudaDriver& driver = CudaDriver::Get();
    const RelaxedCaptureMode relaxed(driver);
    graph.copy_failed = driver.graph_clone(&graph.copy, capture->graph) != CudaDriver::kSuccess;
    if (graph.copy_failed) graph.copy = nullptr;
    // After the copy is made, which would otherwise count as the graph still living.
    if (!Watch(graph, capture->graph)) pool.newest_unseen = pool.generation;
  }
  announced_.erase(announced);
}

void GraphPools::BeforeRequest(int device, void* stream) {
  // A capture that C++ code began is first seen here.
  Join(device, stream);
  if ((attention_ & kGraphDied) != 0) Collect();
}

void GraphPools::AfterRequest(void* stream, const void* block) noexcept {
  if ((attention_ & kCapturing) == 0) return;
  const std::optional<Capture> capture = CaptureOf(stream);
  if (!capture) return;
  const std::lock_guard lock(mutex_);
  for (auto [entry, last] = graphs_.equal_range(capture->id); entry != last; ++entry) {
    try {
      entry->second.blocks.insert(block);
    } catch (const std::bad_alloc&) {
      entry->second.blocks_missing = true;
    }
  }
}

bool GraphPools::Collect() noexcept {
  const std::lock_guard lock(mutex_);
  return CollectLocked();
}

void GraphPools::CollectAfter(int device, const std::function<bool()>& synchronize) {
  std::unique_lock lock(mutex_);
  const std::uint64_t releases_before = releases_;
  lock.unlock();
  const bool synchronized = synchronize();
  lock.lock();
  const auto is_over = [&](const SharedPool& pool) {
    return synchronized && pool.device == device && pool.uses == 0 &&
           pool.released_at <= releases_before;
  };
  for (auto& [capture, graph] : graphs_) {
    if (is_over(*graph.pool)) DestroyCopy(graph.copy);
  }
  for (auto& [key, pool] : pools_) {
    if (is_over(pool)) pool.newest_unseen = 0;
  }
  CollectLocked();
}

bool GraphPools::CollectLocked() noexcept {
  attention_ &= ~kGraphDied;
  CountGraphs();
  bool any_destroyed = false;
  for (auto entry = graphs_.begin(); entry != graphs_.end();) {
    Graph& graph = entry->second;
    const bool needed = OthersMayUse(graph);
    if (!needed && DestroyCopy(graph.copy)) any_destroyed = true;
    const bool stays = needed || graph.counted_alive || graph.copy != nullptr;
    if (stays) ++graph.pool->graphs;
    entry = stays ? std::next(entry) : graphs_.erase(entry);
  }

  bool capturing = false;
  for (auto entry = pools_.begin(); entry != pools_.end();) {
    SharedPool& pool = entry->second;
    // After a capture that fails, End and Release may come late or never.
    if (pool.newest_living < pool.generation) pool.open_captures = 0;
    if (pool.open_captures > 0) capturing = true;
    const bool stays = pool.uses > 0 || pool.graphs > 0 || pool.newest_living > 0;
    entry = stays ? std::next(entry) : pools_.erase(entry);
  }
  if (!capturing && announced_.empty()) attention_ &= ~kCapturing;
  return any_destroyed;
}

// A graph that is unseen, or only announced, counts as alive.
void GraphPools::CountGraphs() {
  const auto count = [](SharedPool& pool, Generation generation) {
    const auto [older, newer] = std::minmax({generation, pool.newest_living});
    pool.second_newest_living = std::max(pool.second_newest_living, older);
    pool.newest_living = newer;
  };
  for (auto& [key, pool] : pools_) {
    pool.graphs = 0;
    pool.newest_living = pool.newest_unseen;
    pool.second_newest_living = 0;
  }
  for (const Announced& announced : announced_) {
    SharedPool& pool = pools_.find(announced.key)->second;
    count(pool, pool.generation);
  }
  for (auto& [capture, graph] : graphs_) {
    graph.counted_alive = graph.alive;
    if (graph.counted_alive) count(*graph.pool, graph.generation);
  }
}

bool GraphPools::OthersMayUse(Graph& graph) {
  const SharedPool& pool = *graph.pool;
  const bool is_newest = graph.counted_alive && graph.generation == pool.newest_living;
  const Generation newest_other = is_newest ? pool.second_newest_living : pool.newest_living;
  if (newest_other >= graph.generation) return true;
  return pool.uses > 0 && (graph.counted_alive || HasLiveBlock(graph));
}

// While the copy lives, the address of a freed block goes to no one else.
bool GraphPools::HasLiveBlock(Graph& graph) {
  try {
    while (!graph.blocks.empty() && !QueryPointer(*graph.blocks.begin())) {
      graph.blocks.erase(graph.blocks.begin());
    }
  } catch (const std::bad_alloc&) {
    return true;
  }
  return graph.blocks_missing || !graph.blocks.empty();
}

// On a thread of the driver, which forbids driver calls here.
void GraphPools::OnGraphDead(void* graph) {
  static_cast<Graph*>(graph)->alive = false;
  attention_ |= kGraphDied;
}

bool GraphPools::Watch(Graph& graph, void* handle) {
  constexpr unsigned kNoDestructorSync = 1;
  constexpr unsigned kMoveToGraph = 1;
  const CudaDriver& driver = CudaDriver::Get();
  void* object = nullptr;
  if (driver.user_object_create(&object, &graph, OnGraphDead, 1, kNoDestructorSync) !=
      CudaDriver::kSuccess) {
    return false;
  }
  graph.alive = true;
  if (driver.graph_retain(handle, object, 1, kMoveToGraph) == CudaDriver::kSuccess) return true;
  driver.user_object_release(object, 1);
  return false;
}

}  // namespace usmm::python
