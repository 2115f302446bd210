#include "tests/sim/model/order.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"

namespace sim::model {
namespace {

bool ByTimeline(const Point& a, const Point& b) { return a.line->id < b.line->id; }

}  // namespace

bool Clock::Covers(const Point& point) const {
  if (point.observed()) return true;
  const auto it = std::lower_bound(points_.begin(), points_.end(), point, ByTimeline);
  return it != points_.end() && it->line == point.line && it->step >= point.step;
}

bool Clock::Covers(const Clock& other) const {
  return std::ranges::all_of(other.points_, [&](const Point& point) { return Covers(point); });
}

void Clock::Join(const Point& point) {
  if (point.observed()) return;
  auto it = std::lower_bound(points_.begin(), points_.end(), point, ByTimeline);
  if (it != points_.end() && it->line == point.line) {
    it->step = std::max(it->step, point.step);
    return;
  }
  if (points_.size() == points_.capacity()) {
    std::erase_if(points_, [](const Point& old) { return old.observed(); });
    it = std::lower_bound(points_.begin(), points_.end(), point, ByTimeline);
  }
  points_.insert(it, point);
}

void Clock::Join(const Clock& other) {
  if (&other == this) return;
  for (const Point& point : other.points_) Join(point);
}

bool Clock::done() const { return std::ranges::all_of(points_, &Point::done); }

bool Clock::observed() const { return std::ranges::all_of(points_, &Point::observed); }

void Clock::Observe() const {
  for (const Point& point : points_) {
    point.line->observed = std::max(point.line->observed, point.step);
  }
}

// Waits form a graph with many paths to a stall. One walk asks each stalled timeline only once.
bool Timeline::RunTo(std::uint64_t step) {
  static std::uint64_t walks = 0;
  thread_local std::uint64_t walk = 0;
  const bool outermost = walk == 0;
  if (outermost) walk = ++walks;
  const absl::Cleanup end_walk = [&] {
    if (outermost) walk = 0;
  };
  while (!queue.empty() && queue.front().step <= step) {
    done = queue.front().step - 1;
    if (stalled_in_walk == walk || !queue.front().work()) {
      stalled_in_walk = walk;
      return false;
    }
    queue.pop_front();
  }
  done = std::max(done, step);
  return true;
}

}  // namespace sim::model
