#include "backends/cuda/context.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <thread>

#include "absl/strings/str_cat.h"
#include "lib/base/try.h"

namespace usmm::internal::cuda {
namespace {

// Releasing the last reference to a primary context destroys it, with the work still queued on it
// and whatever the program loaded or allocated through the context of a usmm stream. So the first
// reference to each is kept for good, as the CUDA runtime does.
bool KeepForGood(int ordinal) {
  static std::array<std::atomic<bool>, 256> kept;
  const auto index = static_cast<std::size_t>(ordinal);
  return index >= kept.size() || !kept[index].exchange(true);
}

bool LacksContext(CUresult status) {
  return status == Api::kInvalidContext || status == Api::kContextDestroyed;
}

// The errors after which, says cuda.h, a context runs nothing more. Older headers lack some names.
bool IsKernelFault(int status) {
  constexpr std::array kFaults = {226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 911};
  return std::find(kFaults.begin(), kFaults.end(), status) != kFaults.end();
}

// Whether the current context, whose id is `id`, is a green one. Asking about its default stream
// would invalidate a capture on a blocking stream, so this makes a stream to ask about, and
// remembers the answer.
Reply<Api> IsCurrentGreen(const Api& api, unsigned long long id, bool& is_green) {
  // Each is 0, or (id + 1) * 2 + is_green.
  static constinit std::array<std::atomic<unsigned long long>, 256> answers{};
  std::atomic<unsigned long long>& slot = answers[id % answers.size()];
  if (const unsigned long long answer = slot.load(); answer / 2 == id + 1) {
    is_green = answer % 2 != 0;
    return {};
  }
  const RelaxedMode relaxed(api);
  CUstream stream = nullptr;
  Reply<Api> reply = Ask(api, api.stream_create, &stream, Api::kNonBlocking);
  if (!reply) return reply;
  Api::GreenContext green = nullptr;
  reply = Ask(api, api.stream_green, stream, &green);
  api.stream_destroy.call(stream);
  is_green = green != nullptr;
  if (reply) slot.store((id + 1) * 2 + (is_green ? 1 : 0));
  return reply;
}

}  // namespace

Context::~Context() {
  if (must_release_) api_.primary_release.call(ordinal_);
}

Result<void> Context::AdoptCallers() {
  USMM_ASSIGN(const int device, DeviceOf(handle()));
  if (device != ordinal_) {
    return Error(ErrorCode::kWrongDevice,
                 absl::StrCat("the context belongs to cuda:", device, ", not cuda:", ordinal_));
  }
  if (api_.context_id) {
    unsigned long long id = 0;
    USMM_TRY(Check(api_, api_.context_id, handle(), &id));
    id_ = id;
  }
  if (IsPrimaryInactive()) return {};
  const RelaxedMode relaxed(api_);
  CUcontext primary = nullptr;
  USMM_TRY(Check(api_, api_.primary_retain, &primary, ordinal_));
  api_.primary_release.call(ordinal_);
  is_primary_ = primary == handle();
  return {};
}

Reply<Api> Context::EnterCallers(NativeStream stream, Previous& previous) {
  ++entered_;
  const Reply<Api> reply = returned_ ? Reply<Api>{Api::kContextDestroyed, "using a closed device"}
                                     : MakeCurrent(stream, previous);
  previous.counted = static_cast<bool>(reply);
  if (!reply) --entered_;
  return reply;
}

// Other threads may be inside, asking about fences. One that stays longer is blocked by work that
// did not finish.
void Context::Return(const Result<bool>& finished) {
  constexpr std::chrono::milliseconds kLongestCall(100);
  if (finished ? *finished : IsKernelFault(finished.error().driver_code)) saw_reset_ = true;
  returned_ = true;
  const auto deadline = std::chrono::steady_clock::now() + kLongestCall;
  while (entered_ > 0 && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
}

Result<bool> Context::Owns(CUstream stream) const {
  if (!api_.stream_context) return true;
  CUcontext context = nullptr;
  USMM_TRY(Check(api_, api_.stream_context, stream, &context));
  if (context == handle()) return true;
  USMM_ASSIGN(const int device, DeviceOf(context));
  if (device != ordinal_) return false;
  if (is_primary_ && api_.stream_green) {
    Api::GreenContext green = nullptr;
    USMM_TRY(Check(api_, api_.stream_green, stream, &green));
    if (green != nullptr) return true;
  }
  // An event can only be recorded on a stream of its own context, or of its green contexts.
  return Error(ErrorCode::kWrongDevice,
               "the stream belongs to another context of this device; open the device with it");
}

Result<CUcontext> Context::AsPeer() {
  USMM_TRY(ToResult(api_, Retain()));
  return handle();
}

Result<std::uint64_t> Context::SubcontextOf(NativeStream stream) {
  Owner owner;
  USMM_TRY(ToResult(api_, FindOwner(stream, owner)));
  if (owner.type == Owner::Type::kForeign) {
    return Error(ErrorCode::kWrongDevice,
                 "the handle means a stream of the current context, which is another context of "
                 "this device; open the device with it");
  }
  return owner.type == Owner::Type::kGreen ? owner.green_id + 1 : 0;
}

bool Context::WasReset() {
  if (saw_reset()) return true;
  // A reset leaves other contexts alone, and before the first use there is nothing to lose.
  if (!is_primary_ || handle() == nullptr || !AskIfReset()) return false;
  saw_reset_.store(true, std::memory_order_relaxed);
  return true;
}

void Context::RunAfterReset(absl::FunctionRef<Reply<Api>()> call) const {
  if (!LacksContext(call().status)) return;
  const RelaxedMode relaxed(api_);
  CUcontext primary = nullptr;
  if (!Ask(api_, api_.primary_retain, &primary, ordinal_)) return;
  if (Ask(api_, api_.context_push, primary)) {
    call();
    Leave({.pushed = true});
  }
  api_.primary_release.call(ordinal_);
}

bool Context::IsPrimaryInactive() const {
  unsigned flags = 0;
  int active = 0;
  return api_.primary_state && Ask(api_, api_.primary_state, ordinal_, &flags, &active) &&
         active == 0;
}

Reply<Api> Context::Retain() {
  if (handle() != nullptr) return {};
  const std::lock_guard lock(retain_mutex_);
  if (handle() != nullptr) return {};
  const RelaxedMode relaxed(api_);
  CUcontext context = nullptr;
  Reply<Api> reply = Ask(api_, api_.primary_retain, &context, ordinal_);
  if (!reply) return reply;
  const bool must_release = !KeepForGood(ordinal_);
  unsigned long long id = kNoId;
  if (api_.context_id) reply = Ask(api_, api_.context_id, context, &id);
  if (!reply) {
    if (must_release) api_.primary_release.call(ordinal_);
    return reply;
  }
  must_release_ = must_release;
  id_.store(id, std::memory_order_relaxed);
  context_.store(context, std::memory_order_release);
  return {};
}

Reply<Api> Context::Push(NativeStream stream, Previous& previous) {
  Reply<Api> reply = Retain();
  Owner owner;
  if (reply && api_.stream_green) reply = FindOwner(stream, owner);
  if (!reply || owner.type == Owner::Type::kGreen) return reply;
  reply = Ask(api_, api_.context_push, handle());
  previous.pushed = static_cast<bool>(reply);
  return reply;
}

Result<int> Context::DeviceOf(CUcontext context) const {
  USMM_TRY(Check(api_, api_.context_push, context));
  CUdevice device = 0;
  const Reply<Api> asked = Ask(api_, api_.context_device, &device);
  Leave({.pushed = true});
  USMM_TRY(ToResult(api_, asked));
  return device;
}

// With no context current, a dead one or another device's, the handle means this context's stream.
Reply<Api> Context::FindOwner(NativeStream stream, Owner& owner) {
  if (!FollowsContext(stream)) return {};
  CUcontext current = nullptr;
  Reply<Api> reply = Ask(api_, api_.context_current, &current);
  if (!reply || current == nullptr || current == handle()) return reply;
  CUdevice device = 0;
  reply = Ask(api_, api_.context_device, &device);
  if (LacksContext(reply.status)) return {};
  if (!reply || device != ordinal_) return reply;

  // The primary context is active whenever it, or one of its green contexts, is current.
  if (!IsAbsent()) reply = Retain();
  if (!reply || current == handle()) return reply;
  bool is_green = false;
  if (is_primary_ && api_.stream_green && api_.context_id) {
    reply = Ask(api_, api_.context_id, current, &owner.green_id);
    if (reply) reply = IsCurrentGreen(api_, owner.green_id, is_green);
    if (!reply) return reply;
  }
  // The driver gives a green context no per-thread stream, so the handle has only its usual
  // meaning.
  if (is_green && RoleOf(stream) == StreamIdentity::Role::kPerThread) {
    Api::CaptureStatus capture = Api::kNotCapturing;
    const CUresult status =
        Invoke(api_, api_.is_capturing, static_cast<CUstream>(stream), &capture);
    if (status == CUDA_ERROR_INVALID_HANDLE) return {};
  }
  owner.type = is_green ? Owner::Type::kGreen : Owner::Type::kForeign;
  return {};
}

bool Context::MayDivertElsewhere(NativeStream stream) {
  Owner owner;
  return WasReset() || !FindOwner(stream, owner) || owner.type != Owner::Type::kThis;
}

// The primary context keeps its handle through a reset, so it is always safe to ask about.
bool Context::AskIfReset() const {
  if (api_.context_id) {
    unsigned long long id = 0;
    const CUresult status = api_.context_id.call(handle(), &id);
    return status == CUDA_SUCCESS ? id != id_.load(std::memory_order_relaxed)
                                  : LacksContext(status);
  }
  if (!marker_.placed()) return IsPrimaryInactive();
  if (!marker_.IsGone()) return false;
  // The query may have failed only because this thread has no usable context.
  const CUresult pushed = api_.context_push.call(handle());
  if (pushed != CUDA_SUCCESS) return LacksContext(pushed);
  const bool gone = marker_.IsGone();
  Leave({.pushed = true});
  return gone;
}

}  // namespace usmm::internal::cuda
