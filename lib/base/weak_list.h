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

  void Add(const std::shared_ptr<T>& object, const void* group = nullptr) {
    const Lock lock(mutex_);
    std::erase_if(objects_, [](const Entry& entry) { return entry.object.expired(); });
    objects_.push_back({object, group});
    size_ = objects_.size();
  }

  // At least the number of those living.
  std::size_t size_bound() const { return size_; }

  // Oldest first. Those of other groups are not held, even for a moment.
  Held Living(const void* group = nullptr) {
    Held held;
    const Lock lock(mutex_);
    held.reserve(objects_.size());
    for (const Entry& entry : objects_) {
      if (entry.group != group) continue;
      if (std::shared_ptr<T> strong = entry.object.lock()) held.push_back(std::move(strong));
    }
    return held;
  }

 private:
  struct Entry {
    std::weak_ptr<T> object;
    const void* group;
  };

  Mutex mutex_;
  std::vector<Entry> objects_;
  Relaxed<std::size_t> size_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_BASE_WEAK_LIST_H_
