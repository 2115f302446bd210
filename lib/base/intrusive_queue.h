#ifndef USMM_LIB_BASE_INTRUSIVE_QUEUE_H_
#define USMM_LIB_BASE_INTRUSIVE_QUEUE_H_

#include <cstddef>
#include <mutex>

#include "lib/base/relaxed.h"

namespace usmm::internal {

// A queue whose links are inside its items, so that it never allocates. Thread-safe. Its mutex is a
// leaf that a fork does not hold, so call it only under a lock that a fork does hold.
template <typename T>
class IntrusiveQueue {
 public:
  class Link {
   public:
    explicit Link(T* item) : item_(item) {}
    // Takes no lock.
    bool queued() const { return queued_; }

   private:
    friend class IntrusiveQueue;

    Relaxed<bool> queued_;
    T* const item_;
    Link* prev_ = this;
    Link* next_ = this;
  };

  std::size_t size() const { return size_; }

  // Does nothing if the item is queued already.
  void Push(Link& link) {
    if (link.queued()) return;
    const std::lock_guard lock(mutex_);
    if (link.queued()) return;
    link.prev_ = ends_.prev_;
    link.next_ = &ends_;
    ends_.prev_ = ends_.prev_->next_ = &link;
    link.queued_ = true;
    size_ += 1;
  }

  // The oldest item, or null.
  T* Pop() {
    const std::lock_guard lock(mutex_);
    Link& oldest = *ends_.next_;
    Unlink(oldest);
    return oldest.item_;
  }

  void Remove(Link& link) {
    const std::lock_guard lock(mutex_);
    Unlink(link);
  }

 private:
  void Unlink(Link& link) {
    if (!link.queued()) return;
    link.prev_->next_ = link.next_;
    link.next_->prev_ = link.prev_;
    link.queued_ = false;
    size_ -= 1;
  }

  std::mutex mutex_;
  Link ends_{nullptr};
  Relaxed<std::size_t> size_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_BASE_INTRUSIVE_QUEUE_H_
