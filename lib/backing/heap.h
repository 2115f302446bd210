// Owns an arena's addresses and the memory behind them, as pages or as slabs.
#ifndef USMM_LIB_BACKING_HEAP_H_
#define USMM_LIB_BACKING_HEAP_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "lib/backing/idle_memory.h"
#include "lib/backing/pages.h"
#include "lib/backing/slabs.h"
#include "lib/backing/supply.h"
#include "lib/base/mutex.h"
#include "lib/base/relaxed.h"

namespace usmm::internal {

// Thread-safe. Whatever calls the driver needs the supply mutex, and nothing else does. So a thread
// that is stuck in the driver holds up no request that the pool's own memory can serve.
class Heap {
 public:
  struct Options {
    Kind kind = Kind::kDevice;
    Backing backing = Backing::kAuto;
    bool shareable = false;
    std::size_t capacity = 0;  // The most that the device could ever give.
  };

  Heap(Backend& backend, const Options& options, MemoryEvents events);

  IdleMemory& idle() { return idle_; }

  // Appends to `gained` what its caller needs, beside its holdings, to meet the need, and returns
  // how many pages that moved. Another thread may take some of it first, so the caller checks. What
  // is in `gained` is the caller's even after a failure, and is as idle as the holdings are. If the
  // limit is what prevents growth, the error is NoRoom.
  Result<std::size_t> Grow(const Need& need, Allowance allowance, const Holdings& holdings,
                           std::vector<Range>& gained) USMM_REQUIRES(supply_mutex);
  // Gives back idle memory until `bytes` have gone, and returns how many did. Unless `may_wait`, it
  // keeps what the driver would wait for the whole device to free.
  Result<std::size_t> Release(std::size_t bytes, bool may_wait) USMM_REQUIRES(supply_mutex);
  // Calls on_release for all of its memory, and gives none back.
  void Abandon() const USMM_REQUIRES(supply_mutex);
  Result<void> SetPeerAccess(const std::shared_ptr<Backend>& peer, bool allowed)
      USMM_REQUIRES(supply_mutex);

  // Whether it grows by pages, and whether those can move while work still uses them.
  bool maps_pages() const { return maps_pages_; }
  bool moves_busy_pages() const {
    return maps_pages_ && can_map_twice_ && !too_many_old_addresses_;
  }
  Range SlabAround(Address address) const { return slabs_.SlabAround(address); }
  bool release_would_wait() const { return slabs_.free_waits() && slabs_.AnyIdle(); }

  std::size_t reserved_bytes() const { return reserved_bytes_; }
  std::size_t peak_reserved_bytes() const { return peak_reserved_bytes_; }
  void ResetPeak() { peak_reserved_bytes_ = reserved_bytes(); }

  Mutex supply_mutex;

 private:
  std::size_t CountReserved() const USMM_REQUIRES(supply_mutex);
  void Recount() USMM_REQUIRES(supply_mutex);

  const MemoryEvents events_;
  IdleMemory idle_;
  std::optional<Pages> pages_ USMM_GUARDED_BY(supply_mutex);
  Slabs slabs_;
  const bool pages_only_;
  bool can_map_twice_ = false;
  bool pages_work_ USMM_GUARDED_BY(supply_mutex) = false;
  Relaxed<bool> too_many_old_addresses_ = false;  // They pile up behind a stalled stream.
  Relaxed<bool> maps_pages_ = false;
  Relaxed<std::size_t> reserved_bytes_;
  Relaxed<std::size_t> peak_reserved_bytes_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_BACKING_HEAP_H_
