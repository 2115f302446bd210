// Captures that share their memory: those of a graph pool, or else one capture by itself.
//
// To the rest of usmm, each stream of a group is an ordinary stream whose work ends only when the
// group's graphs can run no more. All captures that use one real stream get the same one, and so
// reuse its frees as any stream does.
#ifndef USMM_LIB_STREAMS_CAPTURE_GROUP_H_
#define USMM_LIB_STREAMS_CAPTURE_GROUP_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <unordered_map>
#include <vector>

#include "lib/base/mutex.h"
#include "lib/streams/stream_state.h"

namespace usmm::internal {

// Tells when some graphs can no longer use their memory. Thread-safe.
class GraphLifetime {
 public:
  // A hold is a graph that exists, or a handle to a graph pool.
  explicit GraphLifetime(int holds = 1) : holds_(std::make_shared<std::atomic<int>>(holds)) {}

  void Hold() { ++*holds_; }
  void Release() { --*holds_; }
  // Release for a driver's callback, which must destroy nothing that calls the driver.
  std::function<void()> Releaser() const {
    return [holds = holds_] { --*holds; };
  }
  bool is_held() const { return *holds_ > 0; }

  // The lifetime also lasts until this point has passed.
  void Extend(const Point& point);
  Points extensions();

 private:
  const std::shared_ptr<std::atomic<int>> holds_;
  Mutex mutex_{/*needed_after_fork=*/false};  // A leaf.
  Points extensions_ USMM_GUARDED_BY(mutex_);
};

// One stream of a group. It has a tick for each capture, and all pass when the lifetime ends.
class GraphTimeline final : public Timeline {
 public:
  explicit GraphTimeline(std::shared_ptr<GraphLifetime> lifetime)
      : Timeline(Source::kGraph, 1), lifetime_(std::move(lifetime)) {}

  Result<void> Poll(Tick tick) override;
  Result<void> RequestFence(Tick tick) override;
  // The graphs of a group never run at once, so an earlier capture precedes all of a later one.
  bool Precedes(Tick tick, const Timeline& later) const override;

  void BeginCapture() { Advance(); }

 private:
  const std::shared_ptr<GraphLifetime> lifetime_;
};

// Not thread-safe: the mutex of the device's streams guards it.
class CaptureGroup {
 public:
  explicit CaptureGroup(std::shared_ptr<GraphLifetime> lifetime) : lifetime_(std::move(lifetime)) {}

  // The group's stream for a real one.
  std::shared_ptr<StreamState> StreamFor(const StreamState& real);
  // Call when a capture joins while no other of the group is in progress.
  void BeginCapture();

  // These two never change, so any thread may read them.
  const std::shared_ptr<GraphLifetime>& lifetime() const { return lifetime_; }
  std::uint64_t number() const { return number_; }  // As in StreamState::capture.

 private:
  const std::shared_ptr<GraphLifetime> lifetime_;
  static inline constinit std::atomic<std::uint64_t> numbers_ = 0;
  const std::uint64_t number_ = ++numbers_;
  std::unordered_map<std::uint64_t, std::shared_ptr<StreamState>> streams_;  // By the real serial.
};

}  // namespace usmm::internal

#endif  // USMM_LIB_STREAMS_CAPTURE_GROUP_H_
