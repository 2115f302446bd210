#ifndef USMM_LIB_PLACEMENT_ROUNDING_H_
#define USMM_LIB_PLACEMENT_ROUNDING_H_

#include <cstddef>

#include "lib/base/range.h"
#include "lib/placement/bins.h"

namespace usmm::internal {

// How a request becomes the addresses that its block takes.
struct Rounding {
  std::size_t unit = kSmallestUnit;    // A power of two.
  std::size_t padding = 0;             // After every block.
  std::size_t coarse_from = SIZE_MAX;  // From this size up, blocks take whole granules.

  std::size_t Footprint(std::size_t bytes) const {
    return AlignUp(bytes + padding, bytes >= coarse_from ? kGranule : unit);
  }
};

}  // namespace usmm::internal

#endif  // USMM_LIB_PLACEMENT_ROUNDING_H_
