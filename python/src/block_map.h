// A hash table from a block's address to a small value.
//
// It is on the path of every request of a side stream. std::unordered_map would allocate for each
// entry there, and Abseil's maps are left broken if an insertion throws.
#ifndef USMM_PYTHON_SRC_BLOCK_MAP_H_
#define USMM_PYTHON_SRC_BLOCK_MAP_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

namespace usmm::python {

// Linear probing, at most half full. Not thread-safe.
template <typename Value>
class BlockMap {
 public:
  bool empty() const { return size_ == 0; }

  // `block` is not null. If this throws, nothing has changed.
  void Set(const void* block, Value value) {
    if (2 * size_ >= slots_.size()) Grow();
    Slot& slot = slots_[Find(block)];
    if (slot.block == nullptr) ++size_;
    slot = {block, value};
  }

  std::optional<Value> Take(const void* block) noexcept {
    if (empty()) return std::nullopt;
    std::size_t hole = Find(block);
    if (slots_[hole].block == nullptr) return std::nullopt;
    const Value value = slots_[hole].value;
    // A search stops at an empty slot, so the entries that had to pass this one move up.
    for (std::size_t at = Wrap(hole + 1); slots_[at].block != nullptr; at = Wrap(at + 1)) {
      if (Wrap(at - HomeOf(slots_[at].block)) < Wrap(at - hole)) continue;
      slots_[hole] = slots_[at];
      hole = at;
    }
    slots_[hole] = {};
    --size_;
    return value;
  }

 private:
  struct Slot {
    const void* block = nullptr;
    Value value = {};
  };

  std::size_t Wrap(std::size_t index) const { return index & (slots_.size() - 1); }

  std::size_t HomeOf(const void* block) const {
    constexpr std::uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
    return Wrap(reinterpret_cast<std::uintptr_t>(block) * kGoldenRatio >> 32);
  }

  // The block's slot, or the empty one where it belongs.
  std::size_t Find(const void* block) const {
    std::size_t at = HomeOf(block);
    while (slots_[at].block != nullptr && slots_[at].block != block) at = Wrap(at + 1);
    return at;
  }

  void Grow() {
    constexpr std::size_t kFewestSlots = 1024;
    std::vector<Slot> old(std::max(2 * slots_.size(), kFewestSlots));
    old.swap(slots_);
    for (const Slot& slot : old) {
      if (slot.block != nullptr) slots_[Find(slot.block)] = slot;
    }
  }

  std::vector<Slot> slots_;  // None, or a power of two of them.
  std::size_t size_ = 0;
};

}  // namespace usmm::python

#endif  // USMM_PYTHON_SRC_BLOCK_MAP_H_
