// Knows whether a capture on a bare handle, or in a graph pool, is still in progress.
//
// Its stream may be destroyed at any time after the call that passed it, so it cannot be asked
// later. Instead a stream of usmm's own, the follower, joins the capture by waiting for the handle.
// It is given no work, so the graph gains nothing, and it stops capturing when the capture ends.
#ifndef USMM_LIB_STREAMS_CAPTURE_FOLLOWERS_H_
#define USMM_LIB_STREAMS_CAPTURE_FOLLOWERS_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "lib/base/mutex.h"
#include "usmm/backend.h"

namespace usmm::internal {

// Thread-safe. Its mutex is a leaf, and is held across driver calls that do not block.
class CaptureFollowers {
 public:
  explicit CaptureFollowers(Backend& backend)
      : backend_(backend), mutex_(backend.survives_fork_and_exit()) {}
  ~CaptureFollowers();

  // `handle` is capturing, for the graph pool whose group has that number, or 0 for none.
  Result<void> Follow(NativeStream handle, std::uint64_t group);
  // Of one group, or of any.
  Result<bool> AnyCapturing(std::optional<std::uint64_t> group = std::nullopt);

 private:
  struct Follower {
    NativeStream stream;
    std::uint64_t group;
  };

  // Destroys the followers whose captures have ended.
  void DropFinished() USMM_REQUIRES(mutex_);

  Backend& backend_;
  Mutex mutex_;
  std::vector<Follower> followers_ USMM_GUARDED_BY(mutex_);
};

}  // namespace usmm::internal

#endif  // USMM_LIB_STREAMS_CAPTURE_FOLLOWERS_H_
