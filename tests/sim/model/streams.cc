// Streams and events. A stream has no thread: its work runs in whichever call makes it ready.
#include <algorithm>
#include <sstream>
#include <thread>
#include <utility>

#include "tests/sim/model/state.h"

namespace sim::model {
namespace {

bool RunTo(const Clock& clock) {
  bool done = true;
  for (const Point& point : clock.points()) done &= point.line->RunTo(point.step);
  return done;
}

// What a wait of the host for this stream covers.
Clock HostView(Handle handle) {
  ForbidCapturing(handle);
  ForbidUnsafeCall();
  const std::shared_ptr<Stream> stream = FindStream(handle);
  if (stream == stream->context->legacy) OrderImplicitly(stream);
  return stream->lane.clock;
}

std::shared_ptr<Event> EventForHost(Handle handle) {
  std::shared_ptr<Event> event = TheState().events.Get(handle);
  RequireHealthy(*event->context);
  if (event->capture) BreakCapture(*event->capture, Status::kCapturedEvent);
  // From 6.0, ROCm looks at the event's stream as it is now, whatever the thread's mode.
  if (event->stream && TheState().driver.version >= 600) {
    if (event->stream->destroyed) Fault("an event's query reads its destroyed stream");
    if (event->stream->capture) BreakCapture(*event->stream->capture, Status::kCapturedEvent);
  }
  ForbidUnsafeCall();
  return event;
}

// A host function may block, so it gets a thread. When it starts, the host knows that all work
// before it has finished.
Work OnItsOwnThread(std::function<void(Status)> function, const Stream& stream) {
  auto gate = std::make_shared<Gate::State>();
  return [gate, function = std::move(function), before = stream.lane.clock,
          context = &stream.context->root()]() mutable {
    if (std::exchange(gate->reached, true)) return gate->open;
    before.Observe();
    std::thread([gate, function = std::move(function), status = context->error]() mutable {
      std::exchange(function, nullptr)(status);
      Locked([&] {
        gate->open = true;
        ResumeStalledStreams();
      });
    }).detach();
    return false;
  };
}

}  // namespace

Lane::Lane() : line(std::make_shared<Timeline>()) { line->id = TheState().next_id++; }

std::shared_ptr<Stream> NewStreamIn(Context& context, bool blocking) {
  auto stream = std::make_shared<Stream>();
  stream->context = &context;
  // In a green context, no stream synchronises with the default one.
  stream->blocking = blocking && context.primary == nullptr;
  return stream;
}

std::shared_ptr<Stream> FindStream(Handle handle) {
  const State& state = TheState();
  // HIP had no name for the legacy stream before 6.2.
  if (handle == nullptr || (handle == kLegacyStream && state.driver.AtLeast(0, 602))) {
    return RequireContext().legacy;
  }
  if (handle != kPerThreadStream) {
    std::shared_ptr<Stream> stream = state.streams.Get(handle);
    Require(stream->context->alive, Status::kContextDestroyed);
    RequireHealthy(*stream->context);
    return stream;
  }
  Context& context = RequireContext();
  Require(context.primary == nullptr, Status::kInvalidHandle);
  std::shared_ptr<Stream>& stream = ThisThread().streams[context.id];
  if (!stream) stream = NewStreamIn(context, /*blocking=*/true);
  return stream;
}

void Append(const std::shared_ptr<Stream>& stream, Work work) {
  State& state = TheState();
  Timeline& line = *stream->lane.line;
  const bool was_idle = line.done == line.submitted;
  ++line.submitted;
  if (work) line.queue.push_back({line.submitted, std::move(work)});
  stream->lane.clock.Join(stream->lane.end());
  if (!std::exchange(stream->listed_busy, true)) {
    Context& context = stream->context->root();
    if (context.busy.size() == context.busy.capacity()) BusyStreams(context);
    context.busy.push_back(stream);
  }
  if (state.config.queries_per_progress == 0 && was_idle && !line.RunTo(line.submitted)) {
    state.stalled.push_back(stream->lane.line);
  }
}

void ResumeStalledStreams() {
  State& state = TheState();
  std::erase_if(state.stalled, [](const auto& line) { return line->RunTo(line->submitted); });
  state.changed.notify_all();
}

void Follow(const std::shared_ptr<Stream>& stream, const Clock& clock) {
  if (stream->lane.clock.Covers(clock)) return;
  stream->lane.clock.Join(clock);
  Append(stream, clock.done() ? Work() : [clock] { return RunTo(clock); });
}

void OrderImplicitly(const std::shared_ptr<Stream>& stream) {
  if (!stream->blocking) return;
  Context& context = *stream->context;
  if (stream != context.legacy) return Follow(stream, context.legacy->lane.clock);
  ForbidCaptures([&](const Capture& capture) { return BlocksLegacyStream(capture, context); },
                 Status::kCaptureImplicit);
  Clock blocking;
  for (const auto& other : BusyStreams(context)) {
    if (other->blocking) blocking.Join(other->lane.clock);
  }
  Follow(stream, blocking);
}

void Execute(const std::shared_ptr<Stream>& stream, const Operation& operation) {
  const Lane& lane = stream->lane;
  for (const Use& use : operation.uses) {
    for (std::uintptr_t next = use.range.begin; next < use.range.end;) {
      const auto* span = FindSpan(next);
      if (span == nullptr ||
          (operation.needs_access && !Reaches(stream->context->root(), span->second))) {
        return Fault((std::ostringstream()
                      << "work on device " << stream->context->device << " uses " << Pointer(next)
                      << ", which is " << (span ? "closed to it" : "not mapped"))
                         .str());
      }
      next = span->second.end;
    }
    CheckUse(use, {lane.line, lane.line->submitted + 1}, lane.clock,
             use.writes ? "a write" : "a read");
  }
  Append(stream, operation.prepare ? operation.prepare(*stream) : Work());
}

void Submit(Handle handle, const Operation& operation) {
  const std::shared_ptr<Stream> stream = FindStream(handle);
  if (stream->capture) return CaptureOperation(*stream, operation);
  OrderImplicitly(stream);
  Execute(stream, operation);
}

// By value: the clock that it came from may move on while the lock is released.
void WaitUntilDone(Clock clock) {  // NOLINT(performance-unnecessary-value-param)
  TheState().changed.wait(TheState().mutex, [&] { return RunTo(clock); });
  clock.Observe();
}

void WaitIn(Context& context, Clock clock) {  // NOLINT(performance-unnecessary-value-param)
  ++TheState().waiting_threads;
  TheState().changed.wait(TheState().mutex,
                          [&] { return RunTo(clock) || context.root().error != Status::kOk; });
  --TheState().waiting_threads;
  RequireHealthy(context);
  clock.Observe();
}

void Query(const Clock& clock) {
  State& state = TheState();
  const int interval = state.config.queries_per_progress;
  if (!clock.done() && interval > 0 && ++state.unfinished_queries % interval == 0) RunTo(clock);
  if (clock.done()) return clock.Observe();
  Report(Status::kNotReady);
}

Handle NewStream(bool blocking) {
  return TheState().streams.Add(NewStreamIn(RequireContext(), blocking));
}

void DeleteStream(Handle stream) {
  Require(Address(stream) > Address(kPerThreadStream), Status::kInvalidHandle);
  FindStream(stream)->destroyed = true;
  TheState().streams.Remove(stream);
}

void FinishAndDeleteStream(Handle handle) {
  const std::shared_ptr<Stream> stream = FindStream(handle);
  WaitIn(*stream->context, stream->lane.clock);
  DeleteStream(handle);
}

StreamInfo DescribeStream(Handle handle) {
  const std::shared_ptr<Stream> stream = FindStream(handle);
  return {stream->lane.line->id, stream->context->device, stream->context->handle,
          stream->context->primary != nullptr};
}

void QueryStream(Handle stream) {
  Query(HostView(stream));
  RequireHealthy(*FindStream(stream)->context);
}

void WaitForStream(Handle stream) {
  WaitIn(*FindStream(stream)->context, HostView(stream));
  ApplyReleaseThresholds();
}

void LaunchHostFunction(Handle stream, std::function<void(Status)> function) {
  Submit(stream, {{}, [function = std::move(function)](const Stream& on) {
                    return OnItsOwnThread(function, on);
                  }});
}

Handle NewEvent() {
  auto event = std::make_shared<Event>();
  event->context = &RequireContext().root();
  return TheState().events.Add(std::move(event));
}

void DeleteEvent(Handle event) {
  RequireHealthy(*TheState().events.Get(event)->context);
  TheState().events.Remove(event);
}

void RecordEvent(Handle event_handle, Handle stream_handle) {
  const std::shared_ptr<Event> event = TheState().events.Get(event_handle);
  const std::shared_ptr<Stream> stream = FindStream(stream_handle);
  Require(event->context == &stream->context->root(), Status::kInvalidHandle);
  if (stream->capture) {
    Require(!stream->capture->invalidated, Status::kCaptureInvalidated);
    event->clock = stream->captured->clock;
  } else {
    OrderImplicitly(stream);
    event->clock = stream->lane.clock;
  }
  event->capture = stream->capture;
  const bool remembered =
      TheState().driver.hip() && !stream->capture && stream != stream->context->legacy;
  event->stream = remembered ? stream : nullptr;
}

void QueryEvent(Handle handle) {
  const std::shared_ptr<Event> event = EventForHost(handle);
  Query(event->clock);
  RequireHealthy(*event->context);
}

void WaitForEvent(Handle handle) {
  const std::shared_ptr<Event> event = EventForHost(handle);
  WaitIn(*event->context, event->clock);
  ApplyReleaseThresholds();
}

void WaitOnStream(const std::shared_ptr<Stream>& stream, const Event& event) {
  if (stream->capture || event.capture) return CaptureWait(stream, event);
  OrderImplicitly(stream);
  Follow(stream, event.clock);
}

void StreamWaitEvent(Handle stream, Handle event_handle) {
  const State& state = TheState();
  const std::shared_ptr<Event> event = state.events.Get(event_handle);
  if (event->stream) {
    if (event->stream->destroyed && state.driver.version < 602) {
      Fault("a wait for an event reads its destroyed stream");
    }
    Require(!event->stream->capture, Status::kCaptureIsolation);
  }
  if (!state.config.drop_waits) WaitOnStream(FindStream(stream), *event);
}

}  // namespace sim::model
