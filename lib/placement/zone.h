// Small and large blocks are kept apart, each zone in addresses of its own. A small block
// that outlives its neighbours then holds a small page or slab, and not a large one.
#ifndef USMM_LIB_PLACEMENT_ZONE_H_
#define USMM_LIB_PLACEMENT_ZONE_H_

#include <array>
#include <cstddef>

#include "lib/base/range.h"

namespace usmm::internal {

enum Zone : unsigned { kSmallZone, kLargeZone };

inline constexpr std::array<Zone, 2> kAllZones = {kSmallZone, kLargeZone};

constexpr Zone Other(Zone zone) { return zone == kSmallZone ? kLargeZone : kSmallZone; }

template <typename T>
using PerZone = std::array<T, kAllZones.size()>;

inline constexpr std::size_t kLargestSmallBlock = kMiB;

}  // namespace usmm::internal

#endif  // USMM_LIB_PLACEMENT_ZONE_H_
