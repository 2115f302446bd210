// The lanes of one arena, by stream, and their statistics.
#ifndef USMM_LIB_ARENA_LANE_TABLE_H_
#define USMM_LIB_ARENA_LANE_TABLE_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <unordered_map>
#include <vector>

#include "absl/functional/function_ref.h"
#include "lib/arena/lane.h"
#include "lib/base/mutex.h"

namespace usmm::internal {

// Lanes come and go under the arena's mutex. The table has a mutex of its own as well, so that
// finding a lane and reading statistics never wait behind a driver call.
class LaneTable {
 public:
  struct Options {
    const Allocator* arena = nullptr;
    Rounding rounding;
    bool ordered = false;  // Wherever the stream is in order.
    bool allows_hits = false;
    bool needed_after_fork = true;
  };

  explicit LaneTable(const Options& options);
  ~LaneTable();

  // The lane that the stream most likely has here, or null. It takes no lock.
  Lane* Hint(StreamKey stream) const {
    const std::size_t mask = hint_mask_.load(std::memory_order_acquire);
    return hints_.load(std::memory_order_acquire)[stream & mask].load(std::memory_order_acquire);
  }
  // Null if there is none. Without the arena's mutex, the lane may be recycled at any time.
  Lane* Find(StreamKey stream);

  // Fills in the figures that lanes keep.
  PoolStats Stats();
  std::size_t peak_live_bytes() const { return commons_.ledger.peak(); }
  std::size_t size() const { return size_; }
  Lane::Commons& commons() { return commons_; }

  // The rest needs the arena's mutex.
  Lane& Open(StreamState* stream);
  // Oldest first.
  const std::vector<Lane*>& all() const { return lanes_; }
  void RemoveIf(absl::FunctionRef<bool(const Lane&)> is_spent);

 private:
  using Hints = std::vector<std::atomic<Lane*>>;

  void MakeRoomForHint(StreamKey stream) USMM_REQUIRES(mutex_);
  void SetHint(Lane& lane) USMM_REQUIRES(mutex_);

  // By the slot of the stream's key. A larger table is published before its mask.
  std::atomic<std::size_t> hint_mask_ = 0;
  std::atomic<std::atomic<Lane*>*> hints_ = nullptr;
  const bool ordered_;
  const bool allows_hits_;
  Lane::Commons commons_;

  Mutex mutex_;
  std::vector<Lane*> lanes_;  // Written under both mutexes, and so read under either.
  Relaxed<std::size_t> size_;
  std::unordered_map<StreamKey, Lane*> by_key_ USMM_GUARDED_BY(mutex_);
  std::vector<Hints> hint_tables_ USMM_GUARDED_BY(mutex_);  // A hit may still read an old one.
  std::uint64_t past_allocations_ USMM_GUARDED_BY(mutex_) = 0;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_ARENA_LANE_TABLE_H_
