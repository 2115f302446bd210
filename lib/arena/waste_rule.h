// The one rule for waste: a pool grows only while its reserved bytes stay near its peak of live
// bytes. Beyond that, idle memory pays for a request, wherever it lies.
//
// Three things excuse more: memory that unfinished work or a graph may still use, pages shared with
// live blocks, and slabs that cannot be freed without a stall.
#ifndef USMM_LIB_ARENA_WASTE_RULE_H_
#define USMM_LIB_ARENA_WASTE_RULE_H_

#include <algorithm>
#include <cstddef>

#include "lib/base/range.h"

namespace usmm::internal {

// The reserved bytes up to which a pool grows freely. `peak_live` counts the request at hand.
//
// Paying has a cost in time, so a pool that keeps paying is given more room, from 1.5% up to 3.5%.
// `strain` counts the pages that it has moved, and the times that it has given up slabs.
inline std::size_t ToleratedBytes(std::size_t peak_live, std::size_t strain) {
  constexpr std::size_t kFewPages = 16 * kMiB;
  const std::size_t per_mille = 15 + std::min<std::size_t>(strain / 4, 20);
  return peak_live + std::max(peak_live / 1000 * per_mille, kFewPages);
}

// Some memory can be had back only through a fence over the whole device. That would break a
// capture which a bare handle has begun unseen, so where there are such handles it waits for this
// much waste.
inline std::size_t FarTooManyBytes(std::size_t peak_live) { return 2 * peak_live + 256 * kMiB; }

// The idle bytes that other streams leave to a lane, unless memory has run out. The holes between
// its small blocks are working memory: to take them would only make busy streams pass the same
// bytes to and fro. Whole pages are never left.
inline std::size_t WorkingBytes(std::size_t live_blocks, std::size_t small_zone_bytes) {
  return std::min(live_blocks * kGranule, std::max(small_zone_bytes / 4, 512 * kKiB));
}

}  // namespace usmm::internal

#endif  // USMM_LIB_ARENA_WASTE_RULE_H_
