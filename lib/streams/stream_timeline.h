// The kinds of timeline. They differ in who may record a fence, and when.
#ifndef USMM_LIB_STREAMS_STREAM_TIMELINE_H_
#define USMM_LIB_STREAMS_STREAM_TIMELINE_H_

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "lib/base/mutex.h"
#include "lib/base/relaxed.h"
#include "lib/streams/fences.h"
#include "lib/streams/timeline.h"

namespace usmm::internal {

// Proves ticks by a queue of fences. Its mutex is held across driver calls that do not block.
class FencedTimeline : public Timeline {
 public:
  ~FencedTimeline() override;

  Result<void> Poll(Tick tick) override;
  bool CoversCaller() const override { return fences_->CoversCaller(); }
  bool IsLost() const override { return backend_->work_is_lost(); }
  Clock::time_point fence_due() const override { return fence_due_; }
  bool OrderBefore(Tick tick, Backend& backend, NativeStream stream) override;

  // For a caller who waits for the work by other means: one before that wait, and one after it.
  Tick BeginWait() { return Advance(); }
  void EndWait(Tick tick) { MarkPassed(tick); }

 protected:
  struct Milestone {
    Tick tick;  // The fence proves this one and all before it.
    Fences::Fence fence;
  };

  // A stalled stream would gather a fence for every poll, each as unfinished as the first.
  static constexpr std::size_t kMostMilestones = 8;

  FencedTimeline(std::shared_ptr<Backend> backend, std::unique_ptr<Fences> fences, Tick start);

  // The rest needs mutex_.

  // Tries to give `tick` a fence that will stay where it is.
  virtual Result<void> Cover(Tick tick) = 0;
  // Whether ticks that have lost their fences can be given a new one.
  virtual bool CanStartAfresh() const { return false; }

  bool IsCovered(Tick tick) const;
  // Drops the fences that have finished.
  Result<void> Retire();
  // Call before recording, so that AddMilestone cannot fail.
  void ReserveMilestone();
  void AddMilestone(Milestone milestone);
  // The work of a device that has been reset is gone, so that failure lets every tick pass. Lost
  // work is no failure of the caller's either.
  Result<void> UnlessReset(const Result<void>& outcome);

  const std::shared_ptr<Backend> backend_;
  Mutex mutex_;
  const std::unique_ptr<Fences> fences_;
  absl::InlinedVector<Milestone, 2> milestones_;  // Oldest first.

 private:
  Relaxed<Clock::time_point> fence_due_;
};

// A stream that stays valid until Close, so any thread can record a fence on it at any time.
class LazyTimeline final : public FencedTimeline {
 public:
  LazyTimeline(std::shared_ptr<Backend> backend, std::unique_ptr<Fences> fences,
               NativeStream stream)
      : FencedTimeline(std::move(backend), std::move(fences), 1), stream_(stream) {}

  Result<void> RequestFence(Tick tick) override;

  Result<void> Synchronize();
  // Records a last fence, and never touches the stream again. If that cannot be done, all ticks
  // pass with `fallback`. A stream that no memory has `used` needs no fence. It never throws.
  void Close(Point fallback, bool used);
  // Runs `action` unless the stream has closed, and keeps it from closing meanwhile.
  void IfOpen(absl::FunctionRef<void()> action);

 private:
  Result<void> Cover(Tick tick) override;
  // A whole capture can slip between Record's two looks, and its fence then fails every query.
  bool CanStartAfresh() const override { return !closed_; }
  // False if the stream is capturing.
  Result<bool> Record(bool last);

  NativeStream stream_;
  bool closed_ = false;
  std::optional<Point> fallback_;
};

// Work that can be fenced only during a call of the caller's, such as a bare handle's.
class EagerTimeline final : public FencedTimeline {
 public:
  // Without `one_stream`, each fence may be on another stream.
  EagerTimeline(std::shared_ptr<Backend> backend, std::unique_ptr<Fences> fences, bool one_stream)
      : FencedTimeline(std::move(backend), std::move(fences), 0), one_stream_(one_stream) {}

  // Makes now() stand for the work queued on the stream so far.
  Result<void> Touch(NativeStream stream);

 private:
  Result<void> Cover(Tick tick) override;

  const bool one_stream_;
  // Until someone waits for the last fence, Touch moves it and needs no new one.
  bool last_is_awaited_ = false;
};

// All streams of a device, also those that usmm never saw.
class DeviceTimeline final : public FencedTimeline {
 public:
  // `any_capturing` tells whether a fence would break a capture that usmm knows of.
  DeviceTimeline(const std::shared_ptr<Backend>& backend,
                 std::function<Result<bool>()> any_capturing);

  Result<void> RequestFence(Tick tick) override;
  bool CanPass(Tick tick) override;
  // Tells that the device has just been waited for.
  void OnDeviceIdle();

 private:
  Result<void> Cover(Tick) override { return {}; }
  bool CanStartAfresh() const override { return true; }
  bool NeedsFence(Tick tick);
  Result<void> Record(Tick tick);

  const std::function<Result<bool>()> any_capturing_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_STREAMS_STREAM_TIMELINE_H_
