#ifndef USMM_LIB_STREAMS_DEFERRED_H_
#define USMM_LIB_STREAMS_DEFERRED_H_

#include <cstddef>
#include <iterator>
#include <list>
#include <optional>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "lib/base/host_heap.h"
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
  // A list, so that batches change hands with no allocation.
  using Batches = std::list<Batch>;

  std::size_t bytes() const { return bytes_; }
  const Batches& batches() const { return batches_; }

  void Add(const Points& after, Item item, std::size_t bytes) {
    if (Batch* same = FindRecent(after)) return Append(*same, std::move(item), bytes);
    batches_.push_back({after, {std::move(item)}, bytes});
    bytes_ += bytes;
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

  // Takes over a list of one batch. It never throws.
  void Add(Batches& one) {
    const Batch& batch = one.front();
    bytes_ += batch.bytes;
    Batch* same = FindRecent(batch.after);
    const auto merge = [&] {
      same->items.insert(same->items.end(), batch.items.begin(), batch.items.end());
      same->bytes += batch.bytes;
    };
    if (same == nullptr || !IfHeapAllows(merge)) batches_.splice(batches_.end(), one);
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

  // Removes the batches for whose points `is_safe` holds. It never throws.
  template <typename Predicate>
  Batches Take(const Predicate& is_safe) {
    Batches taken;
    for (auto next = batches_.begin(); next != batches_.end();) {
      const auto batch = next++;
      if (!is_safe(batch->after)) continue;
      bytes_ -= batch->bytes;
      taken.splice(taken.end(), batches_, batch);
    }
    return taken;
  }

  // The same, one item at a time, for a `take` that may throw: that item and the rest then stay.
  // `take` returns the item's bytes.
  template <typename Predicate, typename Function>
  void Drain(const Predicate& is_safe, const Function& take) {
    for (auto batch = batches_.begin(); batch != batches_.end();) {
      if (!is_safe(batch->after)) {
        ++batch;
        continue;
      }
      {
        auto item = batch->items.begin();
        const absl::Cleanup drop = [&] { batch->items.erase(batch->items.begin(), item); };
        for (; item != batch->items.end(); ++item) {
          const std::size_t bytes = take(*item);
          batch->bytes -= bytes;
          bytes_ -= bytes;
        }
      }
      batch = batches_.erase(batch);
    }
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
  static constexpr int kLookBack = 8;

  Batch* FindRecent(const Points& after) {
    auto batch = batches_.rbegin();
    for (int looked = 0; looked < kLookBack && batch != batches_.rend(); ++looked, ++batch) {
      if (batch->after == after) return &*batch;
    }
    return nullptr;
  }

  void Append(Batch& batch, Item item, std::size_t bytes) {
    batch.items.push_back(std::move(item));
    batch.bytes += bytes;
    bytes_ += bytes;
  }

  Batches batches_;
  Relaxed<std::size_t> bytes_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_STREAMS_DEFERRED_H_
