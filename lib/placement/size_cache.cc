#include "lib/placement/size_cache.h"

#include <algorithm>
#include <bit>

namespace usmm::internal {

// Size classes are so few that larger ones can be kept as well.
SizeCache::SizeCache(const Rounding& rounding, std::size_t budget)
    : largest_(rounding.size_classes ? kMiB : 64 * kKiB),
      size_classes_(rounding.size_classes),
      unit_bits_(std::countr_zero(rounding.unit)),
      budget_(budget),
      stacks_(1 + (size_classes_ ? BinMap::BinOf(largest_) : largest_ >> unit_bits_)) {
  constexpr std::size_t kDeepest = 64;
  const Rounding unpadded = {rounding.unit, 0, rounding.size_classes};
  std::vector<std::size_t> sizes = {rounding.unit};
  while (sizes.back() < largest_) sizes.push_back(unpadded.Footprint(sizes.back() + 1));

  std::uint32_t bottom = 0;
  for (const std::size_t size : sizes) {
    const auto depth = static_cast<std::uint32_t>(std::min(kDeepest, budget / sizes.size() / size));
    StackFor(size) = {bottom, bottom, bottom + depth};
    bottom += depth;
  }
  blocks_.resize(bottom);
}

}  // namespace usmm::internal
