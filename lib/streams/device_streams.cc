#include "lib/streams/device_streams.h"

#include <algorithm>
#include <functional>

#include "absl/strings/str_cat.h"
#include "lib/base/at_load.h"
#include "lib/base/detours.h"
#include "lib/base/range.h"
#include "lib/base/try.h"
#include "lib/streams/stream_timeline.h"

namespace usmm::internal {
namespace {

using Type = StreamState::Type;

// A bare handle cannot be asked later whether its capture has ended. Unless it is seen again, the
// capture counts as running for this long after its last call.
constexpr std::chrono::seconds kBareCaptureLifetime(5);

// Unlike a thread's id, this never repeats.
std::uint64_t ThreadSerial() {
  static constinit std::atomic<std::uint64_t> serials = 0;
  thread_local const std::uint64_t serial = ++serials;
  return serial;
}

LazyTimeline& LazyTimelineOf(StreamState& stream) {
  return static_cast<LazyTimeline&>(*stream.timeline);
}

WeakList<DeviceStreams>& AllDevices() {
  static auto& devices = *new WeakList<DeviceStreams>;
  return devices;
}

constinit Relaxed<bool> g_any_unscheduled = false;

}  // namespace

std::shared_ptr<DeviceStreams> DeviceStreams::Make(std::shared_ptr<Backend> backend,
                                                   std::string device_id, NativeContext context) {
  auto device = std::make_shared<DeviceStreams>(std::move(backend), std::move(device_id), context);
  AllDevices().Add(device);
  return device;
}

DeviceStreams::DeviceStreams(std::shared_ptr<Backend> backend, std::string device_id,
                             NativeContext context)
    : Timeline(Source::kDevice, 1),
      backend_(std::move(backend)),
      captures_(backend_->captures()),
      device_id_(std::move(device_id)),
      context_(context),
      default_(NewLazyStream(Type::kNative, DriverFences(*backend_), nullptr)),
      borrowed_(std::make_shared<StreamState>(Type::kBorrowed, *this, nullptr)),
      mutex_(backend_->survives_fork_and_exit()) {}

DeviceStreams::~DeviceStreams() {
  default_->closed = true;
  // Another device's pool of host memory may still depend on it.
  if (default_.use_count() > 1 || default_->timeline.use_count() > 1) {
    LazyTimelineOf(*default_).Close(std::nullopt, /*used=*/true);
  }
}

DeviceStreams::Shared DeviceStreams::NewLazyStream(Type type, std::unique_ptr<Fences> fences,
                                                   NativeStream native) {
  return std::make_shared<StreamState>(
      type, *this, std::make_shared<LazyTimeline>(backend_, std::move(fences), native), native,
      type == Type::kNative ? captures_ : nullptr);
}

Result<DeviceStreams::Handle> DeviceStreams::Create() {
  USMM_TRY(CheckDriver());
  USMM_ASSIGN(NativeStream native, backend_->streams().Create());
  return Open(NewLazyStream(Type::kNative, DriverFences(*backend_), native),
              /*destroy_on_close=*/true);
}

Result<DeviceStreams::Handle> DeviceStreams::Adopt(NativeStream stream) {
  USMM_TRY(CheckDriver());
  USMM_ASSIGN(const StreamIdentity identity, backend_->streams().Identify(stream));
  if (identity.role == StreamIdentity::Role::kDefault) return DefaultHandle();
  if (identity.role == StreamIdentity::Role::kPerThread) {
    // No other thread could fence it, so it is treated as the bare handle that it is.
    auto borrowed = std::make_shared<StreamState>(Type::kBorrowed, *this, nullptr, stream);
    return Handle(borrowed.get(), [borrowed, device = shared_from_this()](StreamState*) {});
  }
  USMM_TRY(CheckOwnership(stream));
  return Open(NewLazyStream(Type::kNative, DriverFences(*backend_), stream),
              /*destroy_on_close=*/false);
}

DeviceStreams::Handle DeviceStreams::FromCallbacks(StreamCallbacks callbacks) {
  Shared stream = NewLazyStream(Type::kCallbacks, CallbackFences(std::move(callbacks)), nullptr);
  stream->used = true;
  {
    const Lock lock(mutex_);
    std::erase_if(unscheduled_, [](const auto& timeline) { return timeline->Passed(kForever); });
    unscheduled_.push_back(stream->timeline);
    g_any_unscheduled = true;
  }
  return Open(std::move(stream), /*destroy_on_close=*/false);
}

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
  LazyTimelineOf(stream).Close(WholeDevice(), stream.used);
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

Result<ResolvedStream> DeviceStreams::Resolve(StreamState& stream, NativeStream handle) {
  if (DriversGone()) USMM_TRY(CheckDriver());
  ResolvedStream resolved = {&stream, handle, false, nullptr};
  if (stream.type == Type::kBorrowed) {
    USMM_ASSIGN(resolved.keep_alive, FindBare(resolved.handle));
    resolved.state = resolved.keep_alive.get();
  }
  StreamState& real = *resolved.state;
  if (!real.used) real.used = true;
  if (!real.is_bare()) resolved.named = &real;

  const bool may_be_capturing = captures_ != nullptr && real.type != Type::kCallbacks &&
                                captures_->MayBeCapturing(resolved.handle);
  if (real.is_bare() && (may_be_capturing || any_bare_capture_)) {
    NoteBareCapture(resolved.handle, may_be_capturing);
  }
  if (!may_be_capturing) return resolved;

  USMM_ASSIGN(const std::optional<std::uint64_t> id, captures_->CaptureId(resolved.handle));
  resolved.off_limits = !id;
  if (id) {
    USMM_ASSIGN(resolved.keep_alive, FindCapture(*id, resolved));
    resolved.state = resolved.keep_alive.get();
  }
  return resolved;
}

Result<void> DeviceStreams::CheckOwnership(NativeStream stream) {
  USMM_ASSIGN(const bool owns, backend_->streams().Owns(stream));
  if (owns) return {};
  return Error(ErrorCode::kWrongDevice, absl::StrCat("the stream is not one of ", device_id_));
}

Result<DeviceStreams::Shared> DeviceStreams::FindBare(NativeStream handle) {
  USMM_ASSIGN(const StreamIdentity identity, backend_->streams().Identify(handle));
  if (identity.role == StreamIdentity::Role::kDefault) return default_;
  std::pair key = {KeyType::kHandle, std::uint64_t{ToAddress(handle)}};
  if (identity.role == StreamIdentity::Role::kPerThread) {
    key = {KeyType::kThread, ThreadSerial()};
  } else if (identity.id) {
    key = {KeyType::kStreamId, *identity.id};
  }

  const bool anonymous = key.first == KeyType::kHandle;
  if (!anonymous) {
    const Lock lock(mutex_);
    if (const auto known = bare_.find(key); known != bare_.end()) return known->second;
  }
  USMM_TRY(CheckOwnership(handle));
  const Lock lock(mutex_);
  Sweep();
  Shared& stream = bare_[key];
  if (stream == nullptr) {
    stream = std::make_shared<StreamState>(anonymous ? Type::kAnonymous : Type::kBare, *this,
                                           std::make_shared<EagerTimeline>(backend_, !anonymous));
  }
  return stream;
}

Result<DeviceStreams::Shared> DeviceStreams::FindCapture(std::uint64_t id,
                                                         const ResolvedStream& real) {
  std::unique_lock lock(mutex_);
  if (!captures_by_id_.contains(id)) {
    lock.unlock();
    auto released = std::make_shared<std::atomic<bool>>(false);
    // Where the driver cannot tell when the graph dies, its memory stays with it for good.
    const Result<void> watched =
        captures_->OnGraphReleased(real.handle, [released] { *released = true; });
    if (watched.code() != ErrorCode::kUnsupported) USMM_TRY(watched);
    lock.lock();
    Sweep();
    captures_by_id_.try_emplace(id, Capture{std::move(released), {}});
  }
  Capture& capture = captures_by_id_[id];
  Shared& stream = capture.streams[real.state->serial];
  if (stream == nullptr) {
    stream = std::make_shared<StreamState>(Type::kCapture, *this,
                                           std::make_shared<GraphTimeline>(capture.released));
    if (capture.number == 0) capture.number = stream->serial;
    stream->capture = capture.number;
  }
  return stream;
}

void DeviceStreams::Sweep() {
  constexpr std::size_t kFewest = 16;
  if (bare_.size() + captures_by_id_.size() < sweep_at_) return;
  absl::erase_if(bare_, [](const auto& entry) { return entry.second.use_count() == 1; });
  absl::erase_if(captures_by_id_, [](const auto& entry) { return entry.second.released->load(); });
  sweep_at_ = 2 * (bare_.size() + captures_by_id_.size()) + kFewest;
}

void DeviceStreams::NoteBareCapture(NativeStream handle, bool capturing) {
  const Clock::time_point now = Clock::now();
  const Lock lock(mutex_);
  bare_captures_[handle] = capturing ? now + kBareCaptureLifetime : now;
  absl::erase_if(bare_captures_, [&](const auto& entry) { return entry.second <= now; });
  any_bare_capture_ = !bare_captures_.empty();
}

WeakList<DeviceStreams>::Held DeviceStreams::Twins() const {
  WeakList<DeviceStreams>::Held twins;
  for (std::shared_ptr<DeviceStreams>& device : AllDevices().Living()) {
    if (!IsGone(device->backend()) && IsSameDevice(*device)) twins.push_back(std::move(device));
  }
  return twins;
}

bool DeviceStreams::AnyCapturing() {
  if (captures_ == nullptr) return false;
  const WeakList<DeviceStreams>::Held twins = Twins();
  return std::any_of(twins.begin(), twins.end(), std::mem_fn(&DeviceStreams::AnyOwnCapturing));
}

bool DeviceStreams::AnyOwnCapturing() {
  for (const Shared& stream : OpenStreams()) {
    if (stream->IfCapturing([] {})) return true;
  }
  if (default_->MayBeCapturing()) return true;
  const Lock lock(mutex_);
  const auto graph_lives = [](const auto& entry) { return !*entry.second.released; };
  return std::any_of(captures_by_id_.begin(), captures_by_id_.end(), graph_lives) &&
         std::any_of(bare_captures_.begin(), bare_captures_.end(),
                     [](const auto& entry) { return Clock::now() < entry.second; });
}

void DeviceStreams::MarkAllWork(Points& points) {
  points.push_back(WholeDevice());
  if (!g_any_unscheduled) return;
  for (const std::shared_ptr<DeviceStreams>& twin : Twins()) twin->MarkUnscheduledWork(points);
}

void DeviceStreams::MarkAllWorkEverywhere(Points& points) {
  if (AllDevices().size_bound() == 1) return MarkAllWork(points);
  for (const std::shared_ptr<DeviceStreams>& device : AllDevices().Living()) {
    if (IsGone(device->backend())) continue;
    points.push_back(device->WholeDevice());
    if (g_any_unscheduled) device->MarkUnscheduledWork(points);
  }
}

void DeviceStreams::MarkUnscheduledWork(Points& points) {
  const Lock lock(mutex_);
  for (const std::shared_ptr<Timeline>& timeline : unscheduled_) {
    if (Point point = Now(timeline); !point.passed()) points.push_back(std::move(point));
  }
}

Result<void> DeviceStreams::Synchronize() {
  USMM_TRY(CheckDriver());
  // Only a capture that is certain refuses the wait. A guess would hide the driver's own errors.
  for (const Shared& stream : OpenStreams()) {
    Result<std::optional<std::uint64_t>> id = std::nullopt;
    stream->IfCapturing([&] { id = captures_->CaptureId(stream->native); });
    if (id && id->has_value()) {
      return Error(ErrorCode::kInvalidArgument,
                   "waiting for the whole device would break the graph capture of a stream");
    }
  }
  const Tick tick = Advance();
  USMM_TRY(backend_->streams().SynchronizeAll());
  MarkPassed(tick);
  return {};
}

// A failure leaves the points as they are, for the next attempt.
void DeviceStreams::Force() {
  if (!IsGone(*backend_) && !AnyCapturing()) (void)Synchronize();
}

Points DeviceStreams::KnownWork() {
  Points points;
  for (const std::shared_ptr<DeviceStreams>& twin : Twins()) twin->ListOwnWork(points);
  return points;
}

void DeviceStreams::ListOwnWork(Points& points) {
  if (default_->used) points.push_back(Now(default_->timeline));
  for (const Shared& stream : OpenStreams()) {
    stream->used = true;
    if (stream->type == Type::kNative) points.push_back(Now(stream->timeline));
  }
  const Lock lock(mutex_);
  for (const auto& [key, stream] : bare_) points.push_back(Now(stream->timeline));
}

bool DeviceStreams::AwaitQuiet(Clock::time_point deadline) {
  return !AnyCapturing() && AwaitAll(KnownWork(), deadline) && !AnyCapturing();
}

bool DeviceStreams::IsSameDevice(const DeviceStreams& other) const {
  return this == &other || (backend_->family() == other.backend_->family() &&
                            device_id_ == other.device_id_ && context_ == other.context_);
}

Result<void> DeviceStreams::CheckDriver() const {
  if (!IsGone(*backend_)) return {};
  return DriverGoneError(device_id_);
}

USMM_CREATE_AT_LOAD(AllDevices());

}  // namespace usmm::internal
