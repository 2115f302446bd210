// Lets a free succeed when the host's heap has no room to note what the block waits for, or the
// driver will not clear the block's advice.
//
// The block is parked: it stops being live, which needs no memory, and stays out of use. A later
// call finishes the free. By then its stream is no longer known, so it waits for all work.
#ifndef USMM_LIB_FRONT_PARKED_FREES_H_
#define USMM_LIB_FRONT_PARKED_FREES_H_

#include <cstddef>

#include "lib/base/mutex.h"
#include "lib/base/relaxed.h"
#include "lib/strategy/allocator.h"
#include "lib/streams/capture_group.h"

namespace usmm::internal {

// Of one pool. Thread-safe; its mutex comes before all of the strategy's. Nothing here throws.
class ParkedFrees {
 public:
  ParkedFrees(Allocator& allocator, bool needed_after_fork)
      : allocator_(allocator), mutex_(needed_after_fork) {}

  bool any() const { return any_; }

  // `stream` is that of FreeAsync, with its handle, or null.
  Result<void> Park(const Block& block, const StreamState* stream, NativeStream handle);
  // Finishes the frees that it can, and returns their bytes.
  std::size_t Finish();

 private:
  Result<void> FinishOne(const Block& block);

  Allocator& allocator_;
  Mutex mutex_;
  Relaxed<bool> any_ = false;
  GraphLifetime* graphs_ = nullptr;  // What the blocks also wait for, if anything.
};

}  // namespace usmm::internal

#endif  // USMM_LIB_FRONT_PARKED_FREES_H_
