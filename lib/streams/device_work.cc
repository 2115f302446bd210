// The work of a device as a whole: the points that cover it, the waits for it, and the captures
// that those would break. A device that is open several times counts as one.

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "lib/base/detours.h"
#include "lib/base/host_heap.h"
#include "lib/base/try.h"
#include "lib/streams/device_streams.h"

namespace usmm::internal {
namespace {

// The blocks that this thread's piece of work has allocated since anything was last queued on its
// stream. The work there is older than they are.
struct Temporaries {
  std::uint64_t work = 0;
  std::unordered_set<Address> blocks;
};

Temporaries& TemporariesOf(std::uint64_t work) {
  thread_local Temporaries temporaries;
  if (temporaries.work != work) temporaries = {work, {}};
  return temporaries;
}

}  // namespace

void DeviceStreams::NoteTemporary(std::uint64_t work, Address block) {
  IfHeapAllows([&] { TemporariesOf(work).blocks.insert(block); });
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

bool DeviceStreams::InsideWork() {
  const Devices devices = All().Living();
  return std::any_of(devices.begin(), devices.end(),
                     [](const auto& device) { return device->CurrentWork() != 0; });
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
  using Scope = DeviceFences::Scope;
  const std::uint64_t work = freed != 0 ? CurrentWork() : 0;
  if (work == 0) {
    points.push_back(WholeDevice());
    return {};
  }
  const Scope scope =
      TemporariesOf(work).blocks.contains(freed) ? Scope::kOtherStreams : Scope::kOtherWork;
  const BareKey key = {KeyType::kInsideWork, ThreadSerial(), static_cast<std::uint64_t>(scope)};
  Shared others = FindBare(key);
  if (others == nullptr) {
    others = AddBare(key, StreamState::Type::kAnonymous, WholeDeviceFences(*backend_, scope));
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
  }
  USMM_TRY(backend_->streams().SynchronizeAll());
  for (const auto& [timeline, tick] : covered)
    static_cast<FencedTimeline&>(*timeline).EndWait(tick);
  for (const std::shared_ptr<DeviceStreams>& device : devices)
    device->whole_device_->OnDeviceIdle();
  return {};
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
