// Finds a block by its first address: the table that checks every free.
//
// A general hash map takes two cache misses to reach a value, one for the control bytes and one for
// the slot, and with many live blocks misses are the whole cost of a free. This takes one.
#ifndef USMM_LIB_PLACEMENT_BLOCK_INDEX_H_
#define USMM_LIB_PLACEMENT_BLOCK_INDEX_H_

#include <cstddef>
#include <cstdint>

#include "lib/base/metadata_vector.h"
#include "lib/base/range.h"
#include "lib/placement/bins.h"

namespace usmm::internal {

// Open addressing with linear probing. Not thread-safe.
class BlockIndex {
 public:
  struct alignas(16) Entry {
    Address key = 0;  // The address, with the user's flags below kSmallestUnit. 0 if vacant.
    std::uint32_t node = 0;
    std::uint32_t bytes = 0;

    Address address() const { return AlignDown(key, kSmallestUnit); }
  };

  BlockIndex();

  // The address's entry, or a vacant one. Valid until the next change.
  Entry& Find(Address address) {
    std::size_t slot = Home(address);
    while (entries_[slot].address() != address && entries_[slot].key != 0)
      slot = (slot + 1) & mask_;
    return entries_[slot];
  }

  // The entry with exactly this key, if it has no flags. Null for any other address.
  Entry* FindKey(Address address) {
    if (address % kSmallestUnit != 0) return nullptr;
    for (std::size_t slot = Home(address); entries_[slot].key != 0; slot = (slot + 1) & mask_) {
      if (entries_[slot].key == address) return &entries_[slot];
    }
    return nullptr;
  }

  // Insert needs room.
  bool has_room() const { return room_ > 0; }
  void Grow();
  // Whether Shrink would give back most of a large table.
  bool is_oversized() const;
  void Shrink();

  void Insert(const Entry& entry) {
    std::size_t slot = Home(entry.address());
    while (entries_[slot].key != 0) slot = (slot + 1) & mask_;
    entries_[slot] = entry;
    --room_;
  }

  // Moves later entries back, so that no tombstones build up.
  void Erase(Entry& entry) {
    Entry* entries = entries_.data();
    auto hole = static_cast<std::size_t>(&entry - entries);
    for (std::size_t slot = (hole + 1) & mask_; entries[slot].key != 0; slot = (slot + 1) & mask_) {
      if (((slot - Home(entries[slot].address())) & mask_) >= ((slot - hole) & mask_)) {
        entries[hole] = entries[slot];
        hole = slot;
      }
    }
    entries[hole].key = 0;
    ++room_;
  }

  // Vacant ones among them.
  const MetadataVector<Entry>& entries() const { return entries_; }
  std::size_t slots() const { return entries_.size(); }

 private:
  std::size_t size() const;
  void Rehash(std::size_t slots);

  // Fibonacci hashing.
  std::size_t Home(Address address) const { return (address * 0x9E3779B97F4A7C15) >> shift_; }

  MetadataVector<Entry> entries_;
  std::size_t mask_ = 0;
  int shift_ = 0;
  std::size_t room_ = 0;  // Insertions left before the table grows.
};

}  // namespace usmm::internal

#endif  // USMM_LIB_PLACEMENT_BLOCK_INDEX_H_
