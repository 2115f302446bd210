// A standard allocator and a std::pmr::memory_resource, for host and shared memory.
//
//   std::vector<float, usmm::Allocator<float>> x(count);  // Shared memory of the best device.
//
//   usmm::MemoryResource pinned(device.pool(usmm::Kind::kHost), stream);
//   std::pmr::vector<float> y(count, &pinned);
//
// Without a stream, memory is freed as by Free, which is safe whatever work still uses it. With
// one, it is freed on that stream. A refused request throws BadAlloc. Containers touch their
// elements on the host, so a pool of device memory is refused with Exception.
#ifndef USMM_ALLOCATOR_H_
#define USMM_ALLOCATOR_H_

#include <algorithm>
#include <cstddef>
#include <memory_resource>
#include <optional>
#include <type_traits>
#include <utility>

#include "usmm/adapter.h"
#include "usmm/export.h"
#include "usmm/pool.h"
#include "usmm/stream.h"

namespace usmm {

template <typename T>
class Allocator {
 public:
  using value_type = T;
  // Memory moves together with its allocator. A copy stays in the memory of its destination.
  using propagate_on_container_move_assignment = std::true_type;
  using propagate_on_container_swap = std::true_type;

  Allocator() : Allocator(DefaultDevice().pool(Kind::kShared)) {}
  Allocator(const Pool& pool, std::optional<Stream> stream = std::nullopt)
      : source_(internal::RequireHostReachable(pool), std::move(stream)) {}
  template <typename U>
  Allocator(const Allocator<U>& other) noexcept : source_(other.source_) {}

  [[nodiscard]] T* allocate(std::size_t count) const {
    return static_cast<T*>(source_.Allocate(count, sizeof(T), alignof(T)));
  }
  void deallocate(T* block, std::size_t /*count*/) const noexcept { source_.Free(block); }

  const Pool& pool() const { return source_.pool(); }

  template <typename U>
  bool operator==(const Allocator<U>& other) const noexcept {
    return source_ == other.source_;
  }
  template <typename U>
  bool operator!=(const Allocator<U>& other) const noexcept {
    return !(*this == other);
  }

 private:
  template <typename U>
  friend class Allocator;

  internal::Source source_;
};

class USMM_API MemoryResource final : public std::pmr::memory_resource {
 public:
  explicit MemoryResource(const Pool& pool, std::optional<Stream> stream = std::nullopt)
      : source_(internal::RequireHostReachable(pool), std::move(stream)) {}

  const Pool& pool() const { return source_.pool(); }

 private:
  // A memory_resource never returns null, even for no bytes.
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    return source_.Allocate(std::max<std::size_t>(bytes, 1), 1, alignment);
  }
  void do_deallocate(void* block, std::size_t /*bytes*/, std::size_t /*alignment*/) override {
    source_.Free(block);
  }
  bool do_is_equal(const memory_resource& other) const noexcept override;

  internal::Source source_;
};

}  // namespace usmm

#endif  // USMM_ALLOCATOR_H_
