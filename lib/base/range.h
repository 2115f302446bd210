// Addresses as numbers. Device memory is never read through them.
#ifndef USMM_LIB_BASE_RANGE_H_
#define USMM_LIB_BASE_RANGE_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace usmm::internal {

using Address = std::uintptr_t;

inline constexpr std::size_t kKiB = std::size_t{1} << 10;
inline constexpr std::size_t kMiB = std::size_t{1} << 20;
inline constexpr std::size_t kGiB = std::size_t{1} << 30;

// Arena memory lies below this. Linux hands out higher addresses only when asked to.
inline constexpr int kAddressBits = 48;
inline constexpr Address kAddressLimit = Address{1} << kAddressBits;

// The unit in which an arena's memory changes hands between streams.
inline constexpr int kGranuleBits = 16;
inline constexpr std::size_t kGranule = std::size_t{1} << kGranuleBits;

inline Address ToAddress(const void* pointer) { return reinterpret_cast<Address>(pointer); }
inline void* ToPointer(Address address) { return reinterpret_cast<void*>(address); }

// `alignment` is a power of two.
constexpr std::size_t AlignDown(std::size_t value, std::size_t alignment) {
  return value & ~(alignment - 1);
}
constexpr std::size_t AlignUp(std::size_t value, std::size_t alignment) {
  return AlignDown(value + alignment - 1, alignment);
}

constexpr std::size_t SaturatingSub(std::size_t a, std::size_t b) { return a > b ? a - b : 0; }

// [begin, end)
struct Range {
  Address begin = 0;
  Address end = 0;

  std::size_t size() const { return end - begin; }
  bool empty() const { return begin >= end; }
  bool Contains(Address address) const { return begin <= address && address < end; }
  bool Overlaps(Range other) const { return begin < other.end && other.begin < end; }
  // The part that lies inside `bounds`; may be empty.
  Range Clip(Range bounds) const {
    return {std::max(begin, bounds.begin), std::min(end, bounds.end)};
  }
  bool Fits(std::size_t bytes, std::size_t alignment) const {
    return AlignUp(begin, alignment) + bytes <= end;
  }
  // The whole granules inside; may be empty.
  Range Granules() const { return {AlignUp(begin, kGranule), AlignDown(end, kGranule)}; }

  friend bool operator==(const Range&, const Range&) = default;
};

// A range, and whether a driver allocation ends at either side of it. No block may span such a
// wall, even where the next allocation happens to begin at the same address.
struct Extent {
  Range range;
  bool wall_before = false;
  bool wall_after = false;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_BASE_RANGE_H_
