#ifndef USMM_LIB_STREAMS_DEFERRED_H_
#define USMM_LIB_STREAMS_DEFERRED_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "lib/base/host_heap.h"
#include "lib/base/relaxed.h"
#include "lib/streams/timeline.h"

namespace usmm::internal {

// How many of a Deferred's queues a call looks at. Looking at a few in turn keeps a miss cheap when
// very many streams are stalled.
enum class Reach : bool { kNextFew, kAll };

// Freed memory that waits for points to pass. Not thread-safe, but for the two counts of bytes.
//
// Its owner lists the points under its lock, polls them outside it, and takes what has passed under
// it again. So no driver call runs under the lock, and waiting memory is never out of sight.
//
// Batches that wait for the same timelines form a queue, oldest first. If the first of a queue has
// to wait, so do the rest, and a look at all of them costs one step however long the queue is.
template <typename Item>
class Deferred {
  using Key = std::pair<std::uint64_t, Tick>;  // The queue, and the place in it.

 public:
  struct Batch {
    Points after;
    std::vector<Item> items;
    std::size_t bytes = 0;
  };
  // A map, so that batches change hands with no allocation.
  using Batches = std::multimap<Key, Batch>;
  using Node = typename Batches::node_type;

  std::size_t bytes() const { return bytes_; }
  // The part of those that waits for a graph.
  std::size_t graph_bytes() const { return graph_bytes_; }
  const Batches& batches() const { return batches_; }

  void Add(const Points& after, Item item, std::size_t bytes) {
    const Key key = KeyOf(after);
    if (Batch* same = Find(key, after)) {
      same->items.push_back(std::move(item));
      latest_ = same;
    } else {
      latest_ = &batches_.emplace(key, Batch{after, {std::move(item)}})->second;
    }
    Count(*latest_, bytes);
  }

  // The same for the present point of one timeline. A run of these touches no reference count.
  void Add(const std::shared_ptr<Timeline>& timeline, Item item, std::size_t bytes) {
    if (latest_ == nullptr || latest_->after.size() != 1 ||
        latest_->after[0].timeline != timeline || latest_->after[0].tick != timeline->now()) {
      return Add(Points{Now(timeline)}, std::move(item), bytes);
    }
    latest_->items.push_back(std::move(item));
    Count(*latest_, bytes);
  }

  // Takes over a batch that was made beforehand, with NewNode<Batches>. It never throws.
  void Add(Node node) {
    const std::size_t bytes = std::exchange(node.mapped().bytes, 0);
    const std::vector<Item>& items = node.mapped().items;
    node.key() = KeyOf(node.mapped().after);
    Batch* same = Find(node.key(), node.mapped().after);
    const auto merge = [&] { same->items.insert(same->items.end(), items.begin(), items.end()); };
    const bool merged = same != nullptr && IfHeapAllows(merge);
    Count(merged ? *same : batches_.insert(std::move(node))->second, bytes);
  }

  // Appends what the first and the last batch of each queue still wait for, and a passed point for
  // a batch that is ready.
  void ListAwaited(Points& awaited, Reach reach = Reach::kAll) const {
    const auto list = [&](const Points& after) {
      const std::size_t before = awaited.size();
      for (const Point& point : after) {
        if (!point.passed()) awaited.push_back(point);
      }
      if (awaited.size() == before && !after.empty()) awaited.push_back(after.front());
    };
    const Queues queues = QueuesIn(reach);
    for (auto first = batches_.lower_bound({queues.first, 0});
         first != batches_.end() && first->first.first <= queues.last;) {
      const auto end = batches_.upper_bound(EndOfQueue(first->first));
      list(first->second.after);
      if (std::prev(end) != first) list(std::prev(end)->second.after);
      first = end;
    }
  }

  // Removes batches from the front of each queue while `is_safe` holds for their points. It never
  // throws.
  template <typename Predicate>
  Batches Take(const Predicate& is_safe, Reach reach = Reach::kAll) {
    Batches taken;
    ForEachSafe(MoveOn(reach), is_safe, [&](auto entry) { taken.insert(Extract(entry)); });
    return taken;
  }

  // The same, one item at a time, for a `take` that may throw: that item and the rest then stay.
  // `take` is given an item and its points, and returns the item's bytes.
  template <typename Predicate, typename Function>
  void Drain(const Predicate& is_safe, const Function& take, Reach reach = Reach::kAll) {
    ForEachSafe(MoveOn(reach), is_safe, [&](auto entry) { DrainBatch(entry, take); });
  }

  // The same for all that waits for one timeline alone.
  template <typename Function>
  void DrainQueueOf(const Timeline& timeline, const Function& take) {
    const auto is_its = [&](const Points& after) {
      return after.size() == 1 && after[0].timeline.get() == &timeline;
    };
    ForEachSafe({timeline.serial(), timeline.serial()}, is_its,
                [&](auto entry) { DrainBatch(entry, take); });
  }

  // Removes one item for which `bytes_if_wanted(after, item)` is not 0, trying later ones first.
  template <typename Function>
  std::optional<Item> TakeOne(Function bytes_if_wanted) {
    for (auto entry = batches_.end(); entry != batches_.begin();) {
      Batch& batch = (--entry)->second;
      for (auto item = batch.items.rbegin(); item != batch.items.rend(); ++item) {
        const std::size_t bytes = bytes_if_wanted(batch.after, *item);
        if (bytes == 0) continue;
        Item taken = std::move(*item);
        batch.items.erase(std::next(item).base());
        Count(batch, -bytes);
        if (batch.items.empty()) Extract(entry);
        return taken;
      }
    }
    return std::nullopt;
  }

 private:
  struct Queues {
    std::uint64_t first = 0;
    std::uint64_t last = UINT64_MAX;
  };

  Queues QueuesIn(Reach reach) const {
    constexpr std::size_t kFew = 32;
    if (reach == Reach::kAll || batches_.size() <= kFew) return {};
    auto entry = batches_.lower_bound({next_queue_, 0});
    for (std::size_t count = 0; count < kFew && entry != batches_.end(); ++count) {
      entry = batches_.upper_bound(EndOfQueue(entry->first));
    }
    return {next_queue_, entry != batches_.end() ? entry->first.first - 1 : UINT64_MAX};
  }

  // The next call reaches the queues after these, or the first ones again.
  Queues MoveOn(Reach reach) {
    const Queues queues = QueuesIn(reach);
    if (reach == Reach::kNextFew) next_queue_ = queues.last + 1;
    return queues;
  }

  template <typename Function>
  void DrainBatch(typename Batches::iterator entry, const Function& take) {
    Batch& batch = entry->second;
    {
      auto item = batch.items.begin();
      const absl::Cleanup drop = [&] { batch.items.erase(batch.items.begin(), item); };
      for (; item != batch.items.end(); ++item) Count(batch, -take(*item, batch.after));
    }
    Extract(entry);
  }

  static Key KeyOf(const Points& after) {
    constexpr std::uint64_t kOddMultiplier = 0x9E3779B97F4A7C15;
    Key key;
    for (const Point& point : after) {
      key.first = key.first * kOddMultiplier + point.timeline->serial();
      key.second += point.tick;
    }
    return key;
  }
  static Key EndOfQueue(Key key) { return {key.first, UINT64_MAX}; }

  Batch* Find(Key key, const Points& after) {
    if (latest_ != nullptr && latest_->after == after) return latest_;
    const auto found = batches_.find(key);
    return found != batches_.end() && found->second.after == after ? &found->second : nullptr;
  }

  template <typename Predicate, typename Function>
  void ForEachSafe(Queues queues, const Predicate& is_safe, const Function& remove) {
    for (auto entry = batches_.lower_bound({queues.first, 0});
         entry != batches_.end() && entry->first.first <= queues.last;) {
      if (is_safe(entry->second.after)) {
        remove(entry++);
      } else {
        entry = batches_.upper_bound(EndOfQueue(entry->first));
      }
    }
  }

  Node Extract(typename Batches::iterator entry) {
    if (&entry->second == latest_) latest_ = nullptr;
    const std::size_t bytes = entry->second.bytes;
    Count(entry->second, -bytes);
    entry->second.bytes = bytes;
    return batches_.extract(entry);
  }

  // `change` wraps around for a decrease.
  void Count(Batch& batch, std::size_t change) {
    batch.bytes += change;
    bytes_ += change;
    if (AnyOnGraph(batch.after)) graph_bytes_ += change;
  }

  Batches batches_;
  std::uint64_t next_queue_ = 0;
  Batch* latest_ = nullptr;  // The last that was added to.
  Relaxed<std::size_t> bytes_;
  Relaxed<std::size_t> graph_bytes_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_STREAMS_DEFERRED_H_
