// Keeps the addresses of freed small blocks by exact size.
//
// With very many blocks, a merge misses the processor's cache at both neighbours and in their bins.
// A block that waits here for the next request of its size touches none of those.
#ifndef USMM_LIB_PLACEMENT_SIZE_CACHE_H_
#define USMM_LIB_PLACEMENT_SIZE_CACHE_H_

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "lib/base/range.h"

namespace usmm::internal {

// Sizes are multiples of the unit. Not thread-safe.
class SizeCache {
 public:
  static constexpr std::size_t kLargest = 64 * kKiB;

  // One that keeps nothing.
  SizeCache() = default;

  // Every size gets an equal share of the budget, so small ones, which are the commonest, get the
  // deepest stacks.
  SizeCache(std::size_t unit, std::size_t budget)
      : largest_(kLargest), unit_bits_(std::countr_zero(unit)), budget_(budget), stacks_(1) {
    constexpr std::size_t kDeepest = 64;
    const std::size_t share = budget / (kLargest / unit);
    for (std::size_t size = unit; size <= kLargest; size += unit) {
      const std::uint32_t bottom = stacks_.back().limit;
      const auto depth = static_cast<std::uint32_t>(std::min(kDeepest, share / size));
      stacks_.push_back({bottom, bottom, bottom + depth});
    }
    blocks_.resize(stacks_.back().limit);
  }

  std::size_t budget() const { return budget_; }

  // 0 if it has none.
  Address Pop(std::size_t size) {
    if (size > largest_) return 0;
    Stack& stack = stacks_[size >> unit_bits_];
    return stack.top > stack.bottom ? blocks_[--stack.top] : 0;
  }

  bool Push(std::size_t size, Address block) {
    if (size > largest_) return false;
    Stack& stack = stacks_[size >> unit_bits_];
    if (stack.top == stack.limit) return false;
    blocks_[stack.top++] = block;
    return true;
  }

  template <typename Function>
  void Drain(Function release) {
    for (Stack& stack : stacks_) {
      while (stack.top > stack.bottom) release(blocks_[--stack.top]);
    }
  }

 private:
  struct Stack {  // Positions in blocks_.
    std::uint32_t bottom = 0;
    std::uint32_t top = 0;
    std::uint32_t limit = 0;
  };

  std::size_t largest_ = 0;
  int unit_bits_ = 0;
  std::size_t budget_ = 0;
  std::vector<Stack> stacks_;
  std::vector<Address> blocks_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_PLACEMENT_SIZE_CACHE_H_
