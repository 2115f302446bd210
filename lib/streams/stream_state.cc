#include "lib/streams/stream_state.h"

#include <utility>

#include "lib/base/try.h"
#include "lib/streams/device_streams.h"

namespace usmm::internal {
namespace {

constinit std::atomic<std::uint64_t> g_serials = 0;

// A hit learns of one through Captures. A bare handle's streams get new IDs, and the CPU has no
// resets.
bool NoticesReset(StreamState::Type type, Backend& backend) {
  if (type == StreamState::Type::kBorrowed || backend.survives_fork_and_exit()) return true;
  return type == StreamState::Type::kNative && backend.captures() != nullptr;
}

}  // namespace

StreamState::StreamState(Type stream_type, DeviceStreams& streams,
                         std::shared_ptr<Timeline> stream_timeline, NativeStream stream,
                         Captures* capture_queries)
    : captures(capture_queries),
      native(stream),
      watched(NoticesReset(stream_type, streams.backend()) ? &streams.backend() : nullptr),
      type(stream_type),
      serial(++g_serials),
      key(AcquireStreamKey(serial)),
      device(streams),
      timeline(std::move(stream_timeline)) {}

Result<void> StreamState::CheckTakesWork() const {
  if (type != Type::kCallbacks) return device.CheckDriver();
  return Error(ErrorCode::kUnsupported, "a stream made of callbacks cannot be given work");
}

void StreamState::IfCapturing(absl::FunctionRef<void()> action) const {
  if (captures == nullptr || native == nullptr) return;
  lazy_timeline().IfOpen([&] {
    if (captures->MayBeCapturing(native)) action();
  });
}

Result<Point> ResolvedStream::Mark() const {
  if (state->is_bare()) {
    if (off_limits) return state->device.WholeDevice();
    USMM_TRY(static_cast<EagerTimeline&>(*state->timeline).Touch(handle));
  }
  return Now(state->timeline);
}

}  // namespace usmm::internal
