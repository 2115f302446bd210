#include "lib/streams/timeline.h"

#include <algorithm>
#include <functional>
#include <thread>
#include <utility>

namespace usmm::internal {
namespace {

// A driver reports a destroyed graph from a thread of its own, a moment later. Longer waits are in
// vain, since only the caller can destroy one.
constexpr std::chrono::milliseconds kGraphPatience(50);

// One failure can be a passing one, such as a fence that a capture swallowed. A context that has
// met a fault fails for good.
constexpr int kFailuresInARow = 3;

bool AnyPassed(const Points& points) {
  return std::any_of(points.begin(), points.end(), std::mem_fn(&Point::passed));
}

// Asks each timeline about its latest point, and returns the first failure.
Result<void> PollEach(const Points& points, bool request_fences) {
  absl::InlinedVector<std::pair<Timeline*, Tick>, 8> open;
  for (const Point& point : points) {
    if (!point.passed()) open.emplace_back(point.timeline.get(), point.tick);
  }
  std::sort(open.begin(), open.end(), std::greater());
  Result<void> outcome;
  const Timeline* last = nullptr;
  for (const auto& [timeline, tick] : open) {
    if (std::exchange(last, timeline) == timeline) continue;
    const Result<void> requested = request_fences ? timeline->RequestFence(tick) : Result<void>();
    const Result<void> polled = timeline->Poll(tick);
    if (outcome && !timeline->Passed(tick)) outcome = requested ? polled : requested;
  }
  return outcome;
}

Clock::time_point LatestFenceDue(const Points& points) {
  Clock::time_point latest;
  for (const Point& point : points) {
    if (!point.passed()) latest = std::max(latest, point.timeline->fence_due());
  }
  return latest;
}

// No driver call waits with a time limit, so this polls, and sleeps a share of the time gone by.
// The last poll begins after the deadline, however long the thread was preempted.
Result<bool> PollUntil(bool (*done)(const Points&), const Points& points,
                       Clock::time_point deadline) {
  constexpr std::chrono::microseconds kSpin(50);
  constexpr std::chrono::microseconds kLongestSleep(500);
  // A new fence's moment is also measured in polls, which a preempted thread cannot miss.
  constexpr int kPollsOfANewFence = 32;
  const Clock::time_point start = Clock::now();
  int failures = 0;
  int polls = 0;
  for (Clock::time_point now = start; !done(points); now = Clock::now()) {
    const Result<void> polled = PollEach(points, /*request_fences=*/true);
    if (done(points)) break;
    failures = polled ? 0 : failures + 1;
    if (failures == kFailuresInARow) return polled.error();
    const Clock::time_point due = LatestFenceDue(points);
    const bool too_early = (++polls < kPollsOfANewFence && start < due) || now < due;
    if (failures == 0 && now >= deadline && !too_early) return false;
    if (too_early || now - start < kSpin) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min<Clock::duration>((now - start) / 8, kLongestSleep));
    }
  }
  return true;
}

}  // namespace

void Timeline::MarkPassed(Tick tick) {
  Tick passed = passed_.load();
  while (passed < tick && !passed_.compare_exchange_weak(passed, tick)) {
  }
}

bool AllPassed(const Points& points) {
  return std::all_of(points.begin(), points.end(), std::mem_fn(&Point::passed));
}

bool AllCanPass(const Points& points) {
  return std::all_of(points.begin(), points.end(), [](const Point& point) {
    return point.passed() || point.timeline->CanPass(point.tick);
  });
}

bool AllPrecede(const Points& points, const Timeline& later) {
  return std::all_of(points.begin(), points.end(), [&](const Point& point) {
    return point.passed() || point.timeline->Precedes(point.tick, later);
  });
}

bool AllCoveredBy(const Points& points, const Points& awaited) {
  return std::all_of(points.begin(), points.end(), [&](const Point& point) {
    return point.passed() || std::any_of(awaited.begin(), awaited.end(), [&](const Point& other) {
             return other.timeline == point.timeline && other.tick >= point.tick;
           });
  });
}

void Poll(const Points& points) { (void)PollEach(points, /*request_fences=*/false); }

void RequestFencesAndPoll(const Points& points) { (void)PollEach(points, /*request_fences=*/true); }

Result<bool> AwaitAll(const Points& points, Clock::time_point deadline) {
  return PollUntil(AllPassed, points, deadline);
}

Result<bool> AwaitAny(const Points& points, Clock::time_point deadline) {
  if (points.empty()) return false;
  // Neither a graph's memory nor that of lost work comes back by waiting.
  const bool hopeless = std::all_of(points.begin(), points.end(), [](const Point& point) {
    return point.timeline->source() == Timeline::Source::kGraph || point.timeline->IsLost();
  });
  return PollUntil(AnyPassed, points,
                   hopeless ? std::min(deadline, Clock::now() + kGraphPatience) : deadline);
}

}  // namespace usmm::internal
