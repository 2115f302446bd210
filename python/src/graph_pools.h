// Makes the graphs that share one of PyTorch's private pools keep each other's memory.
//
// usmm gives a capture's memory back when that capture's graph dies. But a graph may use what any
// earlier capture of its pool allocated, with no call to the allocator. A copy of a graph keeps its
// memory too, so each graph is copied as its capture begins, while it is still empty.
//
// A copy stays while another graph may use that memory: one that is alive and was not captured
// wholly before it, or one that is yet to be captured. The latter needs a pool that is still in
// use, and can reach a dead graph's memory only through a block that is still live.
#ifndef USMM_PYTHON_SRC_GRAPH_POOLS_H_
#define USMM_PYTHON_SRC_GRAPH_POOLS_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <unordered_set>
#include <utility>

#include "usmm/export.h"

namespace usmm::python {

using PoolId = std::pair<unsigned long long, unsigned long long>;  // c10::MempoolId_t
using StreamFilter = std::function<bool(void* stream)>;

// Thread-safe. A call that throws has changed nothing.
class USMM_API GraphPools {
 public:
  // The one object, which is never destroyed.
  static GraphPools& Get() noexcept { return instance_; }

  // PyTorch's three calls. Begin comes before the capture begins, and End after it has ended.
  // `stream` is the current one, and `filter` tells the streams of the capture.
  void Begin(int device, PoolId id, void* stream, StreamFilter filter);
  void End(int device, PoolId id) noexcept;
  void Release(int device, PoolId id) noexcept;
  // Throws what Begin would for a pool that takes no further graph.
  void CheckShareable(int device, PoolId id);

  // If `stream` is in a capture that Begin announced, adds its graph to the pool. Call it as early
  // in the capture as can be: the copy also keeps what other libraries have tied to the graph.
  void Join(int device, void* stream);

  // Whether a request has to call BeforeRequest and AfterRequest.
  static bool needs_attention() { return attention_.load(std::memory_order_relaxed) != 0; }
  void BeforeRequest(int device, void* stream);
  void AfterRequest(void* stream, const void* block) noexcept;

  // Gives back the memory that no graph can use any more. Returns whether there was any.
  bool Collect() noexcept;
  // Runs `synchronize`, which returns whether it waited for all work on the device, and collects.
  // That also covers pools with a graph that never joined, and whose end is therefore unknown.
  void CollectAfter(int device, const std::function<bool()>& synchronize);

  // Runs a call that returns a Result, and again if it failed while dead graphs held memory.
  template <typename Call>
  static auto RetryAfterCollecting(const Call& call) {
    auto result = call();
    if (!result) [[unlikely]] {
      if (Get().Collect()) result = call();
    }
    return result;
  }

  // For a fork.
  std::mutex& mutex() { return mutex_; }

 private:
  using Key = std::pair<int, PoolId>;
  // Orders the captures of a pool, from 1. Captures that overlap have the same.
  using Generation = std::uint64_t;

  struct SharedPool {
    int device = 0;
    int uses = 0;           // Calls of Begin, less those of Release.
    int open_captures = 0;  // Calls of Begin, less those of End.
    Generation generation = 0;
    Generation newest_unseen = 0;   // Of the graphs whose death is not reported.
    std::uint64_t released_at = 0;  // The value of releases_ after its latest Release.

    // Counted afresh by each collection.
    int graphs = 0;
    Generation newest_living = 0;
    Generation second_newest_living = 0;
  };

  struct Graph {
    SharedPool* pool = nullptr;
    Generation generation = 0;
    std::atomic<bool> alive = false;  // The driver's thread clears it, after the last launch.
    bool counted_alive = false;       // What the latest collection saw.
    void* copy = nullptr;
    bool copy_failed = false;
    std::unordered_set<const void*> blocks;  // Those of its capture that may still be live.
    bool blocks_missing = false;             // The heap failed while they were noted.
  };

  // A capture between Begin and Join.
  struct Announced {
    Key key;
    StreamFilter filter;
    bool nested;  // It is part of a running capture, such as the body of a conditional node.
  };

  // The bits of attention_.
  static constexpr unsigned kCapturing = 1;
  static constexpr unsigned kGraphDied = 2;

  GraphPools() = default;

  static void OnGraphDead(void* graph);
  static bool Watch(Graph& graph, void* handle);
  static bool HasLiveBlock(Graph& graph);
  static bool OthersMayUse(Graph& graph);
  void CheckShareable(const SharedPool& pool) const;
  void CountGraphs();
  bool CollectLocked() noexcept;

  static GraphPools& instance_;
  static std::atomic<unsigned> attention_;

  std::mutex mutex_;  // Guards what follows. Never held across a call to usmm that may wait.
  std::map<Key, SharedPool> pools_;
  std::multimap<std::uint64_t, Graph> graphs_;  // By the id of the capture.
  std::list<Announced> announced_;              // The newest first.
  std::uint64_t releases_ = 0;
};

}  // namespace usmm::python

#endif  // USMM_PYTHON_SRC_GRAPH_POOLS_H_
