// The addresses that one pool has reserved for its pages.
//
// A page that moves needs vacant addresses, so a pool reserves several times what it can hold. But
// beyond a share of the process's addresses, pools reserve only as they grow.
#ifndef USMM_LIB_BACKING_ADDRESS_SPACE_H_
#define USMM_LIB_BACKING_ADDRESS_SPACE_H_

#include <cstddef>
#include <vector>

#include "absl/functional/function_ref.h"
#include "lib/backing/supply.h"

namespace usmm::internal {

// Not thread-safe.
class AddressSpace {
 public:
  struct Region {
    Range range;  // It never touches another region.
    Zone zone;
  };

  AddressSpace(PageMapper& mapper, std::size_t granularity)
      : mapper_(mapper), granularity_(granularity) {}
  AddressSpace(const AddressSpace&) = delete;
  AddressSpace& operator=(const AddressSpace&) = delete;

  // Adds a region that can meet the need, in a pool that may hold `limit` bytes. kUnsupported if no
  // addresses are to be had.
  Result<Range> Extend(const Need& need, std::size_t limit);
  // Gives back regions. Nothing may be mapped in those.
  void RemoveIf(absl::FunctionRef<bool(Range)> is_unused);

  const std::vector<Region>& regions() const { return regions_; }

 private:
  std::size_t BytesToReserve(const Need& need, std::size_t limit) const;

  PageMapper& mapper_;
  const std::size_t granularity_;
  std::vector<Region> regions_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_BACKING_ADDRESS_SPACE_H_
