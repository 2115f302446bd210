#ifndef USMM_LIB_PLACEMENT_ROUNDING_H_
#define USMM_LIB_PLACEMENT_ROUNDING_H_

#include <algorithm>
#include <bit>
#include <cstddef>

#include "lib/base/range.h"
#include "lib/placement/bins.h"
#include "lib/placement/zone.h"

namespace usmm::internal {

// How many addresses a request takes, and in which zone.
struct Rounding {
  std::size_t unit = kSmallestUnit;  // A power of two.
  std::size_t padding = 0;           // After every block.
  // Rounds up to eight sizes for each power of two, in steps of at most kLargestStep.
  bool size_classes = false;
  std::size_t large_above = kLargestSmallBlock;

  static constexpr std::size_t kLargestStep = 128 * kKiB;

  std::size_t Footprint(std::size_t bytes) const {
    bytes += padding;
    if (!size_classes) return AlignUp(bytes, unit);
    return AlignUp(bytes, std::bit_floor(std::min(bytes / 8, std::size_t{kLargestStep}) | unit));
  }

  Zone ZoneOf(std::size_t bytes) const { return bytes > large_above ? kLargeZone : kSmallZone; }
};

}  // namespace usmm::internal

#endif  // USMM_LIB_PLACEMENT_ROUNDING_H_
