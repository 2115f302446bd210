// Which stream each of PyTorch's blocks is allocated and freed on.
//
// PyTorch's own streams are never destroyed, so they are adopted: a free on one records no fence,
// and record_stream covers its work up to the free, as PyTorch defines it. An external stream may
// be gone by the time that its tensor dies. Its handle is therefore never used at a free, and such
// a block is freed with Free, which is safe whatever stream still uses it.
#ifndef USMM_PYTHON_SRC_ADOPTED_STREAMS_H_
#define USMM_PYTHON_SRC_ADOPTED_STREAMS_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "python/src/block_map.h"
#include "python/src/framework_pool.h"
#include "usmm/usmm.h"

namespace usmm::python {

// An adopted stream, and the pool that it allocates from.
struct AdoptedStream {
  int device;
  void* handle;
  FrameworkPool* pool;
  Stream stream;
};

// How a block is freed: the arguments of internal::FreeInDestructor.
struct FreeRoute {
  std::uint64_t pool_serial = 0;
  const Stream* stream = nullptr;  // Null means Free.
};

// Thread-safe. A call that throws has changed nothing.
class AdoptedStreams {
 public:
  // Null unless the stream was adopted. It does not touch the handle.
  const AdoptedStream* Find(int device, void* handle) {
    const AdoptedStream* adopted = last_.load(std::memory_order_acquire);
    if (adopted != nullptr && adopted->handle == handle && adopted->device == device) [[likely]] {
      return adopted;
    }
    return Search(device, handle);
  }
  const AdoptedStream& Adopt(int device, void* handle);

  // The pool of a device, which counts as in use from now on. After a reset it is a new one, and
  // the streams of the old one are no longer found.
  FrameworkPool& UseDevice(int device);
  std::vector<int> DevicesInUse();

  // Blocks of the first stream need no FreeLaterBy, so a program with one stream looks nothing up.
  bool IsHome(const AdoptedStream* adopted) const {
    return adopted != nullptr && adopted == home_.load(std::memory_order_relaxed);
  }
  void FreeLaterBy(FreeRoute route, const void* block);
  // Whatever set `any_away_` for a block happens before that block's free.
  FreeRoute TakeRouteOf(const void* block) noexcept {
    return any_away_.load(std::memory_order_relaxed) ? TakeAway(block) : HomeRoute();
  }

  // For a fork.
  std::mutex& mutex() { return mutex_; }

 private:
  const AdoptedStream* Search(int device, void* handle);
  FreeRoute TakeAway(const void* block) noexcept;
  FreeRoute HomeRoute() const {
    const AdoptedStream* home = home_.load(std::memory_order_acquire);
    return home != nullptr ? FreeRoute{home->pool->serial(), &home->stream} : FreeRoute();
  }

  // These keep the mutex off the usual path.
  std::atomic<const AdoptedStream*> last_ = nullptr;
  std::atomic<const AdoptedStream*> home_ = nullptr;
  std::atomic<bool> any_away_ = false;

  std::mutex mutex_;  // Guards what follows. Never held across a call to usmm.
  std::map<std::pair<int, void*>, AdoptedStream> streams_;
  // Those from before a reset, which blocks still point to. An entry is never moved or destroyed.
  std::multimap<std::pair<int, void*>, AdoptedStream> retired_;
  std::map<int, FrameworkPool*> devices_;
  BlockMap<FreeRoute> away_;
};

}  // namespace usmm::python

#endif  // USMM_PYTHON_SRC_ADOPTED_STREAMS_H_
