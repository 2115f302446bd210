// Tells a memory checker which parts of an arena are blocks. Does nothing without one.
#ifndef USMM_LIB_ARENA_ANNOTATIONS_H_
#define USMM_LIB_ARENA_ANNOTATIONS_H_

#include <algorithm>
#include <cstddef>

#include "lib/strategy/allocator.h"

namespace usmm::internal {

class Annotations {
 public:
  explicit Annotations(MemoryChecker* checker) : checker_(checker) {}

  bool active() const { return checker_ != nullptr; }

  void Acquired(Range memory) const {
    if (active()) checker_->AddHeap(ToPointer(memory.begin), memory.size());
  }
  void Releasing(Range memory) const {
    if (active()) checker_->RemoveHeap(ToPointer(memory.begin), memory.size());
  }

  void Allocated(Range block, std::size_t footprint, const StreamState* stream) const {
    if (!active()) return;
    checker_->Allow(ToPointer(block.begin), block.size());
    if (footprint > block.size() && IsVisible(stream)) {
      checker_->Forbid(ToPointer(block.end), footprint - block.size());
    }
  }

  void Freeing(Range block, const Points& after) const {
    if (!block.empty() && std::all_of(after.begin(), after.end(), [](const Point& point) {
          return IsVisible(*point.timeline);
        })) {
      checker_->Forbid(ToPointer(block.begin), block.size());
    }
  }

 private:
  // A checker knows only of work queued with the driver. A graph, or the caller's own scheduler,
  // may rightly use a block after its free, so such memory is never forbidden.
  static bool IsVisible(const Timeline& timeline) {
    return timeline.source() == Timeline::Source::kStream ||
           timeline.source() == Timeline::Source::kDevice;
  }
  static bool IsVisible(const StreamState* stream) {
    return stream == nullptr || IsVisible(*stream->timeline);
  }

  MemoryChecker* checker_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_ARENA_ANNOTATIONS_H_
