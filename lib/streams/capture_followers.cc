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

Result<void> CaptureFollowers::Follow(NativeStream handle, std::uint64_t group) {
  const Lock lock(mutex_);
  DropFinished();
  ReserveFor(followers_, followers_.size() + 1);
  USMM_ASSIGN(NativeStream follower, backend_.streams().Create());
  followers_.push_back({follower, group});
  return OrderStreams(backend_, handle, backend_, follower);
}

Result<bool> CaptureFollowers::AnyCapturing(std::optional<std::uint64_t> group) {
  const Lock lock(mutex_);
  DropFinished();
  for (const Follower& follower : followers_) {
    if (group && *group != follower.group) continue;
    USMM_ASSIGN(const bool capturing, IsCapturing(backend_.captures(), follower.stream));
    if (capturing) return true;
  }
  return false;
}

void CaptureFollowers::DropFinished() {
  std::erase_if(followers_, [&](const Follower& follower) {
    if (backend_.captures()->MayBeCapturing(follower.stream)) return false;
    backend_.streams().Destroy(follower.stream);
    return true;
  });
}

}  // namespace usmm::internal
