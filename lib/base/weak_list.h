#ifndef USMM_LIB_BASE_WEAK_LIST_H_
#define USMM_LIB_BASE_WEAK_LIST_H_

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "lib/base/mutex.h"
#include "lib/base/relaxed.h"

namespace usmm::internal {

// Lists objects without keeping them alive. Thread-safe; its mutex is a leaf.
template <typename T>
class WeakList {
 public:
  using Held = absl::InlinedVector<std::shared_ptr<T>, 4>;

  void Add(const std::shared_ptr<T>& object) {
    const Lock lock(mutex_);
    std::erase_if(objects_, [](const std::weak_ptr<T>& weak) { return weak.expired(); });
    objects_.push_back(object);
    size_ = objects_.size();
  }

  // At least the number of those living.
  std::size_t size_bound() const { return size_; }

  // Oldest first.
  Held Living() {
    Held held;
    const Lock lock(mutex_);
    held.reserve(objects_.size());
    for (const std::weak_ptr<T>& weak : objects_) {
      if (std::shared_ptr<T> strong = weak.lock()) held.push_back(std::move(strong));
    }
    return held;
  }

 private:
  Mutex mutex_;
  std::vector<std::weak_ptr<T>> objects_;
  Relaxed<std::size_t> size_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_BASE_WEAK_LIST_H_
