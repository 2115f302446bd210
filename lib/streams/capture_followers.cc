#include "lib/streams/capture_followers.h"

#include "lib/base/host_heap.h"
#include "lib/base/process_flags.h"
#include "lib/base/try.h"
#include "lib/streams/fences.h"

namespace usmm::internal {

// One that is still capturing has to stay, since destroying it would break the capture.
CaptureFollowers::~CaptureFollowers() {
  if (!IsGone(backend_)) DropFinished();
}

Result<void> CaptureFollowers::Follow(NativeStream handle) {
  const Lock lock(mutex_);
  DropFinished();
  ReserveFor(followers_, followers_.size() + 1);
  USMM_ASSIGN(NativeStream follower, backend_.streams().Create());
  followers_.push_back(follower);
  return OrderStreams(backend_, handle, backend_, follower);
}

Result<bool> CaptureFollowers::AnyCapturing() {
  const Lock lock(mutex_);
  DropFinished();
  for (NativeStream follower : followers_) {
    USMM_ASSIGN(const bool capturing, IsCapturing(backend_.captures(), follower));
    if (capturing) return true;
  }
  return false;
}

void CaptureFollowers::DropFinished() {
  std::erase_if(followers_, [&](NativeStream follower) {
    if (backend_.captures()->MayBeCapturing(follower)) return false;
    backend_.streams().Destroy(follower);
    return true;
  });
}

}  // namespace usmm::internal
