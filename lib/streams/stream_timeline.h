// The timelines of streams. They differ in who may record a fence, and when.
#ifndef USMM_LIB_STREAMS_STREAM_TIMELINE_H_
#define USMM_LIB_STREAMS_STREAM_TIMELINE_H_

#include <atomic>
#include <cstddef>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "lib/base/mutex.h"
#include "lib/streams/fences.h"
#include "lib/streams/timeline.h"

namespace usmm::internal {

// Proves ticks by a queue of fences. Its mutex is held across driver calls that do not block.
class FencedTimeline : public Timeline {
 public:
  ~FencedTimeline() override;

  void Poll(Tick tick) override;
  bool OrderBefore(Tick tick, Backend& backend, NativeStream stream) override;

 protected:
  struct Milestone {
    Tick tick;  // The fence proves this one and all before it.
    Fences::Fence fence;
  };

  // A stalled stream would gather a fence for every poll, each as unfinished as the first.
  static constexpr std::size_t kMostMilestones = 8;

  FencedTimeline(std::shared_ptr<Backend> backend, std::unique_ptr<Fences> fences, Tick start);

  // These need mutex_. Cover tries to give `tick` a fence that will stay where it is. Retire drops
  // the fences that have finished.
  virtual void Cover(Tick tick) = 0;
  void Retire();
  virtual void OnFailedQuery() {}

  const std::shared_ptr<Backend> backend_;
  Mutex mutex_;
  const std::unique_ptr<Fences> fences_;
  std::vector<Milestone> milestones_;  // Oldest first.
};

// A stream that stays valid until Close, so any thread can record a fence on it at any time.
class LazyTimeline final : public FencedTimeline {
 public:
  LazyTimeline(std::shared_ptr<Backend> backend, std::unique_ptr<Fences> fences,
               NativeStream stream)
      : FencedTimeline(std::move(backend), std::move(fences), 1), stream_(stream) {}

  Result<void> Synchronize();
  // Records a last fence, and never touches the stream again. If that cannot be done, all ticks
  // pass with `fallback`. A stream that no memory has `used` needs no fence.
  void Close(std::optional<Point> fallback, bool used);
  // Runs `action` unless the stream has closed, and keeps it from closing meanwhile.
  void IfOpen(absl::FunctionRef<void()> action);

 private:
  void Cover(Tick tick) override;
  void OnFailedQuery() override;
  bool Record(bool last);

  NativeStream stream_;
  bool closed_ = false;
  std::optional<Point> fallback_;
};

// A stream known by a bare handle, which is valid only during the call that passed it.
class EagerTimeline final : public FencedTimeline {
 public:
  // Without `one_stream`, the handle may have meant another stream each time.
  EagerTimeline(const std::shared_ptr<Backend>& backend, bool one_stream)
      : FencedTimeline(backend, DriverFences(*backend), 0), one_stream_(one_stream) {}

  // Makes now() stand for the work queued on the stream so far.
  Result<void> Touch(NativeStream stream);

 private:
  void Cover(Tick tick) override;

  const bool one_stream_;
  // Until someone waits for the last fence, Touch moves it and needs no new one.
  bool last_is_awaited_ = false;
};

// One stream of a capture. Its single tick passes when the flag is set.
class GraphTimeline final : public Timeline {
 public:
  explicit GraphTimeline(std::shared_ptr<const std::atomic<bool>> released)
      : Timeline(Source::kGraph, 1), released_(std::move(released)) {}

  void Poll(Tick) override {
    if (*released_) MarkPassed(kForever);
  }

 private:
  const std::shared_ptr<const std::atomic<bool>> released_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_STREAMS_STREAM_TIMELINE_H_
