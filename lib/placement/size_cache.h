// Keeps the addresses of freed small blocks by exact size.
//
// With very many blocks, a merge misses the processor's cache at both neighbours and in their bins.
// A block that waits here for the next request of its size touches none of those.
#ifndef USMM_LIB_PLACEMENT_SIZE_CACHE_H_
#define USMM_LIB_PLACEMENT_SIZE_CACHE_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "lib/base/range.h"
#include "lib/placement/rounding.h"

namespace usmm::internal {

// Sizes are footprints. Not thread-safe.
class SizeCache {
 public:
  // One that keeps nothing.
  SizeCache() = default;

  // Every size gets an equal share of the budget, so small ones, which are the commonest, get the
  // deepest stacks.
  SizeCache(const Rounding& rounding, std::size_t budget);

  std::size_t largest() const { return largest_; }
  std::size_t budget() const { return budget_; }

  // 0 if it has none.
  Address Pop(std::size_t size) {
    if (size > largest_) return 0;
    Stack& stack = StackFor(size);
    return stack.top > stack.bottom ? blocks_[--stack.top] : 0;
  }

  bool Push(std::size_t size, Address block) {
    if (size > largest_) return false;
    Stack& stack = StackFor(size);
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

  Stack& StackFor(std::size_t size) {
    return stacks_[size_classes_ ? BinMap::BinOf(size) : size >> unit_bits_];
  }

  std::size_t largest_ = 0;
  bool size_classes_ = false;
  int unit_bits_ = 0;
  std::size_t budget_ = 0;
  std::vector<Stack> stacks_;
  std::vector<Address> blocks_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_PLACEMENT_SIZE_CACHE_H_
