// Paces a pool's plain frees, which wait for all work on the device.
//
// They share their fences: the free that completes a batch records them, and returns. If the work
// falls behind, it is the request that would grow the pool that waits, within its time limit.
#ifndef USMM_LIB_FRONT_PLAIN_FREES_H_
#define USMM_LIB_FRONT_PLAIN_FREES_H_

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "lib/base/mutex.h"
#include "lib/front/device_state.h"
#include "lib/strategy/allocator.h"
#include "lib/streams/deferred.h"

namespace usmm::internal {

// Thread-safe. Its mutex is a leaf.
class PlainFrees {
 public:
  PlainFrees(DeviceState& device, Kind kind, Allocator& allocator);

  // Counts a free that waits for `after`, and says whether a batch has finished. It neither blocks
  // nor throws.
  bool Count(std::size_t bytes, const Points& after);

  // Whether enough is waiting that a request should look here before it grows the pool.
  bool has_backlog() const { return unfinished_.bytes() >= kFewestBatchedBytes || any_stranded_; }
  // Waits while too much is held by unfinished batches, or stranded by finished ones. It fails if
  // the driver does meanwhile.
  Result<void> AwaitRoom(WaitBudget& budget);

 private:
  static constexpr std::size_t kFewestBatchedBytes = 8 * kMiB;

  // The unfinished batches that the calling thread could wait for.
  struct Backlog {
    std::size_t bytes = 0;
    Points oldest;
  };

  bool CloseBatch(std::size_t bytes, const Points& last_free);
  // Hands the finished batches to the pool, and says whether there were any.
  bool Retire();
  Backlog CallersBacklog();
  // Calls `await` with the budget's deadline if `backlog` is too much, and else with no time.
  Result<bool> Pace(std::size_t backlog, WaitBudget& budget,
                    absl::FunctionRef<Result<bool>(Clock::time_point)> await);
  Result<bool> ReleaseStranded(Clock::time_point deadline);

  DeviceState& device_;
  const Kind kind_;
  Allocator& allocator_;

  // The open batch's bytes, with its number of frees above them, so that a free takes one addition.
  static constexpr int kCountShift = kAddressBits;
  alignas(64) std::atomic<std::uint64_t> open_ = 0;

  Mutex mutex_;
  struct Nothing {};
  Deferred<Nothing> unfinished_;
  std::atomic<bool> any_stranded_ = false;
  std::atomic<std::size_t> tolerated_bytes_ = 0;  // Raised when a wait has run out.
};

}  // namespace usmm::internal

#endif  // USMM_LIB_FRONT_PLAIN_FREES_H_
