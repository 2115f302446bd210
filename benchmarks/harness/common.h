// Steps that churn and trace replay share.
#ifndef USMM_BENCHMARKS_HARNESS_COMMON_H_
#define USMM_BENCHMARKS_HARNESS_COMMON_H_

#include <algorithm>
#include <cstddef>
#include <functional>
#include <utility>
#include <vector>

#include "benchmarks/harness/player.h"

namespace usmm::bench {

inline double Percentile999(std::vector<float> times) {
  const auto rank = times.end() - 1 - static_cast<std::ptrdiff_t>(times.size() / 1000);
  std::nth_element(times.begin(), rank, times.end());
  return *rank;
}

// Plays `frees` by rising address: in any other order, a peer with a linear free list needs
// seconds.
inline void CleanUp(Player& player, Script frees, void** slots) {
  std::sort(frees.begin(), frees.end(), [slots](const Call& a, const Call& b) {
    return std::less<>()(slots[a.slot], slots[b.slot]);
  });
  player.Play(frees, slots);
  player.Synchronize();
}

}  // namespace usmm::bench

#endif  // USMM_BENCHMARKS_HARNESS_COMMON_H_
