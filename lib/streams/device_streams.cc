#include "lib/streams/device_streams.h"

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "lib/base/at_load.h"
#include "lib/base/process_flags.h"
#include "lib/base/range.h"
#include "lib/base/try.h"

namespace usmm::internal {
namespace {

using Type = StreamState::Type;
using Role = StreamIdentity::Role;

WeakList<DeviceStreams>& AllDevices() {
  static auto& devices = *new WeakList<DeviceStreams>;
  return devices;
}

}  // namespace

WeakList<DeviceStreams>& DeviceStreams::All() { return AllDevices(); }

// Unlike a thread's id, this never repeats.
std::uint64_t DeviceStreams::ThreadSerial() {
  static constinit std::atomic<std::uint64_t> serials = 0;
  thread_local const std::uint64_t serial = ++serials;
  return serial;
}

std::shared_ptr<DeviceStreams> DeviceStreams::Make(std::shared_ptr<Backend> backend,
                                                   std::string device_id, NativeContext context) {
  auto device = std::make_shared<DeviceStreams>(std::move(backend), std::move(device_id), context);
  All().Add(device);
  return device;
}

DeviceStreams::DeviceStreams(std::shared_ptr<Backend> backend, std::string device_id,
                             NativeContext context)
    : backend_(std::move(backend)),
      driver_streams_(backend_->streams()),
      captures_(backend_->captures()),
      device_fences_(backend_->device_fences()),
      key_{backend_->family(), std::move(device_id), context},
      whole_device_(std::make_shared<DeviceTimeline>(
          backend_,
          [key = key_, family = waits_break_all_captures()] { return AnyCapturing(key, family); })),
      default_(NewLazyStream(Type::kNative, StreamFences(*backend_), nullptr,
                             backend_->streams().own_default())),
      borrowed_(std::make_shared<StreamState>(Type::kBorrowed, *this, nullptr)),
      followers_(*backend_),
      mutex_(backend_->survives_fork_and_exit()) {}

DeviceStreams::~DeviceStreams() {
  default_->closed = true;
  // Another device's pool of host memory may still depend on it.
  if (default_.use_count() > 1 || default_->timeline.use_count() > 1) {
    default_->lazy_timeline().Close(WholeDevice(), /*used=*/true);
  }
}

DeviceStreams::Shared DeviceStreams::NewLazyStream(Type type, std::unique_ptr<Fences> fences,
                                                   NativeStream native, NativeStream fenced) {
  return std::make_shared<StreamState>(
      type, *this, std::make_shared<LazyTimeline>(backend_, std::move(fences), fenced), native,
      type == Type::kNative ? captures_ : nullptr);
}

Result<DeviceStreams::Handle> DeviceStreams::Create() {
  USMM_TRY(CheckDriver());
  USMM_ASSIGN(NativeStream native, backend_->streams().Create());
  absl::Cleanup destroy = [&] { backend_->streams().Destroy(native); };
  Shared stream = NewLazyStream(Type::kNative, StreamFences(*backend_), native, native);
  std::move(destroy).Cancel();
  return Open(std::move(stream), /*destroy_on_close=*/true);
}

Result<DeviceStreams::Handle> DeviceStreams::Adopt(NativeStream stream) {
  USMM_TRY(CheckDriver());
  USMM_ASSIGN(const StreamIdentity identity, backend_->streams().Identify(stream));
  if (identity.role == Role::kDefault) return DefaultHandle();
  if (identity.role == Role::kPerThread) {
    // No other thread could fence it, so it is treated as the bare handle that it is.
    auto borrowed = std::make_shared<StreamState>(Type::kBorrowed, *this, nullptr, stream);
    return Handle(borrowed.get(), [borrowed, device = shared_from_this()](StreamState*) {});
  }
  USMM_TRY(CheckOwnership(stream));
  return Open(NewLazyStream(Type::kNative, StreamFences(*backend_), stream, stream),
              /*destroy_on_close=*/false);
}

DeviceStreams::Handle DeviceStreams::FromCallbacks(StreamCallbacks callbacks) {
  Handle stream =
      Open(NewLazyStream(Type::kCallbacks, CallbackFences(std::move(callbacks)), nullptr, nullptr),
           /*destroy_on_close=*/false);
  const Lock lock(mutex_);
  std::erase_if(unscheduled_, [](const auto& timeline) { return timeline->Passed(UINT64_MAX); });
  unscheduled_.push_back(stream->timeline);
  any_unscheduled_ = true;
  stream->used = true;
  return stream;
}

// If anything here throws, the handle's deleter closes the stream.
DeviceStreams::Handle DeviceStreams::Open(Shared stream, bool destroy_on_close) {
  StreamState* state = stream.get();
  Handle handle(state, [stream, device = shared_from_this(), destroy_on_close](StreamState*) {
    device->Close(*stream, destroy_on_close);
  });
  const Lock lock(mutex_);
  open_[state] = std::move(stream);
  return handle;
}

void DeviceStreams::Close(StreamState& stream, bool destroy) {
  if (IsGone(*backend_)) return;
  stream.lazy_timeline().Close(WholeDevice(), stream.used);
  stream.closed = true;
  if (destroy) backend_->streams().Destroy(stream.native);
  const Lock lock(mutex_);
  open_.erase(&stream);
}

std::vector<DeviceStreams::Shared> DeviceStreams::OpenStreams() {
  std::vector<Shared> streams;
  const Lock lock(mutex_);
  streams.reserve(open_.size());
  for (const auto& [state, stream] : open_) streams.push_back(stream);
  return streams;
}

Result<ResolvedStream> DeviceStreams::Resolve(StreamState& stream, NativeStream handle,
                                              bool is_borrowed) {
  std::optional<std::uint64_t> capture;
  Result<ResolvedStream> resolved = ResolveReal(stream, handle, is_borrowed, capture);
  if (resolved && capture) {
    USMM_ASSIGN(resolved->keep_alive, FindCaptureStream(*capture, *resolved));
    resolved->state = resolved->keep_alive.get();
  }
  return resolved;
}

Result<ResolvedStream> DeviceStreams::ResolveReal(StreamState& stream, NativeStream handle,
                                                  bool is_borrowed,
                                                  std::optional<std::uint64_t>& capture) {
  USMM_TRY(CheckDriver());
  ResolvedStream resolved = {&stream, handle, false, nullptr};
  const bool diverted_default = &stream == default_.get() && stream.MayBeDiverted();
  if (stream.type == Type::kBorrowed || diverted_default) {
    Result<Shared> found = FindBare(handle);
    // In an unrelated context, a borrowed 0 is a stream that usmm cannot fence. The Stream that
    // stands for the default one stays the device's own.
    const bool stays = diverted_default && !is_borrowed && found.code() == ErrorCode::kWrongDevice;
    if (!stays) {
      USMM_ASSIGN(resolved.keep_alive, std::move(found));
      resolved.state = resolved.keep_alive.get();
    }
  }
  StreamState& real = *resolved.state;
  if (!real.used) real.used = true;
  if (!real.is_bare()) resolved.named = &real;

  if (captures_ == nullptr || real.type == Type::kCallbacks) return resolved;
  // The hit's question is the quicker one, but leaves out captures that a default stream would
  // break.
  const bool is_default = &real == default_.get() || real.stand_in != nullptr;
  if (!(is_default || captures_->MayBeDiverted(handle)) || !captures_->MayBeCapturing(handle)) {
    return resolved;
  }
  USMM_ASSIGN(capture, captures_->CaptureId(handle));
  resolved.off_limits = !capture;
  return resolved;
}

Result<void> DeviceStreams::CheckOwnership(NativeStream stream) {
  USMM_ASSIGN(const bool owns, backend_->streams().Owns(stream));
  if (owns) return {};
  return Error(ErrorCode::kWrongDevice, absl::StrCat("the stream is not one of ", key_.id));
}

Result<DeviceStreams::Shared> DeviceStreams::FindBare(NativeStream handle) {
  USMM_ASSIGN(const StreamIdentity identity, backend_->streams().Identify(handle));
  BareKey key = {KeyType::kHandle, ToAddress(handle), 0};
  if (identity.role == Role::kDefault) {
    if (identity.subcontext == 0) return default_;
    key = {KeyType::kDefault, 0, identity.subcontext};
  } else if (identity.role == Role::kPerThread) {
    key = {KeyType::kThread, ThreadSerial(), identity.subcontext};
  } else if (identity.id) {
    key = {KeyType::kStreamId, *identity.id, 0};
  }

  // With no ID, the handle may have gone to another device's stream since it was last seen.
  const bool anonymous = std::get<KeyType>(key) == KeyType::kHandle;
  Shared known = FindBare(key);
  if (known == nullptr || anonymous) USMM_TRY(CheckOwnership(handle));
  if (known != nullptr) return known;
  return AddBare(key, anonymous ? Type::kAnonymous : Type::kBare, StreamFences(*backend_));
}

DeviceStreams::Shared DeviceStreams::FindBare(const BareKey& key) {
  const Lock lock(mutex_);
  const auto known = bare_.find(key);
  if (known == bare_.end()) return nullptr;
  const auto [type, id, subcontext] = key;
  if (type == KeyType::kStreamId) bare_keys_.Set(id, known->second->key);
  return known->second;
}

DeviceStreams::Shared DeviceStreams::AddBare(const BareKey& key, Type type,
                                             std::unique_ptr<Fences> fences) {
  const auto stream = std::make_shared<StreamState>(
      type, *this,
      std::make_shared<EagerTimeline>(backend_, std::move(fences), type == Type::kBare,
                                      whole_device_));
  if (std::get<KeyType>(key) == KeyType::kDefault) stream->stand_in = whole_device_;
  const Lock lock(mutex_);
  Sweep();
  return bare_.try_emplace(key, stream).first->second;
}

void DeviceStreams::Sweep() {
  constexpr std::size_t kFewest = 16;
  if (bare_.size() + captures_by_id_.size() < sweep_at_) return;
  std::erase_if(bare_, [](const auto& entry) { return entry.second.use_count() == 1; });
  std::erase_if(captures_by_id_, [](const auto& entry) { return !entry.second.graph->is_held(); });
  sweep_at_ = 2 * (bare_.size() + captures_by_id_.size()) + kFewest;
}

Result<void> DeviceStreams::CheckDriver() const {
  if (IsUsable()) return {};
  if (IsGone(*backend_)) return DriverGoneError(key_.id);
  return Error(ErrorCode::kDriverGone,
               absl::StrCat(key_.id,
                            " has been reset, which ended its streams and blocks; open "
                            "the device again"));
}

USMM_CREATE_AT_LOAD(AllDevices());

}  // namespace usmm::internal
