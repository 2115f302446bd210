// The one rule for waste: a pool grows only while its reserved bytes stay near its peak of live
// bytes. Beyond that, idle memory pays for a request, wherever it lies.
//
// Three things excuse more: memory that unfinished work or a graph may still use, pages shared with
// live blocks, and slabs that cannot be freed without a stall.
#ifndef USMM_LIB_ARENA_WASTE_RULE_H_
#define USMM_LIB_ARENA_WASTE_RULE_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "lib/base/range.h"

namespace usmm::internal {

// What paying has cost a pool so far.
struct Strain {
  // Pages moved, MiB taken from other streams, and times that slabs were given up.
  std::size_t payments = 0;
  bool never_settles = false;

  // Notes moves of a pool that one or a few streams use, after its `allocations` so far. A program
  // that repeats itself soon needs few moves. One with random sizes goes on needing many.
  void NoteMoves(std::size_t pages, std::uint64_t allocations) {
    constexpr std::uint64_t kPeriod = 50000;
    constexpr std::uint64_t kAllocationsPerMove = 512;  // A move then adds about 150 ns to each.
    moves_in_period += pages;
    const std::uint64_t elapsed = allocations - period_start;
    if (elapsed < kPeriod) return;
    costly_periods = moves_in_period * kAllocationsPerMove > elapsed ? costly_periods + 1 : 0;
    never_settles |= costly_periods == 3;
    period_start = allocations;
    moves_in_period = 0;
  }

  std::uint64_t period_start = 0;
  std::size_t moves_in_period = 0;
  int costly_periods = 0;  // In a row.
};

// The reserved bytes up to which a pool grows freely. `peak_live` counts the request at hand.
//
// Paying takes time, so a pool that keeps paying is given more room: from 1.5% up to 4%, or 10% if
// its moves never die down.
inline std::size_t ToleratedBytes(std::size_t peak_live, const Strain& strain) {
  constexpr std::size_t kFewPages = 16 * kMiB;
  const std::size_t per_mille =
      strain.never_settles ? 100 : 15 + std::min<std::size_t>(strain.payments / 3, 25);
  return peak_live + std::max(peak_live / 1000 * per_mille, kFewPages);
}

// Some memory can be had back only through a fence over the whole device. That would break a
// capture which a bare handle has begun unseen, so where there are such handles it waits for this.
inline std::size_t FarTooManyBytes(std::size_t peak_live) { return 2 * peak_live + 256 * kMiB; }

// The idle bytes that other streams leave to a lane, unless memory has run out. The holes between
// its small blocks are working memory: to take them would only make busy streams pass the same
// bytes to and fro, and cut their memory into pieces too small to use.
inline std::size_t WorkingBytes(std::size_t live_blocks, std::size_t small_zone_bytes) {
  return std::min(live_blocks * kGranule, std::max(small_zone_bytes / 2, 512 * kKiB));
}

}  // namespace usmm::internal

#endif  // USMM_LIB_ARENA_WASTE_RULE_H_
