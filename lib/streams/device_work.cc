// The work of a device as a whole: the points that cover it, the waits for it, and the captures
// that those would break. A device that is open several times counts as one.

#include <algorithm>
#include <optional>
#include <unordered_map>
#include <utility>

#include "lib/base/at_load.h"
#include "lib/base/host_heap.h"
#include "lib/base/per_thread.h"
#include "lib/base/process_flags.h"
#include "lib/base/try.h"
#include "lib/streams/device_streams.h"

namespace usmm::internal {
namespace {

// The blocks that this thread's piece of work has allocated.
struct Temporaries {
  std::uint64_t work = 0;
  // For each, the last piece that had been queued by then.
  std::unordered_map<Address, std::uint64_t> queued_before;
};

USMM_CREATE_AT_LOAD(PerThread<Temporaries>::Key());

// What a free inside work has to cover. Work that is older than a temporary, and has not started,
// is taken not to use it. Otherwise none would be reused until the streams had drained.
DeviceFences::Scope ScopeOfFree(const DeviceFences& fences, Address block) {
  using Scope = DeviceFences::Scope;
  const Temporaries* temporaries = PerThread<Temporaries>::Find();
  if (temporaries == nullptr || temporaries->work != fences.CurrentWork()) return Scope::kOtherWork;
  const auto found = temporaries->queued_before.find(block);
  if (found == temporaries->queued_before.end() || fences.LastOwnWork() > found->second) {
    return Scope::kOtherWork;
  }
  return fences.LastWork() > found->second ? Scope::kOtherStreams : Scope::kRunning;
}

}  // namespace

void DeviceStreams::NoteTemporary(Address block) {
  IfHeapAllows([&] {
    const std::shared_ptr<DeviceStreams> runner =
        CurrentWork() != 0 ? shared_from_this() : Runner();
    if (runner == nullptr) return;
    Temporaries& temporaries = PerThread<Temporaries>::FindOrCreate();
    if (const std::uint64_t work = runner->CurrentWork(); temporaries.work != work) {
      temporaries = {work, {}};
    }
    temporaries.queued_before[block] = runner->device_fences_->LastWork();
  });
}

DeviceStreams::Devices DeviceStreams::Matching(const DeviceKey& key, bool whole_family) {
  Devices matching;
  for (std::shared_ptr<DeviceStreams>& device : All().Living()) {
    const bool matches = whole_family ? device->key_.family == key.family : device->key_ == key;
    if (matches && device->IsUsable()) {
      matching.push_back(std::move(device));
    }
  }
  return matching;
}

bool DeviceStreams::waits_break_all_captures() const {
  return captures_ != nullptr && captures_->waits_break_all_captures();
}

Result<bool> DeviceStreams::AnyCapturing(const DeviceKey& key, bool whole_family) {
  for (const std::shared_ptr<DeviceStreams>& device : Matching(key, whole_family)) {
    const Result<bool> capturing = device->AnyOwnCapturing();
    // A device that has met a fault has no capture left to break, and its error is its own.
    if (capturing ? *capturing : device->key_ == key) return capturing;
  }
  return false;
}

Result<bool> DeviceStreams::AnyOwnCapturing() {
  if (captures_ == nullptr) return false;
  Result<bool> capturing = IsCapturing(captures_, backend_->streams().own_default());
  for (const Shared& stream : OpenStreams()) {
    if (!capturing || *capturing) break;
    stream->IfCapturing([&] { capturing = IsCapturing(captures_, stream->native); });
  }
  return !capturing || *capturing ? capturing : followers_.AnyCapturing();
}

std::shared_ptr<DeviceStreams> DeviceStreams::Runner() {
  for (const std::shared_ptr<DeviceStreams>& device : All().Living()) {
    if (device->CurrentWork() != 0) return device;
  }
  return nullptr;
}

Result<void> DeviceStreams::MarkAllWork(Address freed, Points& points) {
  USMM_TRY(MarkDriverWork(freed, points));
  if (!any_unscheduled_) return {};
  for (const auto& device : Matching(key_, /*whole_family=*/false)) {
    device->MarkUnscheduledWork(points);
  }
  return {};
}

Result<void> DeviceStreams::MarkAllWorkEverywhere(Address freed, Points& points) {
  if (All().size_bound() == 1) return MarkAllWork(freed, points);
  for (const std::shared_ptr<DeviceStreams>& device : All().Living()) {
    if (IsGone(device->backend())) continue;
    USMM_TRY(device->MarkDriverWork(freed, points));
    if (any_unscheduled_) device->MarkUnscheduledWork(points);
  }
  return {};
}

// The device's own timeline is fenced later and by anyone, so it would count the caller's piece of
// work too, and a long one would never see its own frees again.
Result<void> DeviceStreams::MarkDriverWork(Address freed, Points& points) {
  if (returned_) return {};
  if (freed == 0 || CurrentWork() == 0) {
    points.push_back(WholeDevice());
    return {};
  }
  has_freed_inside_work_ = true;
  // Fences on one timeline finish in turn, so each scope has its own.
  const DeviceFences::Scope scope = ScopeOfFree(*device_fences_, freed);
  const BareKey key = {KeyType::kInsideWork, ThreadSerial(), static_cast<std::uint64_t>(scope)};
  Shared others = FindBare(key);
  if (others == nullptr) {
    others = AddBare(key, StreamState::Type::kAnonymous, InsideWorkFences(*backend_, scope));
  }
  USMM_TRY(static_cast<EagerTimeline&>(*others->timeline).Touch(nullptr));
  points.push_back(Now(others->timeline));
  return others->timeline->Poll(points.back().tick);
}

void DeviceStreams::MarkUnscheduledWork(Points& points) {
  const Lock lock(mutex_);
  for (const std::shared_ptr<Timeline>& timeline : unscheduled_) {
    if (Point point = Now(timeline); !point.passed()) points.push_back(std::move(point));
  }
}

void DeviceStreams::MarkKnownWork(Points& points) {
  if (default_->used) points.push_back(Now(default_->timeline));
  for (const Shared& stream : OpenStreams()) {
    stream->used = true;
    if (stream->type == StreamState::Type::kNative) points.push_back(Now(stream->timeline));
  }
  const Lock lock(mutex_);
  for (const auto& [key, stream] : bare_) points.push_back(Now(stream->timeline));
}

Result<void> DeviceStreams::Synchronize() {
  USMM_TRY(CheckDriver());
  USMM_ASSIGN(const bool capturing, AnyCapturing(key_, waits_break_all_captures()));
  if (capturing) {
    return Error(ErrorCode::kInvalidArgument,
                 "waiting for the whole device would break the graph capture of a stream");
  }
  // The wait covers each stream too, which spares them a fence each.
  const Devices devices = Matching(key_, /*whole_family=*/false);
  Points covered;
  const auto cover = [&](const std::shared_ptr<Timeline>& timeline) {
    covered.push_back({timeline, static_cast<FencedTimeline&>(*timeline).BeginWait()});
  };
  for (const std::shared_ptr<DeviceStreams>& device : devices) {
    cover(device->whole_device_);
    cover(device->default_->timeline);
    for (const Shared& stream : device->OpenStreams()) {
      if (stream->type == StreamState::Type::kNative) cover(stream->timeline);
    }
    const Lock lock(device->mutex_);
    for (const auto& [key, stream] : device->bare_) {
      if (std::get<KeyType>(key) == KeyType::kStreamId) cover(stream->timeline);
    }
  }
  USMM_TRY(backend_->streams().SynchronizeAll());
  for (const auto& [timeline, tick] : covered)
    static_cast<FencedTimeline&>(*timeline).EndWait(tick);
  for (const std::shared_ptr<DeviceStreams>& device : devices)
    device->whole_device_->OnDeviceIdle();
  return {};
}

void DeviceStreams::ReturnContext(std::shared_ptr<DeviceStreams> device,
                                  Clock::time_point deadline) {
  device->returned_ = true;
  const std::weak_ptr<Backend> weak = device->backend_;
  std::optional<DeviceKey> key;
  IfHeapAllows([&] { key = device->key_; });
  device = nullptr;
  // Each timeline holds the backend, so it lives on only if something still depends on the device.
  const std::shared_ptr<Backend> backend = weak.lock();
  if (backend == nullptr || IsGone(*backend)) return;
  Result<bool> finished = false;
  IfHeapAllows([&] {
    if (!key) return;
    const auto all_work = std::make_shared<DeviceTimeline>(
        backend, [&] { return AnyCapturing(*key, /*whole_family=*/false); });
    finished = AwaitAll({Now(all_work)}, deadline);
  });
  backend->ReturnContext(finished);
}

bool DeviceStreams::KnowsBareHandlesBesides(const StreamState* stream) const {
  if (captures_ == nullptr) return false;
  for (const auto& device : Matching(key_, /*whole_family=*/true)) {
    const Lock lock(device->mutex_);
    for (const auto& [key, other] : device->bare_) {
      if (other.get() != stream && other.use_count() > 1) return true;
    }
  }
  return false;
}

bool DeviceStreams::IsAloneFor(Kind kind) const {
  if (kind == Kind::kDevice) return true;
  const Devices family = Matching(key_, /*whole_family=*/true);
  return std::all_of(family.begin(), family.end(),
                     [&](const auto& other) { return IsSameDevice(*other); });
}

Result<bool> DeviceStreams::AwaitKnownWork(Clock::time_point deadline) {
  USMM_ASSIGN(const bool capturing, AnyCapturing(key_, waits_break_all_captures()));
  if (capturing) return false;
  Points work;
  for (const auto& device : Matching(key_, /*whole_family=*/false)) device->MarkKnownWork(work);
  return AwaitAll(work, deadline);
}

Result<bool> DeviceStreams::AwaitIdle(Kind kind, Clock::time_point deadline) {
  // Other threads can queue more during a long wait, so that is followed by another look.
  constexpr std::chrono::milliseconds kShortWait(1);
  constexpr int kMostLooks = 3;

  // This much disturbs no capture, and usually settles the matter if the device is busy.
  Result<bool> idle = AwaitKnownWork(deadline);
  for (int looks = 0; idle && *idle && looks < kMostLooks; ++looks) {
    Points work;
    for (const auto& device : Matching(key_, /*whole_family=*/kind != Kind::kDevice)) {
      work.push_back(device->WholeDevice());
    }
    const Clock::time_point start = Clock::now();
    idle = AwaitAll(work, deadline);
    if (Clock::now() - start < kShortWait) break;
  }
  return idle;
}

}  // namespace usmm::internal
