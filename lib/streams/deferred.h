#ifndef USMM_LIB_STREAMS_DEFERRED_H_
#define USMM_LIB_STREAMS_DEFERRED_H_

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <optional>
#include <utility>
#include <vector>

#include "lib/base/relaxed.h"
#include "lib/streams/timeline.h"

namespace usmm::internal {

// Freed memory that waits for points to pass. Not thread-safe, but for bytes().
//
// Its owner lists the points under its lock, polls them outside it, and takes what has passed under
// it again. So no driver call runs under the lock, and waiting memory is never out of sight.
template <typename Item>
class Deferred {
 public:
  struct Batch {
    Points after;
    std::vector<Item> items;
    std::size_t bytes = 0;
  };

  std::size_t bytes() const { return bytes_; }
  const std::vector<Batch>& batches() const { return batches_; }

  void Add(const Points& after, Item item, std::size_t bytes) {
    const auto oldest =
        batches_.rbegin() + std::min<std::ptrdiff_t>(kLookBack, std::ssize(batches_));
    const auto same = std::find_if(batches_.rbegin(), oldest,
                                   [&](const Batch& batch) { return batch.after == after; });
    Append(same != oldest ? *same : batches_.emplace_back(Batch{after, {}, 0}), std::move(item),
           bytes);
  }

  // The same for the present point of one timeline. A run of these touches no reference count.
  void Add(const std::shared_ptr<Timeline>& timeline, Item item, std::size_t bytes) {
    const Points* last = batches_.empty() ? nullptr : &batches_.back().after;
    if (last != nullptr && last->size() == 1 && last->front().timeline == timeline &&
        last->front().tick == timeline->now()) {
      return Append(batches_.back(), std::move(item), bytes);
    }
    Add(Points{Now(timeline)}, std::move(item), bytes);
  }

  // Appends the points that hold something back, and a passed one for a batch that is ready.
  void ListAwaited(Points& awaited) const {
    for (const Batch& batch : batches_) {
      const std::size_t before = awaited.size();
      for (const Point& point : batch.after) {
        if (!point.passed()) awaited.push_back(point);
      }
      if (awaited.size() == before && !batch.after.empty()) awaited.push_back(batch.after.front());
    }
  }

  // Removes the batches for whose points `is_safe` holds.
  template <typename Predicate>
  std::vector<Batch> Take(const Predicate& is_safe) {
    std::vector<Batch> taken;
    auto kept = batches_.begin();
    for (Batch& batch : batches_) {
      if (is_safe(batch.after)) {
        bytes_ -= taken.emplace_back(std::move(batch)).bytes;
      } else {
        if (&*kept != &batch) *kept = std::move(batch);
        ++kept;
      }
    }
    batches_.erase(kept, batches_.end());
    return taken;
  }

  // Removes the latest item for which `bytes_if_wanted(after, item)` is not 0.
  template <typename Function>
  std::optional<Item> TakeOne(Function bytes_if_wanted) {
    for (auto batch = batches_.rbegin(); batch != batches_.rend(); ++batch) {
      for (auto item = batch->items.rbegin(); item != batch->items.rend(); ++item) {
        const std::size_t bytes = bytes_if_wanted(batch->after, *item);
        if (bytes == 0) continue;
        Item taken = std::move(*item);
        batch->items.erase(std::next(item).base());
        batch->bytes -= bytes;
        bytes_ -= bytes;
        if (batch->items.empty()) batches_.erase(std::next(batch).base());
        return taken;
      }
    }
    return std::nullopt;
  }

 private:
  // How many recent batches a new item may join.
  static constexpr std::ptrdiff_t kLookBack = 8;

  void Append(Batch& batch, Item item, std::size_t bytes) {
    batch.items.push_back(std::move(item));
    batch.bytes += bytes;
    bytes_ += bytes;
  }

  std::vector<Batch> batches_;
  Relaxed<std::size_t> bytes_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_STREAMS_DEFERRED_H_
