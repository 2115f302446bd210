// Memory as plain driver allocations, for where pages cannot be mapped. A slab cannot grow or move,
// and goes back only when all of it is idle.
#ifndef USMM_LIB_BACKING_SLABS_H_
#define USMM_LIB_BACKING_SLABS_H_

#include <cstddef>
#include <functional>
#include <map>

#include "lib/backing/plain_memory.h"
#include "lib/backing/supply.h"

namespace usmm::internal {

class Slabs {
 public:
  Slabs(Backend& backend, Kind kind, bool shareable, Stock& stock)
      : memory_(backend, kind, shareable), stock_(stock) {}

  // As those of Pages.
  Result<void> Grow(const Need& need, const Allowance& allowance);
  Result<void> Release(std::size_t bytes);
  std::size_t reserved_bytes() const { return reserved_bytes_ + memory_.leaving_bytes(); }
  void ForEach(const std::function<void(Range)>& visit) const {
    for (const auto& [begin, end] : slabs_) visit({begin, end});
  }

  void NoteFinishedFree() { memory_.NoteFinishedFree(); }
  bool free_waits() const { return memory_.free_waits(); }
  // Whether Release has something to give back.
  bool AnyIdle() const;
  // The driver's allocation around an address of some slab.
  Range SlabAround(Address address) const;

 private:
  using SlabMap = std::map<Address, Address>;  // Begin to end, as the driver gave them.

  bool IsIdle(Range slab) const;

  PlainMemory memory_;
  Stock& stock_;
  SlabMap slabs_;
  std::size_t reserved_bytes_ = 0;
  // Real drivers align large allocations to a granule, but do not promise to. Slabs are padded once
  // the driver has shown that it does not.
  std::size_t padding_ = 0;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_BACKING_SLABS_H_
