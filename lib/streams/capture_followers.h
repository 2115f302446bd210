// Knows whether a capture on a bare handle is still in progress.
//
// The handle may be destroyed at any time after the call that passed it, so it cannot be asked
// later. Instead a stream of usmm's own, the follower, joins the capture by waiting for the handle.
// It is given no work, so the graph gains nothing, and it stops capturing when the capture ends.
#ifndef USMM_LIB_STREAMS_CAPTURE_FOLLOWERS_H_
#define USMM_LIB_STREAMS_CAPTURE_FOLLOWERS_H_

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

  // `handle` is capturing.
  Result<void> Follow(NativeStream handle);
  Result<bool> AnyCapturing();

 private:
  // Destroys the followers whose captures have ended. Needs mutex_.
  void DropFinished();

  Backend& backend_;
  Mutex mutex_;
  std::vector<NativeStream> followers_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_STREAMS_CAPTURE_FOLLOWERS_H_
