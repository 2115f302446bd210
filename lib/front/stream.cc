#include "usmm/stream.h"

#include <utility>

#include "lib/base/try.h"
#include "lib/front/process.h"
#include "lib/streams/stream_timeline.h"

namespace usmm {
namespace {

using Type = internal::StreamState::Type;

Result<void> SynchronizeState(internal::StreamState& stream) {
  USMM_TRY(stream.device.CheckDriver());
  switch (stream.type) {
    case Type::kNative:
      if (!stream.MayBeDiverted()) return stream.lazy_timeline().Synchronize();
      break;
    case Type::kCallbacks:
      USMM_TRY(
          internal::AwaitAll({internal::Now(stream.timeline)}, internal::Clock::time_point::max()));
      return {};
    default:
      break;
  }
  return stream.device.backend().streams().Synchronize(stream.native);
}

}  // namespace

NativeStream Stream::native() const { return state_->native; }

Result<void> Stream::Synchronize() const {
  USMM_TRY(SynchronizeState(*state_));
  internal::Process::Get().Upkeep(&state_->device);
  return {};
}

// This goes straight to the driver, since in a capture the fence has to become part of the graph.
Result<void> Stream::WaitFor(const Stream& other) const {
  USMM_TRY(state_->CheckTakesWork());
  USMM_TRY(other.state_->CheckTakesWork());
  Backend& waiter = state_->device.backend();
  Backend& signaller = other.state_->device.backend();
  if (waiter.family() != signaller.family()) {
    return Error(ErrorCode::kWrongDevice, "a stream of " + state_->device.device_id() +
                                              " cannot wait for one of " +
                                              other.state_->device.device_id());
  }
  return internal::OrderStreams(signaller, other.native(), waiter, native());
}

Result<void> Stream::Enqueue(std::function<void()> work) const {
  USMM_TRY(state_->CheckTakesWork());
  if (!work) return Error(ErrorCode::kInvalidArgument, "the work to enqueue is empty");
  return state_->device.backend().streams().Enqueue(native(), std::move(work));
}

}  // namespace usmm
