// What runs before what. Two things are kept apart: how far a stream has really run, which decides
// what a query answers, and what is guaranteed by waits, which decides what the checker accepts.
// Work that happens to have finished is still unordered until someone has waited for it.
#ifndef USMM_TESTS_SIM_MODEL_ORDER_H_
#define USMM_TESTS_SIM_MODEL_ORDER_H_

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <vector>

namespace sim::model {

struct Timeline;

// The first `step` pieces of a timeline's work.
struct Point {
  std::shared_ptr<Timeline> line;
  std::uint64_t step = 0;

  bool done() const;
  bool observed() const;
};

// A vector clock. It leaves out what the host has observed, which precedes all new work anyway.
class Clock {
 public:
  bool Covers(const Point& point) const;
  bool Covers(const Clock& other) const;
  void Join(const Point& point);
  void Join(const Clock& other);

  bool done() const;
  bool observed() const;
  // The host now knows that all of this has finished.
  void Observe() const;
  const std::vector<Point>& points() const { return points_; }

 private:
  std::vector<Point> points_;  // Sorted by timeline.
};

// Returns whether the work has finished. It is called again until it has.
using Work = std::function<bool()>;

struct Timeline {
  struct Queued {
    std::uint64_t step;
    Work work;
  };

  // Runs work up to `step`, and what that waits for. False if something is stalled.
  bool RunTo(std::uint64_t step);

  std::uint64_t id = 0;
  std::uint64_t submitted = 0;
  std::uint64_t done = 0;
  std::uint64_t observed = 0;
  std::uint64_t stalled_in_walk = 0;
  std::list<Queued> queue;  // Steps that do nothing have no entry.
};

inline bool Point::done() const { return step == 0 || step <= line->done; }
inline bool Point::observed() const { return step == 0 || step <= line->observed; }

}  // namespace sim::model

#endif  // USMM_TESTS_SIM_MODEL_ORDER_H_
