// Memory as ordinary driver allocations, for where pages cannot be mapped. A slab cannot grow or
// move, and goes back only when all of it is idle.
#ifndef USMM_LIB_BACKING_SLABS_H_
#define USMM_LIB_BACKING_SLABS_H_

#include <cstddef>
#include <map>
#include <vector>

#include "lib/backing/driver_memory.h"
#include "lib/backing/idle_memory.h"
#include "lib/backing/supply.h"
#include "lib/base/mutex.h"

namespace usmm::internal {

// One thread at a time may call Grow, Release and reserved_bytes. Any may call the rest meanwhile.
class Slabs {
 public:
  Slabs(Backend& backend, Kind kind, bool shareable, IdleMemory& idle, const MemoryEvents& events);

  // As those of Heap.
  Result<void> Grow(const Need& need, const Allowance& allowance, std::vector<Range>& gained);
  Result<void> Release(std::size_t bytes);
  void Abandon() const;
  std::size_t reserved_bytes() const { return reserved_bytes_ + memory_.leaving_bytes(); }

  void NoteFinishedFree() { memory_.NoteFinishedFree(); }
  bool free_waits() const { return memory_.free_waits(); }
  // Whether Release has something to give back.
  bool AnyIdle() const;
  // The driver's allocation around an address of some slab.
  Range SlabAround(Address address) const;

 private:
  using SlabMap = std::map<Address, Address>;  // Begin to end, as the driver gave them.

  std::size_t ChooseSize(const Need& need, std::size_t least, const Allowance& allowance) const;
  bool IsIdle(Range slab) const;
  std::vector<Range> IdleSlabs() const;
  Result<bool> ReleaseSlab(Range slab);

  DriverMemory memory_;
  IdleMemory& idle_;
  const MemoryEvents& events_;
  const bool on_device_;
  std::size_t reserved_bytes_ = 0;
  std::size_t last_need_ = 0;  // Of the latest slab for large blocks.
  int rises_in_a_row_ = 0;     // Of that need.
  // Real drivers align large allocations to a granule, but do not promise to. Slabs are padded once
  // the driver has shown that it does not.
  std::size_t padding_ = 0;

  mutable Mutex mutex_;  // Before that of the idle memory. Never held across a driver call.
  SlabMap slabs_ USMM_GUARDED_BY(mutex_);
};

}  // namespace usmm::internal

#endif  // USMM_LIB_BACKING_SLABS_H_
