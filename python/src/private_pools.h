// PyTorch's private pools (`pool=`), each of which is a GraphPool.
//
// PyTorch announces a capture before it begins, when there is nothing to join yet. So the capture
// joins as soon as the hook next sees its stream: when Python's capture_begin returns, or else at
// its first request.
#ifndef USMM_PYTHON_SRC_PRIVATE_POOLS_H_
#define USMM_PYTHON_SRC_PRIVATE_POOLS_H_

#include <atomic>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <utility>

#include "usmm/usmm.h"

namespace usmm::python {

using PoolId = std::pair<unsigned long long, unsigned long long>;  // c10::MempoolId_t
using StreamFilter = std::function<bool(void* stream)>;

// Thread-safe. `stream` is always the caller's current one, and so a valid handle.
class USMM_API PrivatePools {
 public:
  // The one object, which is never destroyed.
  static PrivatePools& Get() noexcept { return instance_; }

  // PyTorch's three calls. Begin comes before the capture begins, and End after it has ended.
  // `filter` tells the streams of the capture. If Begin throws, it has announced nothing.
  void Begin(int device, PoolId id, void* stream, StreamFilter filter);
  void End(int device, PoolId id) noexcept;
  void Release(int device, PoolId id) noexcept;

  // Whether an announced capture has yet to join, so that a request has to call Join first.
  static bool any_waiting() { return any_waiting_.load(std::memory_order_relaxed); }
  // If `stream` is in such a capture, adds the capture to its pool.
  void Join(int device, void* stream);

  // Stands in for End and Release of the stream's captures that are over. After a capture that
  // fails, PyTorch 2.11 calls neither.
  void DropFailed(int device, void* stream);

  // A graph that never joined may be running after its release, and usmm cannot tell when it ends.
  // So its pool stays until `synchronize` returns true, having waited for all work on the device.
  void ReleaseAfter(int device, const std::function<bool()>& synchronize);

  // For a fork.
  std::mutex& mutex() { return mutex_; }

 private:
  using Key = std::pair<int, PoolId>;

  struct PrivatePool {
    Device device;
    GraphPool graphs;
    int uses = 0;  // One for each graph that PyTorch has not released.
    // PyTorch ends and begins the pool around the body of a conditional node, and releases it only
    // once. So a Begin inside one of the pool's captures is counted here and not as a use.
    int resumptions = 0;
    bool any_joined = false;
    bool any_unseen = false;  // Whether a capture ended without joining.
  };
  using Pools = std::map<Key, PrivatePool>;

  // What lies between a Begin and its End. Its pool is in pools_.
  struct Capture {
    Key key;
    void* stream = nullptr;  // The current one at Begin.
    StreamFilter filter;     // Empty once it has joined.
    bool seen = false;       // It has joined, or is a part of a graph that has.
  };

  PrivatePools() = default;

  // These need mutex_.
  static bool TryJoin(PrivatePool& pool, void* stream);
  void JoinLocked(int device, void* stream);
  void DropFailedLocked(int device, void* stream);
  void DropUse(Pools::iterator entry) noexcept;
  void UpdateWaiting() noexcept;

  static PrivatePools& instance_;
  static std::atomic<bool> any_waiting_;

  std::mutex mutex_;  // Guards what follows. Never held across a call to usmm that may wait.
  Pools pools_;
  std::list<Capture> captures_;               // The newest first.
  std::multimap<Key, PrivatePool> released_;  // Those that wait for ReleaseAfter.
};

}  // namespace usmm::python

#endif  // USMM_PYTHON_SRC_PRIVATE_POOLS_H_
