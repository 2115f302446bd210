// The lanes of one arena, by stream, and their statistics.
#ifndef USMM_LIB_ARENA_LANE_TABLE_H_
#define USMM_LIB_ARENA_LANE_TABLE_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include "absl/functional/function_ref.h"
#include "lib/arena/lane.h"
#include "lib/base/mutex.h"

namespace usmm::internal {

// Lanes come and go under the arena's heap mutex. The table has a mutex of its own as well, so that
// finding a lane and reading statistics never wait behind a driver call.
class LaneTable {
 public:
  struct Row {
    Lane* lane = nullptr;
    // Idle bytes that other streams leave to it. This grows when it has had to ask for them back.
    std::size_t keep = 0;
    bool recalled = false;
  };

  // `prototype` has all but the stream. `ordered` there means wherever the stream is in order.
  LaneTable(Lane::Options prototype, bool needed_after_fork);
  ~LaneTable();

  // The lane that the stream most likely has here, or null.
  Lane* Hint(const StreamState* stream) const {
    return (stream != nullptr ? stream->lane_hints[hint_slot_] : plain_hint_)
        .load(std::memory_order_acquire);
  }
  // Null if there is none. Without the heap mutex, the lane may be recycled at any time.
  Lane* Find(StreamState* stream);

  // Fills in the figures that lanes keep.
  PoolStats Stats();
  void ResetPeak();

  // The rest needs the heap mutex. Rows stay in place until the next Open or RemoveIf.
  Row& Open(StreamState* stream);
  std::vector<Row>& rows() { return rows_; }
  void RemoveIf(absl::FunctionRef<bool(const Lane&)> is_spent);

 private:
  void SetHint(StreamState* stream, Lane* lane);

  const std::size_t hint_slot_;
  std::atomic<Lane*> plain_hint_ = nullptr;
  Lane::Options prototype_;
  alignas(64) LiveLedger ledger_;  // Written by many threads, so away from what hits read.

  Mutex mutex_;
  std::vector<Row> rows_;
  std::unordered_map<const StreamState*, std::size_t> row_of_;
  std::uint64_t past_allocations_ = 0;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_ARENA_LANE_TABLE_H_
