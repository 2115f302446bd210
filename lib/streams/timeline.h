// Timelines say when memory is safe to hand on. A Point on one stands for all the work that was
// queued there when the point was taken, and has passed once that work is done.
//
// Taking a point costs one load. The fence that proves it is recorded only when someone asks.
#ifndef USMM_LIB_STREAMS_TIMELINE_H_
#define USMM_LIB_STREAMS_TIMELINE_H_

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>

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

// Thread-safe. No method waits for the work.
class Timeline : public Interface {
 public:
  enum class Source {
    kStream,     // Passes as the stream's work finishes.
    kCallbacks,  // The same, for work that the driver does not run.
    kDevice,     // Passes as the work of all the device's streams finishes.
    kGraph,      // Passes when the graph can run no more.
  };

  Source source() const { return source_; }
  // Never repeats. Ordering by it, and not by address, keeps runs repeatable.
  std::uint64_t serial() const { return serial_; }
  Tick now() const { return now_.load(); }
  // As far as is known, with no driver call.
  bool Passed(Tick tick) const { return tick <= passed_.load(std::memory_order_acquire); }

  // Learns what has passed, and gives `tick` a fence if that disturbs nothing.
  virtual Result<void> Poll(Tick tick) = 0;
  // A fence over a whole device breaks any capture that usmm does not know of. So Poll records
  // none, and only callers who need the memory ask for one here.
  virtual Result<void> RequestFence(Tick /*tick*/) { return {}; }
  // Whether only a fence over the device, or a later call of the caller's, can make `tick` pass.
  virtual bool IsUnfenced(Tick /*tick*/) { return false; }
  // False if a wait for `tick` would be in vain: a capture keeps it from being given that fence, or
  // it covers the caller, or it is lost.
  virtual bool CanPass(Tick /*tick*/) { return !CoversCaller() && !IsLost(); }
  // Whether the calling thread is running some of the work that it stands for.
  virtual bool CoversCaller() const { return false; }
  // Whether its work can no longer be asked about, so that no more of its ticks will ever pass.
  virtual bool IsLost() const { return false; }
  // Even with no work before it, a driver's fence takes a moment to finish. Until this time, an
  // unfinished fence is no sign that the device is busy.
  virtual Clock::time_point fence_due() const { return {}; }

  // Whether work that is queued on `later` from now on never overlaps that of `tick`, though the
  // tick may not have passed.
  virtual bool Precedes(Tick /*tick*/, const Timeline& later) const { return &later == this; }
  // Makes later work on `stream` wait for `tick`, if that can be done.
  virtual bool OrderBefore(Tick /*tick*/, Backend& /*backend*/, NativeStream /*stream*/) {
    return false;
  }

 protected:
  static constexpr Tick kForever = UINT64_MAX;

  Timeline(Source source, Tick start) : now_(start), source_(source) {}

  // Ends the present tick. Whoever took a point at it did so before anything that follows this.
  Tick Advance() { return now_.fetch_add(1); }
  void AdvanceTo(Tick tick) { now_ = tick; }
  void MarkPassed(Tick tick);

 private:
  std::atomic<Tick> now_;
  std::atomic<Tick> passed_ = 0;
  const Source source_;
  static inline constinit std::atomic<std::uint64_t> serials_ = 0;
  const std::uint64_t serial_ = ++serials_;
};

inline bool Point::passed() const { return timeline->Passed(tick); }

inline Point Now(const std::shared_ptr<Timeline>& timeline) { return {timeline, timeline->now()}; }

bool AllPassed(const Points& points);
bool AllCanPass(const Points& points);
// Whether work queued on `later` from now on may use memory that waits for the points.
bool AllPrecede(const Points& points, const Timeline& later);
// Whether each point has passed, or is no later than one of `awaited` on the same timeline.
bool AllCoveredBy(const Points& points, const Points& awaited);

inline bool AnyOnGraph(const Points& points) {
  return std::any_of(points.begin(), points.end(), [](const Point& point) {
    return point.timeline->source() == Timeline::Source::kGraph;
  });
}

// These two ask each timeline once. A failure leaves its points as they are, and is for whoever
// waits for them to report.
void Poll(const Points& points);
void RequestFencesAndPoll(const Points& points);

// A deadline that has passed. A wait with it only gives new fences their moment to finish.
inline constexpr Clock::time_point kNoWait = {};

// These block, so they are called with no lock held. They request the fences that they need, and
// return false at the deadline. If the driver keeps failing, they return its error at once.
Result<bool> AwaitAll(const Points& points, Clock::time_point deadline);
Result<bool> AwaitAny(const Points& points, Clock::time_point deadline);

// The time that one call may spend in all its waits together. It runs from the first of them, so a
// call that never waits does not read the clock.
class WaitBudget {
 public:
  explicit WaitBudget(Clock::duration limit) : limit_(limit) {}

  Clock::time_point Deadline() {
    if (!deadline_) deadline_ = Clock::now() + limit_;
    return *deadline_;
  }

 private:
  Clock::duration limit_;
  std::optional<Clock::time_point> deadline_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_STREAMS_TIMELINE_H_
