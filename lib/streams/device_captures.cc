// The captures in progress on a device, and the groups whose memory they use.

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "lib/base/try.h"
#include "lib/streams/device_streams.h"

namespace usmm::internal {
namespace {

// Releases a hold when the graph that the stream is recording can run no more. Where the driver
// cannot tell when that is, the hold stays for good.
Result<void> ReleaseWithGraph(Captures& captures, NativeStream stream,
                              const std::shared_ptr<GraphLifetime>& lifetime) {
  Result<void> watched = captures.OnGraphReleased(stream, lifetime->Releaser());
  return watched.code() == ErrorCode::kUnsupported ? Result<void>() : watched;
}

}  // namespace

Result<DeviceStreams::Capture*> DeviceStreams::FindCapture(std::uint64_t id,
                                                           const ResolvedStream& real) {
  Capture* capture = nullptr;
  bool followed = false;
  {
    const Lock lock(mutex_);
    if (const auto known = captures_by_id_.find(id); known != captures_by_id_.end()) {
      capture = &known->second;
      followed = capture->followed;
    }
  }
  if (capture == nullptr) {
    const auto graph = std::make_shared<GraphLifetime>();
    Capture created = {graph, std::make_shared<CaptureGroup>(graph), {}};
    USMM_TRY(ReleaseWithGraph(*captures_, real.handle, graph));
    const Lock lock(mutex_);
    Sweep();
    capture = &captures_by_id_.try_emplace(id, std::move(created)).first->second;
  }
  if (real.state->is_bare() && !followed) {
    USMM_TRY(followers_.Follow(real.handle, /*group=*/0));
    const Lock lock(mutex_);
    capture->followed = true;
  }
  return capture;
}

Result<DeviceStreams::Shared> DeviceStreams::FindCaptureStream(std::uint64_t id,
                                                               const ResolvedStream& real) {
  USMM_ASSIGN(Capture* const capture, FindCapture(id, real));
  const Lock lock(mutex_);
  Shared& stream = capture->streams[real.state->serial];
  if (stream != nullptr) return stream;
  // This capture may free a block of an earlier one, which the real stream's work still uses.
  if (capture->inherits_blocks) {
    capture->group->lifetime()->Extend(real.named != nullptr ? Now(real.named->timeline)
                                                             : WholeDevice());
  }
  return stream = capture->group->StreamFor(*real.state);
}

Result<void> DeviceStreams::JoinCapture(StreamState& stream, NativeStream handle, bool is_borrowed,
                                        const std::shared_ptr<CaptureGroup>& group,
                                        bool group_has_blocks) {
  std::optional<std::uint64_t> id;
  USMM_ASSIGN(const ResolvedStream real, ResolveReal(stream, handle, is_borrowed, id));
  if (!id) return Error(ErrorCode::kInvalidArgument, "the stream is not capturing a graph");
  USMM_ASSIGN(Capture* const capture, FindCapture(*id, real));
  const auto check_joined = [&]() -> Result<void> {
    if (capture->group == group) return {};
    return Error(ErrorCode::kInvalidArgument, "the capture has joined another graph pool");
  };
  if (const Lock lock(mutex_); capture->joined) return check_joined();

  // Captures that overlap may become parts of one graph, so neither precedes the other.
  USMM_ASSIGN(const bool overlaps, followers_.AnyCapturing(group->number()));
  USMM_TRY(followers_.Follow(real.handle, group->number()));
  const std::shared_ptr<GraphLifetime>& lifetime = group->lifetime();
  lifetime->Hold();
  absl::Cleanup release = [&] { lifetime->Release(); };
  USMM_TRY(ReleaseWithGraph(*captures_, real.handle, lifetime));
  std::move(release).Cancel();

  const Lock lock(mutex_);
  if (capture->joined) return check_joined();
  // The pool's later graphs may use what this capture has allocated before it joined.
  capture->graph->Extend(Now(std::make_shared<GraphTimeline>(lifetime)));
  if (!overlaps) group->BeginCapture();
  capture->group = group;
  capture->streams.clear();
  capture->joined = true;
  capture->inherits_blocks = group_has_blocks;
  // Of captures that overlap, each may outlast the other and so free its blocks.
  for (auto& [other_id, other] : captures_by_id_) {
    other.inherits_blocks |= overlaps && other.group == group;
  }
  return {};
}

}  // namespace usmm::internal
