#ifndef USMM_LIB_BASE_RELAXED_H_
#define USMM_LIB_BASE_RELAXED_H_

#include <atomic>

namespace usmm::internal {

// A value that is written under a lock and may be read without it. It costs what a plain one does.
template <typename T>
class Relaxed {
 public:
  constexpr Relaxed(T value = {}) : value_(value) {}

  T get() const { return value_.load(std::memory_order_relaxed); }
  operator T() const { return get(); }

  Relaxed& operator=(T value) {
    value_.store(value, std::memory_order_relaxed);
    return *this;
  }
  void operator+=(T delta) { *this = get() + delta; }
  void operator-=(T delta) { *this = get() - delta; }

 private:
  std::atomic<T> value_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_BASE_RELAXED_H_
