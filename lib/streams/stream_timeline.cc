#include "lib/streams/stream_timeline.h"

#include "lib/base/detours.h"
#include "lib/base/try.h"

namespace usmm::internal {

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

void FencedTimeline::Poll(Tick tick) {
  if (IsGone(*backend_)) return;
  const Lock lock(mutex_);
  if (milestones_.size() >= kMostMilestones) Retire();
  if (milestones_.size() < kMostMilestones && !Passed(tick)) Cover(tick);
  Retire();
}

bool FencedTimeline::OrderBefore(Tick tick, Backend& backend, NativeStream stream) {
  if (IsGone(*backend_)) return false;
  const Lock lock(mutex_);
  if (Passed(tick)) return true;
  Cover(tick);
  if (milestones_.empty() || milestones_.back().tick < tick) return false;
  // Earlier fences count too, in case they are on an earlier stream with the same handle.
  for (const Milestone& milestone : milestones_) {
    if (!fences_->OrderBefore(milestone.fence, backend, stream)) return false;
    if (milestone.tick >= tick) break;
  }
  return true;
}

void FencedTimeline::Retire() {
  auto next = milestones_.begin();
  Result<bool> done = true;
  for (; next != milestones_.end(); ++next) {
    if (!Passed(next->tick)) done = fences_->IsDone(next->fence);
    if (!done || !*done) break;
    MarkPassed(next->tick);
    fences_->Release(next->fence);
  }
  milestones_.erase(milestones_.begin(), next);
  if (!done) OnFailedQuery();
}

Result<void> LazyTimeline::Synchronize() {
  const Tick tick = Advance();
  USMM_TRY(backend_->streams().Synchronize(stream_));
  MarkPassed(tick);
  return {};
}

void LazyTimeline::IfOpen(absl::FunctionRef<void()> action) {
  if (IsGone(*backend_)) return;
  const Lock lock(mutex_);
  if (!closed_) action();
}

void LazyTimeline::Close(std::optional<Point> fallback, bool used) {
  if (IsGone(*backend_)) return;
  const Lock lock(mutex_);
  if (!used) {
    closed_ = true;
    return MarkPassed(kForever);
  }
  // Worth a second try, since the fallback holds memory until someone waits for the whole device.
  for (int tries = 0; tries < 2 && !closed_; ++tries) closed_ = Record(/*last=*/true);
  if (!std::exchange(closed_, true)) fallback_ = std::move(fallback);
  Retire();
}

void LazyTimeline::Cover(Tick tick) {
  if (fallback_ && fallback_->passed()) MarkPassed(kForever);
  if (!closed_ && (milestones_.empty() || milestones_.back().tick < tick)) Record(/*last=*/false);
}

// Another thread may begin a capture on the stream at any moment. Recording into a capture does it
// no harm, but querying that fence would break it. So look before and after, and drop the fence.
bool LazyTimeline::Record(bool last) {
  if (fences_->MayBeCapturing(stream_)) return false;
  const Tick tick = last ? kForever : Advance();
  const Result<Fences::Fence> fence = fences_->Record(stream_, std::nullopt);
  if (!fence) return false;
  if (fences_->MayBeCapturing(stream_)) {
    fences_->Release(*fence);
    return false;
  }
  milestones_.push_back({tick, *fence});
  return true;
}

// A whole capture can slip between the two looks. Its fence fails every query, so start afresh.
void LazyTimeline::OnFailedQuery() {
  if (closed_) return;
  for (const Milestone& milestone : milestones_) fences_->Release(milestone.fence);
  milestones_.clear();
}

Result<void> EagerTimeline::Touch(NativeStream stream) {
  const Lock lock(mutex_);
  if (one_stream_ && !milestones_.empty() && !last_is_awaited_) {
    USMM_TRY(fences_->Record(stream, milestones_.back().fence));
    return {};
  }
  if (milestones_.size() >= kMostMilestones) Retire();
  USMM_ASSIGN(const Fences::Fence fence, fences_->Record(stream, std::nullopt));
  milestones_.push_back({Advance() + 1, fence});
  last_is_awaited_ = false;
  return {};
}

void EagerTimeline::Cover(Tick tick) { last_is_awaited_ |= tick == now(); }

}  // namespace usmm::internal
