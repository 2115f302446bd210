#include "lib/front/disposal.h"

#include <algorithm>
#include <utility>

#include "lib/base/try.h"
#include "lib/front/pool_state.h"

namespace usmm::internal {
namespace {

using SharedStream = std::shared_ptr<StreamState>;

// A stream that captures has work from before the capture too, which may be using a block from
// outside it. This is what stands for that work, or null.
SharedStream WorkBeforeCapture(const Block& block, const ResolvedStream& stream) {
  const std::uint64_t capture = stream.state->capture;
  const bool same_group = block.stream != nullptr && block.stream->capture == capture;
  if (!stream.off_limits && (capture == 0 || same_group)) return nullptr;
  if (stream.named != nullptr) return stream.named->shared_from_this();
  // A bare handle that cannot be fenced now never can be, so its whole device stands in for it.
  return std::make_shared<StreamState>(StreamState::Type::kAnonymous, stream.state->device,
                                       stream.state->device.WholeDevice().timeline);
}

// The stream may have begun a capture since RecordUse, which then uses the block as well.
Result<void> MarkUse(StreamState& use, Points& after) {
  after.push_back(use.WorkSoFar());
  Result<ResolvedStream> now = ResolvedStream();
  use.IfCapturing([&] { now = use.device.Resolve(use, use.native, /*is_borrowed=*/false); });
  if (now.code() == ErrorCode::kDriverGone) return {};
  USMM_TRY(now);
  if (now->state != nullptr) after.push_back(Now(now->state->timeline));
  return {};
}

}  // namespace

Result<void> DecideWaits(const Block& block, FreeForm form, const ResolvedStream* stream,
                         Disposal& disposal) {
  disposal.stream = stream;
  disposal.parked = form == FreeForm::kParked;
  Points& after = disposal.after;
  const StreamState* freed_on = stream != nullptr ? stream->state : nullptr;
  const bool idle = form == FreeForm::kIdle;
  DeviceState& device = PoolOf(block).device();

  if (form == FreeForm::kPlain)
    USMM_TRY(device.MarkAllWork(PoolOf(block).kind(), block.range.begin, after));
  if (form == FreeForm::kParked)
    USMM_TRY(device.streams().MarkAllWorkEverywhere(/*freed=*/0, after));
  if (stream != nullptr) {
    if (const SharedStream earlier = WorkBeforeCapture(block, *stream)) {
      after.push_back(Now(earlier->timeline));
    }
  }

  // Even for an idle block, a vendor's pool must have finished allocating it.
  if (block.stream != nullptr && block.stream.get() != freed_on &&
      (!idle || PoolOf(block).allocator().allocates_on_stream())) {
    after.push_back(block.stream->WorkSoFar());
  }
  if (block.notes != nullptr && !idle) {
    for (const SharedStream& use : block.notes->uses) {
      if (use.get() != freed_on) USMM_TRY(MarkUse(*use, after));
    }
  }
  return {};
}

Result<void> NoteUse(const Block& block, const ResolvedStream& stream) {
  USMM_TRY(stream.Mark());
  // A Stream can also go on using the block after its capture has ended.
  const SharedStream real =
      stream.named != nullptr ? stream.named->shared_from_this() : WorkBeforeCapture(block, stream);
  return PoolOf(block).allocator().Annotate(block.range.begin, [&](Notes& notes) {
    for (const SharedStream& use : {real, stream.state->shared_from_this()}) {
      const auto is_same = [&](const SharedStream& known) {
        return known->timeline == use->timeline;
      };
      if (use != nullptr && std::none_of(notes.uses.begin(), notes.uses.end(), is_same)) {
        notes.uses.push_back(use);
      }
    }
  });
}

}  // namespace usmm::internal
