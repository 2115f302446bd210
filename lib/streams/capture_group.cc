#include "lib/streams/capture_group.h"

#include <algorithm>

#include "lib/base/process_flags.h"
#include "lib/base/try.h"

namespace usmm::internal {

void GraphLifetime::Extend(const Point& point) {
  const Lock lock(mutex_);
  const auto known = std::ranges::find(extensions_, point.timeline, &Point::timeline);
  if (known == extensions_.end()) return extensions_.push_back(point);
  known->tick = std::max(known->tick, point.tick);
}

Points GraphLifetime::extensions() {
  const Lock lock(mutex_);
  return extensions_;
}

Result<void> GraphTimeline::Poll(Tick) {
  if (lifetime_->is_held() || DriversGone()) return {};
  const Points extensions = lifetime_->extensions();
  for (const Point& point : extensions) USMM_TRY(point.timeline->Poll(point.tick));
  if (AllPassed(extensions)) MarkPassed(kForever);
  return {};
}

Result<void> GraphTimeline::RequestFence(Tick) {
  if (lifetime_->is_held() || DriversGone()) return {};
  for (const Point& point : lifetime_->extensions()) {
    USMM_TRY(point.timeline->RequestFence(point.tick));
  }
  return {};
}

bool GraphTimeline::Precedes(Tick tick, const Timeline& later) const {
  if (&later == this) return true;
  return tick < now() && later.source() == Source::kGraph &&
         static_cast<const GraphTimeline&>(later).lifetime_ == lifetime_;
}

std::shared_ptr<StreamState> CaptureGroup::StreamFor(const StreamState& real) {
  if (const auto known = streams_.find(real.serial); known != streams_.end()) return known->second;
  const auto stream = std::make_shared<StreamState>(StreamState::Type::kCapture, real.device,
                                                    std::make_shared<GraphTimeline>(lifetime_));
  stream->capture = number_;
  return streams_.emplace(real.serial, stream).first->second;
}

void CaptureGroup::BeginCapture() {
  for (const auto& [serial, stream] : streams_) {
    static_cast<GraphTimeline&>(*stream->timeline).BeginCapture();
  }
}

}  // namespace usmm::internal
