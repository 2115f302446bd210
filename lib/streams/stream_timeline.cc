#include "lib/streams/stream_timeline.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "lib/base/host_heap.h"
#include "lib/base/process_flags.h"
#include "lib/base/try.h"
#include "lib/streams/thread_fences.h"

namespace usmm::internal {
namespace {

// Several times what a GPU takes to finish a fence with no work before it.
constexpr std::chrono::microseconds kFenceLatency(50);

constexpr std::size_t kFewMilestones = 8;

}  // namespace

FencedTimeline::FencedTimeline(std::shared_ptr<Backend> backend, std::unique_ptr<Fences> fences,
                               Tick start)
    : Timeline(fences->source(), start),
      backend_(std::move(backend)),
      mutex_(backend_->survives_fork_and_exit()),
      fences_(std::move(fences)) {}

FencedTimeline::~FencedTimeline() {
  if (IsGone(*backend_)) return;
  for (const Milestone& milestone : milestones_) fences_->Release(milestone.fence);
}

Result<void> FencedTimeline::Poll(Tick tick) {
  if (IsGone(*backend_)) {
    // The parent's work does not touch a child's copy of the memory.
    if (IsSet(ProcessFlag::kForked)) MarkPassed(kForever);
    return {};
  }
  const Lock lock(mutex_);
  if (milestones_.size() >= most_milestones()) USMM_TRY(UnlessReset(Retire()));
  const bool wanted = milestones_.size() < most_milestones() && !Passed(tick);
  const std::size_t older = milestones_.size();
  const Result<void> covered = wanted ? Cover(tick) : Result<void>();
  const bool added = milestones_.size() > older;
  const Result<void> retired = Retire();
  // The older fences had all finished, so the new one may have no work before it either.
  if (added && milestones_.size() == 1 && source() != Source::kCallbacks) {
    fence_due_ = Clock::now() + kFenceLatency;
  }
  return UnlessReset(covered ? retired : covered);
}

bool FencedTimeline::OrderBefore(Tick tick, Backend& backend, NativeStream stream) {
  if (IsGone(*backend_)) return false;
  const Lock lock(mutex_);
  if (Passed(tick)) return true;
  if (!Cover(tick) || !IsCovered(tick)) return false;
  // Earlier fences count too, in case they are on an earlier stream with the same handle.
  for (const Milestone& milestone : milestones_) {
    if (!fences_->OrderBefore(milestone.fence, backend, stream)) return false;
    if (milestone.tick >= tick) break;
  }
  return true;
}

bool FencedTimeline::IsCovered(Tick tick) const {
  return Passed(tick) || (!milestones_.empty() && milestones_.back().tick >= tick);
}

Result<void> FencedTimeline::Retire() {
  auto next = milestones_.begin();
  const absl::Cleanup drop = [&] {
    mutex_.AssumeHeld();
    for (auto it = milestones_.begin(); it != next; ++it) fences_->Release(it->fence);
    milestones_.erase(milestones_.begin(), next);
  };
  for (; next != milestones_.end(); ++next) {
    if (Passed(next->tick)) continue;
    const Result<bool> done = fences_->IsDone(next->fence);
    if (!done && CanStartAfresh()) next = milestones_.end();
    USMM_TRY(done);
    if (!*done) break;
    MarkPassed(next->tick);
  }
  return {};
}

// With a place to spare, so that a stream that closes needs no memory for its last fence.
void FencedTimeline::ReserveMilestone() { ReserveFor(milestones_, milestones_.size() + 2); }

void FencedTimeline::AddMilestone(Milestone milestone) {
  if (milestones_.empty() && source() != Source::kCallbacks) {
    fence_due_ = Clock::now() + kFenceLatency;
  }
  milestones_.push_back(milestone);
}

Result<void> FencedTimeline::UnlessReset(const Result<void>& outcome) {
  if (outcome || IsLost()) return {};
  if (!backend_->WasReset()) return outcome;
  MarkPassed(kForever);
  return {};
}

Result<void> LazyTimeline::RequestFence(Tick) {
  if (IsGone(*backend_)) return {};
  std::optional<Point> fallback;
  if (const Lock lock(mutex_); fallback_) fallback = fallback_;
  return fallback ? fallback->timeline->RequestFence(fallback->tick) : Result<void>();
}

Result<void> LazyTimeline::Synchronize() {
  const Tick tick = BeginWait();
  USMM_TRY(backend_->streams().Synchronize(stream_));
  EndWait(tick);
  return {};
}

void LazyTimeline::IfOpen(absl::FunctionRef<void()> action) {
  if (IsGone(*backend_)) return;
  const Lock lock(mutex_);
  if (!closed_) action();
}

void LazyTimeline::Close(Point fallback, bool used) {
  if (IsGone(*backend_)) return;
  const Lock lock(mutex_);
  if (!used) {
    closed_ = true;
    return MarkPassed(kForever);
  }
  // Worth a second try, since the fallback holds memory until someone fences the whole device.
  for (int tries = 0; tries < 2 && !closed_; ++tries) {
    IfHeapAllows([&] {
      mutex_.AssumeHeld();
      const Result<bool> recorded = Record(/*last=*/true);
      closed_ = recorded && *recorded;
    });
  }
  if (!std::exchange(closed_, true)) fallback_ = std::move(fallback);
  IfHeapAllows([&] {
    mutex_.AssumeHeld();
    (void)Retire();
  });
}

Result<void> LazyTimeline::Cover(Tick tick) {
  if (fallback_) {
    USMM_TRY(fallback_->timeline->Poll(fallback_->tick));
    if (fallback_->passed()) MarkPassed(kForever);
  }
  if (closed_ || IsCovered(tick)) return {};
  ReserveMilestone();
  USMM_TRY(Record(/*last=*/false));
  return {};
}

// Another thread may begin a capture on the stream at any moment. Recording into a capture does it
// no harm, but querying that fence would break it. So look before and after, and drop the fence.
Result<bool> LazyTimeline::Record(bool last) {
  USMM_ASSIGN(const bool captured_before, fences_->WouldBeCaptured(stream_));
  if (captured_before) return false;
  const Tick tick = last ? kForever : Advance();
  USMM_ASSIGN(const Fences::Fence fence, fences_->Record(stream_, std::nullopt));
  absl::Cleanup drop = [&] { fences_->Release(fence); };
  USMM_ASSIGN(const bool captured_after, fences_->WouldBeCaptured(stream_));
  if (captured_after) return false;
  std::move(drop).Cancel();
  AddMilestone({tick, fence});
  return true;
}

Result<void> EagerTimeline::Touch(NativeStream stream) {
  const Lock lock(mutex_);
  // Before the fence, so that it covers every free that has taken this tick.
  const Tick tick = next_tick_++;
  if (one_stream_ && !milestones_.empty() && !last_is_awaited_) {
    USMM_TRY(fences_->Record(stream, milestones_.back().fence));
    milestones_.back().tick = tick;
  } else {
    if (milestones_.size() >= kFewMilestones) (void)Retire();
    ReserveMilestone();
    USMM_ASSIGN(const Fences::Fence fence, fences_->Record(stream, std::nullopt));
    AddMilestone({tick, fence});
    last_is_awaited_ = false;
  }
  AdvanceTo(tick);
  if (wants_fences()) fences_wanted_ -= 1;
  return {};
}

Result<void> EagerTimeline::Cover(Tick tick) {
  constexpr int kFencesAfterAPoll = 16;
  fences_wanted_ = std::max(fences_wanted_.get(), kFencesAfterAPoll);
  const std::size_t count = milestones_.size();
  last_is_awaited_ |= count < 2 || tick > milestones_[count - 2].tick;
  if (IsCovered(tick)) return {};
  const Result<void> polled = device_->Poll(FallBackToDevice());
  if (device_->Passed(fallback_.device_tick)) MarkPassed(fallback_.tick);
  return polled;
}

// An earlier fallback is kept until it has passed, or a busy stream would never see one pass.
Tick EagerTimeline::FallBackToDevice() {
  if (device_->Passed(fallback_.device_tick)) MarkPassed(fallback_.tick);
  if (IsCovered(fallback_.tick)) fallback_ = {next_tick_++, device_->now()};
  return fallback_.device_tick;
}

Result<void> EagerTimeline::RequestFence(Tick tick) {
  if (IsGone(*backend_)) return {};
  Tick device_tick = 0;
  if (const Lock lock(mutex_); !IsCovered(tick)) device_tick = FallBackToDevice();
  return device_tick != 0 && !Passed(tick) ? device_->RequestFence(device_tick) : Result<void>();
}

bool EagerTimeline::IsUnfenced(Tick tick) { return tick > now() && !Passed(tick); }

bool EagerTimeline::CanPass(Tick tick) {
  return Timeline::CanPass(tick) && (!IsUnfenced(tick) || device_->CanPass(device_->now()));
}

Clock::time_point EagerTimeline::fence_due() const {
  return std::max(FencedTimeline::fence_due(), device_->fence_due());
}

DeviceTimeline::DeviceTimeline(const std::shared_ptr<Backend>& backend,
                               std::function<Result<bool>()> any_capturing)
    : FencedTimeline(
          backend,
          backend->device_fences() != nullptr ? WholeDeviceFences(*backend) : ThreadFences(backend),
          1),
      any_capturing_(std::move(any_capturing)) {}

Result<void> DeviceTimeline::RequestFence(Tick tick) {
  if (IsGone(*backend_)) return {};
  if (const Lock lock(mutex_); !NeedsFence(tick)) return {};
  return UnlessReset(Record(tick));
}

bool DeviceTimeline::NeedsFence(Tick tick) {
  if (milestones_.size() >= most_milestones()) (void)Retire();
  return !IsCovered(tick) && milestones_.size() < most_milestones() && fences_->CanRecord();
}

Result<void> DeviceTimeline::Record(Tick tick) {
  USMM_ASSIGN(const bool capturing, any_capturing_());
  const Lock lock(mutex_);
  if (capturing || !NeedsFence(tick)) return {};
  ReserveMilestone();
  const Tick covered = Advance();
  USMM_ASSIGN(const Fences::Fence fence, fences_->Record(nullptr, std::nullopt));
  AddMilestone({covered, fence});
  return {};
}

bool DeviceTimeline::CanPass(Tick tick) {
  if (IsGone(*backend_)) return IsSet(ProcessFlag::kForked);
  if (!Timeline::CanPass(tick)) return false;
  if (const Lock lock(mutex_); IsCovered(tick)) return true;
  const Result<bool> capturing = any_capturing_();
  return !capturing || !*capturing;
}

void DeviceTimeline::OnDeviceIdle() {
  const Lock lock(mutex_);
  fences_->OnDeviceIdle();
}

}  // namespace usmm::internal
