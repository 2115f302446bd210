// The two things that the driver strategy can take memory from: a vendor's stream-ordered pool, or
// plain allocations.
#ifndef USMM_LIB_DRIVER_DRIVER_SOURCE_H_
#define USMM_LIB_DRIVER_DRIVER_SOURCE_H_

#include <cstddef>
#include <memory>

#include "lib/base/range.h"
#include "lib/strategy/allocator.h"
#include "lib/streams/device_streams.h"

namespace usmm::internal {

// Thread-safe.
class DriverSource : public Interface {
 public:
  // The vendor's pool, if that is what this is. It orders its own blocks on streams.
  virtual DriverPool* pool() const { return nullptr; }

  // At least `bytes` that are usable anywhere at once.
  virtual Result<Range> Allocate(std::size_t bytes, WaitBudget& budget) = 0;
  // Takes back an allocation that no work uses. It neither blocks nor throws, and keeps what it
  // cannot free yet.
  virtual void Recycle(Range allocation) = 0;
  virtual Result<void> Trim(std::size_t bytes_to_keep, bool may_wait) = 0;

  // Whether Allocate would find an allocation that was kept.
  virtual bool HasKept(std::size_t /*bytes*/) { return false; }
  // What Recycle has kept, and the driver has not taken back yet.
  virtual std::size_t kept_bytes() const = 0;
  virtual Allocator::ReleaseNeeds release_needs() const = 0;
  // Fails where the driver keeps no counters.
  virtual Result<DriverPool::Usage> Usage() = 0;
  virtual Result<void> ResetPeak() = 0;
};

Result<std::unique_ptr<DriverSource>> PooledSource(DeviceStreams& device,
                                                   std::unique_ptr<DriverPool> pool);
std::unique_ptr<DriverSource> DirectSource(Backend& backend, Kind kind, bool shareable);

}  // namespace usmm::internal

#endif  // USMM_LIB_DRIVER_DRIVER_SOURCE_H_
