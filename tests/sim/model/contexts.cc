// Devices, contexts, and which context a thread has current.
#include <algorithm>

#include "tests/sim/model/state.h"

namespace sim::model {
namespace {

Context& AddContext(int device) {
  auto context = std::make_shared<Context>();
  context->device = device;
  context->handle = TheState().contexts.Add(context);
  return *context;
}

// A primary context keeps its handle while it is inactive.
Context& PrimaryOf(int device) {
  ConfigOf(device);
  Context*& primary = TheState().devices[device].primary;
  if (primary == nullptr) primary = &AddContext(device);
  return *primary;
}

void Activate(Context& context) {
  context.alive = true;
  context.id = TheState().next_id++;
  context.legacy = NewStreamIn(context, /*blocking=*/true);
  if (context.primary == nullptr) ++TheState().devices[context.device].contexts_created;
}

Context& FindContext(Handle handle) {
  Require(handle != nullptr, Status::kInvalidContext);
  Context& context = *TheState().contexts.Get(handle);
  Require(context.alive, Status::kContextDestroyed);
  return context;
}

// The work that a wait for the context covers. That of a primary one includes its green contexts,
// though their captures are left alone, as on an H100.
Clock AllWork(Context& context) {
  RequireHealthy(context);
  ForbidCaptures(
      [&](const Capture& capture) {
        return std::ranges::any_of(capture.streams,
                                   [&](const auto& stream) { return stream->context == &context; });
      },
      Status::kCaptureUnsupported);
  Clock all;
  for (const auto& stream : BusyStreams(context.root())) {
    if (context.primary == nullptr || stream->context == &context) all.Join(stream->lane.clock);
  }
  return all;
}

// Pages and pools belong to the device, and stay.
void Deactivate(Context& context) {
  State& state = TheState();
  Drain(context);
  const auto owned = [&](const auto& object) { return object.context == &context; };
  for (Handle stream : state.streams.Select(owned)) state.streams.Remove(stream);
  for (Handle event : state.events.Select(owned)) state.events.Remove(event);
  std::vector<std::uintptr_t> lost;
  for (const auto& [begin, span] : state.spans) {
    if (owned(span)) lost.push_back(begin);
  }
  // Else the end of a context would hide every leak from the ledger.
  const auto counted = [&](std::uintptr_t begin) {
    return state.spans.at(begin).end - begin > kUncountedBytes;
  };
  if (std::ranges::any_of(lost, counted))
    Fault("a context was destroyed with memory still allocated in it");
  for (const std::uintptr_t begin : lost) RemoveSpan(begin, "the end of a context");
  context.alive = false;
  context.peers = 0;
}

}  // namespace

int DeviceCount() { return static_cast<int>(TheState().config.devices.size()); }

const DeviceConfig& ConfigOf(int device) {
  Require(device >= 0 && device < DeviceCount(), Status::kInvalidDevice);
  return TheState().config.devices[device];
}

Handle RetainPrimary(int device) {
  Context& context = PrimaryOf(device);
  ++context.references;
  if (!context.alive) Activate(context);
  return context.handle;
}

bool IsPrimaryActive(int device) { return PrimaryOf(device).alive; }

void ReleasePrimary(int device) {
  Context& context = PrimaryOf(device);
  Require(context.references > 0, Status::kInvalidContext);
  if (--context.references == 0 && TheState().driver.cuda()) Deactivate(context);
}

Handle NewContext(int device) {
  ConfigOf(device);
  Context& context = AddContext(device);
  Activate(context);
  return context.handle;
}

Handle NewGreenContext(int device) {
  Require(TheState().driver.cuda() && TheState().driver.version >= 1204, Status::kNotSupported);
  RetainPrimary(device);
  Context& context = AddContext(device);
  context.primary = &PrimaryOf(device);
  Activate(context);
  return context.handle;
}

void DeleteContext(Handle handle) {
  Context& context = *TheState().contexts.Get(handle);
  if (context.primary != nullptr) {
    context.alive = false;
    ReleasePrimary(context.device);
  } else {
    Deactivate(context);
  }
  std::erase(ThisThread().contexts, &context);
}

void PushContext(Handle handle) {
  Require(handle != nullptr, Status::kInvalidContext);
  Context& context = *TheState().contexts.Get(handle);
  // A primary context keeps its handle, and only the calls made in it fail.
  if (!context.alive && &context != TheState().devices[context.device].primary) {
    RefuseDeadHandle(handle);
  }
  ThisThread().contexts.push_back(&context);
}

Handle PopContext() {
  Handle popped = GetContext();
  Require(popped != nullptr, Status::kInvalidContext);
  ThisThread().contexts.pop_back();
  return popped;
}

void SetContext(Handle handle) {
  if (TheState().driver.hip()) return SetDevice(handle ? DeviceOfContext(handle) : 0);
  if (GetContext() != nullptr) PopContext();
  if (handle != nullptr) PushContext(handle);
}

Handle GetContext() {
  const Thread& thread = ThisThread();
  if (TheState().driver.hip()) return PrimaryOf(thread.device).handle;
  return thread.contexts.empty() ? nullptr : thread.contexts.back()->handle;
}

void SetDevice(int device) {
  ConfigOf(device);
  ThisThread().device = device;
}

int CurrentDevice() {
  return TheState().driver.hip() ? ThisThread().device : CurrentContextOrRefuse().device;
}

int DeviceOfContext(Handle context) {
  Require(context != nullptr, Status::kInvalidContext);
  return TheState().contexts.Get(context)->device;
}

std::uint64_t IdOfContext(Handle context) {
  return (context != nullptr ? FindContext(context) : CurrentContextOrRefuse()).id;
}

Context& CurrentContextOrRefuse() {
  const Thread& thread = ThisThread();
  if (TheState().driver.hip()) {
    Context& context = PrimaryOf(thread.device);
    if (!context.alive) Activate(context);
    return context;
  }
  Require(!thread.contexts.empty(), Status::kInvalidContext);
  Require(thread.contexts.back()->alive, Status::kContextDestroyed);
  return *thread.contexts.back();
}

Context& RequireContext() {
  Context& context = CurrentContextOrRefuse();
  RequireHealthy(context);
  return context;
}

const std::vector<std::shared_ptr<Stream>>& BusyStreams(Context& context) {
  std::erase_if(context.busy, [](const std::shared_ptr<Stream>& stream) {
    stream->listed_busy = !stream->lane.end().observed();
    return !stream->listed_busy;
  });
  return context.busy;
}

void Drain(Context& context) { WaitIn(context, AllWork(context)); }

void RecordContext(Handle context_handle, Handle event_handle) {
  Context& context = FindContext(context_handle);
  const std::shared_ptr<Event> event = TheState().events.Get(event_handle);
  Require(event->context == &context.root(), Status::kInvalidHandle);
  event->clock = AllWork(context);
  event->capture = nullptr;
}

void WaitForContext() {
  // From 6.2, ROCm breaks the captures of every device.
  if (TheState().driver.hip() && TheState().driver.version >= 602) {
    ForbidCaptures([](const Capture&) { return true; }, Status::kCaptureUnsupported);
  }
  Drain(RequireContext());
  ApplyReleaseThresholds();
}

bool CanAccessPeer(int device, int owner) {
  return ConfigOf(device).peer_access && ConfigOf(owner).peer_access && device != owner;
}

void SetPeerAccess(int owner, bool allowed) {
  Context& context = RequireContext().root();
  const bool enabled = (context.peers >> owner & 1) != 0;
  if (allowed) {
    Require(owner != context.device, Status::kInvalidDevice);
    Require(CanAccessPeer(context.device, owner), Status::kPeerUnsupported);
    Require(!enabled, Status::kPeerAlreadyEnabled);
  } else {
    Require(enabled, Status::kPeerNotEnabled);
  }
  context.peers ^= DeviceSet{1} << owner;
}

}  // namespace sim::model
