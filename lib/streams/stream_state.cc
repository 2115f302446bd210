#include "lib/streams/stream_state.h"

#include <utility>

#include "lib/base/try.h"
#include "lib/streams/device_streams.h"
#include "lib/streams/stream_timeline.h"

namespace usmm::internal {
namespace {

constinit std::atomic<std::uint64_t> g_serials = 0;

}  // namespace

StreamState::StreamState(Type stream_type, DeviceStreams& streams,
                         std::shared_ptr<Timeline> stream_timeline, NativeStream stream,
                         Captures* capture_queries)
    : captures(capture_queries),
      native(stream),
      type(stream_type),
      serial(++g_serials),
      device(streams),
      timeline(std::move(stream_timeline)) {}

Result<void> StreamState::CheckTakesWork() const {
  if (type != Type::kCallbacks) return device.CheckDriver();
  return Error(ErrorCode::kUnsupported, "a stream made of callbacks cannot be given work");
}

bool StreamState::IfCapturing(absl::FunctionRef<void()> action) const {
  if (captures == nullptr || native == nullptr) return false;
  bool capturing = false;
  static_cast<LazyTimeline&>(*timeline).IfOpen([&] {
    capturing = MayBeCapturing();
    if (capturing) action();
  });
  return capturing;
}

std::shared_ptr<StreamState> ResolvedStream::UnmarkedWork(std::uint64_t capture) const {
  if (!off_limits && (state->capture == 0 || state->capture == capture)) return nullptr;
  if (named != nullptr) return named->shared_from_this();
  // A bare handle that cannot be fenced now never can be, so its whole device stands in for it.
  return std::make_shared<StreamState>(StreamState::Type::kAnonymous, state->device,
                                       state->device.WholeDevice().timeline);
}

Result<Point> ResolvedStream::Mark() const {
  if (state->is_bare()) {
    if (off_limits) return state->device.WholeDevice();
    USMM_TRY(static_cast<EagerTimeline&>(*state->timeline).Touch(handle));
  }
  return Now(state->timeline);
}

}  // namespace usmm::internal
