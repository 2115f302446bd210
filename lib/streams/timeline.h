// Timelines say when memory is safe to hand on. A Point on one stands for all the work that was
// queued there when the point was taken, and has passed once that work is done.
//
// Taking a point costs one load. The fence that proves it is recorded only when someone polls.
#ifndef USMM_LIB_STREAMS_TIMELINE_H_
#define USMM_LIB_STREAMS_TIMELINE_H_

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>

#include "absl/container/inlined_vector.h"
#include "usmm/backend.h"

namespace usmm::internal {

using Tick = std::uint64_t;
using Clock = std::chrono::steady_clock;

class Timeline;

struct Point {
  std::shared_ptr<Timeline> timeline;
  Tick tick = 0;

  bool passed() const;
  friend bool operator==(const Point&, const Point&) = default;
};

using Points = absl::InlinedVector<Point, 2>;

// Thread-safe.
class Timeline : public Interface {
 public:
  enum class Source {
    kStream,     // Passes as the stream's work finishes.
    kCallbacks,  // The same, for work that the driver does not run.
    kDevice,     // Passes when someone waits for the whole device.
    kGraph,      // Passes when the graph can run no more.
  };

  Source source() const { return source_; }
  Tick now() const { return now_.load(); }
  // As far as is known, with no driver call.
  bool Passed(Tick tick) const { return tick <= passed_.load(std::memory_order_acquire); }

  // Learns what has passed, and sees to it that `tick` can. Never blocks.
  virtual void Poll(Tick /*tick*/) {}
  // Makes later work on `stream` wait for `tick`, if that can be done.
  virtual bool OrderBefore(Tick /*tick*/, Backend& /*backend*/, NativeStream /*stream*/) {
    return false;
  }

  // For kDevice: the work that Force is known to wait for, and the wait itself.
  virtual Points KnownWork() { return {}; }
  virtual void Force() {}

 protected:
  static constexpr Tick kForever = UINT64_MAX;

  Timeline(Source source, Tick start) : now_(start), source_(source) {}

  // Ends the present tick. Whoever took a point at it did so before anything that follows this.
  Tick Advance() { return now_.fetch_add(1); }
  void MarkPassed(Tick tick);

 private:
  std::atomic<Tick> now_;
  std::atomic<Tick> passed_ = 0;
  const Source source_;
};

inline bool Point::passed() const { return timeline->Passed(tick); }

inline Point Now(const std::shared_ptr<Timeline>& timeline) { return {timeline, timeline->now()}; }

bool AllPassed(const Points& points);
// Polls each timeline once.
void Poll(const Points& points);

// These block, so they are called with no lock held. They return false at the deadline.
bool AwaitAll(const Points& points, Clock::time_point deadline);
// Waits for a whole device if a point needs that, but not before the device's known work is done.
bool AwaitAny(const Points& points, Clock::time_point deadline);

}  // namespace usmm::internal

#endif  // USMM_LIB_STREAMS_TIMELINE_H_
