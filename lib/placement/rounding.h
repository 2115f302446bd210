#ifndef USMM_LIB_PLACEMENT_ROUNDING_H_
#define USMM_LIB_PLACEMENT_ROUNDING_H_

#include <algorithm>
#include <bit>
#include <cstddef>

#include "lib/base/range.h"
#include "lib/placement/bins.h"

namespace usmm::internal {

// How a request becomes the addresses that its block takes.
struct Rounding {
  std::size_t unit = kSmallestUnit;  // A power of two.
  std::size_t padding = 0;           // After every block.
  // Eight sizes to each power of two, in steps of at most kLargestStep.
  bool graded = false;

  static constexpr std::size_t kLargestStep = 128 * kKiB;

  std::size_t Footprint(std::size_t bytes) const {
    bytes += padding;
    if (!graded) return AlignUp(bytes, unit);
    return AlignUp(bytes, std::min(std::bit_floor(bytes / 8 | unit), kLargestStep));
  }
};

}  // namespace usmm::internal

#endif  // USMM_LIB_PLACEMENT_ROUNDING_H_
