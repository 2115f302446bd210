// Blocks of very different sizes are kept apart, each zone in addresses of its own. A small block
// that outlives its neighbours then holds a small page or slab, and not a large one.
#ifndef USMM_LIB_PLACEMENT_ZONE_H_
#define USMM_LIB_PLACEMENT_ZONE_H_

#include <array>
#include <cstddef>

#include "lib/base/range.h"

namespace usmm::internal {

// Only pools on slabs use the third. Pages can leave the middle of a range, and slabs cannot.
enum Zone : unsigned { kSmallZone, kLargeZone, kHugeZone };

inline constexpr std::array<Zone, 3> kAllZones = {kSmallZone, kLargeZone, kHugeZone};

template <typename T>
using PerZone = std::array<T, kAllZones.size()>;

inline constexpr std::size_t kLargestSmallBlock = kMiB;

}  // namespace usmm::internal

#endif  // USMM_LIB_PLACEMENT_ZONE_H_
