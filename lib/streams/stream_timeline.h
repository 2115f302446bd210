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
  virtual Tick BeginWait() { return Advance(); }
  void EndWait(Tick tick) { MarkPassed(tick); }

 protected:
  struct Milestone {
    Tick tick;  // The fence proves this one and all before it.
    Fences::Fence fence;
  };

  // A stalled stream would gather a fence for every poll, each as unfinished as the first. But a
  // stream that is merely far behind the host needs many, for its frees to come back one by one.
  std::size_t most_milestones() const { return source() == Source::kStream ? 256 : 8; }

  FencedTimeline(std::shared_ptr<Backend> backend, std::unique_ptr<Fences> fences, Tick start);

  // Tries to give `tick` a fence that will stay where it is.
  virtual Result<void> Cover(Tick tick) USMM_REQUIRES(mutex_) = 0;
  // Whether ticks that have lost their fences can be given a new one.
  virtual bool CanStartAfresh() const USMM_REQUIRES(mutex_) { return false; }

  bool IsCovered(Tick tick) const USMM_REQUIRES(mutex_);
  // Drops the fences that have finished.
  Result<void> Retire() USMM_REQUIRES(mutex_);
  // Call before recording, so that AddMilestone cannot fail.
  void ReserveMilestone() USMM_REQUIRES(mutex_);
  void AddMilestone(Milestone milestone) USMM_REQUIRES(mutex_);
  // The work of a device that has been reset is gone, so that failure lets every tick pass. Lost
  // work is no failure of the caller's either.
  Result<void> UnlessReset(const Result<void>& outcome);

  const std::shared_ptr<Backend> backend_;
  Mutex mutex_;
  const std::unique_ptr<Fences> fences_;
  absl::InlinedVector<Milestone, 2> milestones_ USMM_GUARDED_BY(mutex_);  // Oldest first.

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
  Result<void> Cover(Tick tick) override USMM_REQUIRES(mutex_);
  // A whole capture can slip between Record's two looks, and its fence then fails every query.
  bool CanStartAfresh() const override USMM_REQUIRES(mutex_) { return !closed_; }
  // False if the stream is capturing.
  Result<bool> Record(bool last) USMM_REQUIRES(mutex_);

  NativeStream stream_;
  bool closed_ USMM_GUARDED_BY(mutex_) = false;
  std::optional<Point> fallback_ USMM_GUARDED_BY(mutex_);
};

// Work that can be fenced only during a call of the caller's, such as a bare handle's.
//
// now() is the last tick that was given a fence. A hit may take next_tick() and record none. That
// tick gets its fence at a later call on the stream, or else passes with the whole device.
class EagerTimeline final : public FencedTimeline {
 public:
  // Without `one_stream`, each fence may be on another stream.
  EagerTimeline(std::shared_ptr<Backend> backend, std::unique_ptr<Fences> fences, bool one_stream,
                std::shared_ptr<Timeline> device)
      : FencedTimeline(std::move(backend), std::move(fences), 0),
        one_stream_(one_stream),
        device_(std::move(device)) {}

  Tick next_tick() const { return next_tick_; }
  // Whether frees should record fences for now: the stream is new, or its memory is in demand.
  bool wants_fences() const { return fences_wanted_ > 0; }
  // Makes now() stand for the work queued on the stream so far.
  Result<void> Touch(NativeStream stream);

  Result<void> RequestFence(Tick tick) override;
  bool IsUnfenced(Tick tick) override;
  bool CanPass(Tick tick) override;
  Clock::time_point fence_due() const override;
  Tick BeginWait() override { return next_tick_++; }

 private:
  struct Fallback {
    Tick tick = 0;  // It passes with this tick of the device.
    Tick device_tick = 0;
  };

  Result<void> Cover(Tick tick) override USMM_REQUIRES(mutex_);
  Tick FallBackToDevice() USMM_REQUIRES(mutex_);

  const bool one_stream_;
  const std::shared_ptr<Timeline> device_;
  std::atomic<Tick> next_tick_ = 1;
  Relaxed<int> fences_wanted_ = 64;
  Fallback fallback_ USMM_GUARDED_BY(mutex_);
  // Until someone waits for the last fence, Touch moves it and needs no new one.
  bool last_is_awaited_ USMM_GUARDED_BY(mutex_) = false;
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
  bool NeedsFence(Tick tick) USMM_REQUIRES(mutex_);
  Result<void> Record(Tick tick);

  const std::function<Result<bool>()> any_capturing_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_STREAMS_STREAM_TIMELINE_H_
