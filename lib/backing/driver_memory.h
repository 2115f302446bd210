// A pool's plain driver allocations: ordinary ones, or those that other processes can open.
//
// A GPU driver's free waits for the whole device. It is called only once the device has been seen
// idle, but another thread may queue long work in that instant. So the free runs on a thread of its
// own, and one that takes too long is left to finish there.
#ifndef USMM_LIB_BACKING_DRIVER_MEMORY_H_
#define USMM_LIB_BACKING_DRIVER_MEMORY_H_

#include <atomic>
#include <cstddef>

#include "lib/base/blocking_thread.h"
#include "lib/base/mutex.h"
#include "lib/base/range.h"
#include "usmm/backend.h"

namespace usmm::internal {

// Thread-safe. It has to stay until nothing is leaving.
class DriverMemory {
 public:
  DriverMemory(Backend& backend, Kind kind, bool shareable);

  Result<void*> Allocate(std::size_t bytes) const;

  // False, with nothing done, while an earlier allocation is still leaving. If it is true, this one
  // has gone or is leaving.
  Result<bool> Free(Range allocation);
  // Gives the allocation that is leaving another chance to go.
  Result<void> FinishLeaving();
  // Notes that it has gone, if it has. It never waits.
  void NoteFinishedFree();
  // The driver still holds these.
  std::size_t leaving_bytes() const { return leaving_bytes_; }

  bool free_waits() const { return free_waits_; }

 private:
  Result<void> CallDriver(Range allocation) const;
  // These need mutex_. The first says whether the allocation has gone by now.
  Result<bool> FreeOnThread(Range allocation);
  void SetLeaving(Range allocation);

  Backend& backend_;
  Sharing* const sharing_;
  const Kind kind_;
  const bool free_waits_;

  Mutex mutex_;
  BlockingThread thread_;
  Range leaving_;
  std::atomic<std::size_t> leaving_bytes_ = 0;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_BACKING_DRIVER_MEMORY_H_
