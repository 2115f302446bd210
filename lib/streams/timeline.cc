#include "lib/streams/timeline.h"

#include <algorithm>
#include <functional>
#include <thread>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"

namespace usmm::internal {
namespace {

// A driver reports a destroyed graph from a thread of its own, a moment later. Longer waits are in
// vain, since only the caller can destroy one.
constexpr std::chrono::milliseconds kGraphPatience(50);

// No driver call waits with a time limit, so this polls, and sleeps a share of the time gone by.
bool PollUntil(absl::FunctionRef<bool()> done, Clock::time_point deadline) {
  constexpr std::chrono::microseconds kSpin(50);
  constexpr std::chrono::microseconds kLongestSleep(500);
  for (const Clock::time_point start = Clock::now(); !done();) {
    const Clock::time_point now = Clock::now();
    if (now >= deadline) return false;
    if (now - start < kSpin) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min<Clock::duration>((now - start) / 8, kLongestSleep));
    }
  }
  return true;
}

bool AnyPassed(const Points& points) {
  return std::any_of(points.begin(), points.end(), std::mem_fn(&Point::passed));
}

bool PollForAll(const Points& points) {
  Poll(points);
  return AllPassed(points);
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

void Poll(const Points& points) {
  if (points.size() == 1) {
    if (!points[0].passed()) points[0].timeline->Poll(points[0].tick);
    return;
  }
  absl::flat_hash_map<Timeline*, Tick> latest;
  for (const Point& point : points) {
    if (point.passed()) continue;
    Tick& tick = latest[point.timeline.get()];
    tick = std::max(tick, point.tick);
  }
  for (const auto& [timeline, tick] : latest) timeline->Poll(tick);
}

bool AwaitAll(const Points& points, Clock::time_point deadline) {
  return PollUntil([&] { return PollForAll(points); }, deadline);
}

bool AwaitAny(const Points& points, Clock::time_point deadline) {
  if (points.empty()) return false;
  absl::flat_hash_map<Timeline*, Points> devices;
  bool only_graphs = true;
  for (const Point& point : points) {
    Timeline* timeline = point.timeline.get();
    only_graphs &= timeline->source() == Timeline::Source::kGraph;
    if (timeline->source() == Timeline::Source::kDevice && !devices.contains(timeline)) {
      devices[timeline] = timeline->KnownWork();
    }
  }
  const auto any_passed = [&] {
    Poll(points);
    for (const auto& [device, known_work] : devices) {
      if (!AnyPassed(points) && PollForAll(known_work)) device->Force();
    }
    return AnyPassed(points);
  };
  return PollUntil(any_passed,
                   only_graphs ? std::min(deadline, Clock::now() + kGraphPatience) : deadline);
}

}  // namespace usmm::internal
