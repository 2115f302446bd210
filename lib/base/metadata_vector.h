#ifndef USMM_LIB_BASE_METADATA_VECTOR_H_
#define USMM_LIB_BASE_METADATA_VECTOR_H_

#include <cstddef>
#include <memory>
#include <new>
#include <vector>

#include "lib/base/range.h"
#include "lib/base/system.h"

namespace usmm::internal {

// Puts large tables on huge pages. They are read at random, so with a million blocks every request
// would otherwise miss the TLB as well as the cache.
template <typename T>
struct HugePageAllocator {
  using value_type = T;
  static constexpr std::size_t kHugePage = 2 * kMiB;

  HugePageAllocator() = default;
  template <typename U>
  explicit HugePageAllocator(const HugePageAllocator<U>&) {}

  T* allocate(std::size_t count) {
    if (count * sizeof(T) < kHugePage) return std::allocator<T>().allocate(count);
    const Result<void*> table = system::Map(count * sizeof(T), kHugePage);
    if (!table) throw std::bad_alloc();
    system::PreferHugePages(*table, count * sizeof(T));
    return static_cast<T*>(*table);
  }

  void deallocate(T* table, std::size_t count) {
    if (count * sizeof(T) < kHugePage) return std::allocator<T>().deallocate(table, count);
    system::Unmap(table, count * sizeof(T));
  }

  friend bool operator==(HugePageAllocator, HugePageAllocator) { return true; }
};

template <typename T>
using MetadataVector = std::vector<T, HugePageAllocator<T>>;

}  // namespace usmm::internal

#endif  // USMM_LIB_BASE_METADATA_VECTOR_H_
