// Makes the graphs that share one of PyTorch's private pools keep each other's memory.
//
// usmm gives a capture's memory back when that capture's graph dies. But a graph may use what any
// earlier capture of its pool allocated, with no call to the allocator. A copy of a graph keeps its
// memory too, so each graph is copied as its capture begins, while it is still empty. The copies
// are destroyed once every graph of the pool is dead and its launches have finished.
#ifndef USMM_PYTHON_SRC_GRAPH_POOLS_H_
#define USMM_PYTHON_SRC_GRAPH_POOLS_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "python/src/graph_api.h"
#include "usmm/export.h"

namespace usmm::python {

using PoolId = std::pair<unsigned long long, unsigned long long>;  // c10::MempoolId_t
using StreamFilter = std::function<bool(void* stream)>;

// Thread-safe. It must outlive the graphs. A call that throws has changed nothing.
class USMM_API GraphPools {
 public:
  // `driver` is first called when a pool is first used.
  explicit GraphPools(const CudaDriver& (*driver)()) : driver_(driver) {}

  // PyTorch's three calls. Begin comes before the capture begins, and End after it has ended.
  // `stream` is the current one, and `filter` tells the streams of the capture.
  void Begin(int device, PoolId id, void* stream, StreamFilter filter);
  void End(int device, PoolId id) noexcept;
  void Release(int device, PoolId id) noexcept;

  // If `stream` is in a capture that Begin announced, adds its graph to the pool. Call it as early
  // in the capture as can be: the copy also keeps what other libraries have tied to the graph.
  void Join(int device, void* stream);

  // Gives back the memory of the pools whose graphs are all dead. Returns whether there were any.
  bool Collect() noexcept;
  // Runs `synchronize`, which returns whether it waited for all work on the device, and collects.
  // That also covers pools with a graph that never joined, and whose end is therefore unknown.
  void CollectAfter(int device, const std::function<bool()>& synchronize);

  // Whether Join or Collect may have something to do.
  bool needs_attention() const { return attention_.load(std::memory_order_relaxed); }

  // For a fork.
  std::mutex& mutex() { return mutex_; }

 private:
  using Key = std::pair<int, PoolId>;

  struct Copy {
    std::uint64_t capture;
    void* graph;
  };

  struct SharedPool {
    GraphPools* owner = nullptr;
    int uses = 0;                        // Calls of Begin, less those of Release.
    int captures = 0;                    // Calls of Begin.
    std::atomic<int> living_graphs = 0;  // Of those that joined. The driver's thread lowers it.
    bool has_unseen_graph = false;
    bool has_uncopied_graph = false;
    std::uint64_t released_at = 0;  // The value of releases_ after its latest Release.
    std::vector<Copy> copies;
  };

  // A capture between Begin and Join.
  struct Announced {
    Key key;
    StreamFilter filter;
    bool nested;  // It is part of a running capture, such as the body of a conditional node.
  };

  static void OnGraphDead(void* pool);
  bool WatchGraph(SharedPool& pool, void* graph) const;
  void DestroyCopies(SharedPool& pool) const;

  const CudaDriver& (*const driver_)();
  std::atomic<bool> attention_ = false;

  std::mutex mutex_;  // Guards what follows. Never held across a call to usmm.
  std::map<Key, SharedPool> pools_;
  std::list<Announced> announced_;  // The newest first.
  std::uint64_t releases_ = 0;
};

}  // namespace usmm::python

#endif  // USMM_PYTHON_SRC_GRAPH_POOLS_H_
