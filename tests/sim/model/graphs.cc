// Stream capture, graphs and the user objects that they own.
#include <algorithm>
#include <utility>

#include "tests/sim/model/state.h"

namespace sim::model {
namespace {

void Invalidate(Capture& capture) {
  if (!capture.ended && !std::exchange(capture.invalidated, true)) {
    ++TheState().tally.broken_captures;
  }
}

void JoinCapture(const std::shared_ptr<Stream>& stream, const std::shared_ptr<Capture>& capture) {
  stream->capture = capture;
  stream->captured.emplace();
  capture->streams.push_back(stream);
}

}  // namespace

UserObject::~UserObject() {
  launches.Observe();
  --TheState().user_objects;
  destroy();
}

void BreakCapture(Capture& capture, Status status) {
  Invalidate(capture);
  Refuse(status);
}

void ForbidCaptures(absl::FunctionRef<bool(const Capture&)> matches, Status status) {
  bool found = false;
  for (const auto& capture : TheState().captures) {
    if (!matches(*capture)) continue;
    Invalidate(*capture);
    found = true;
  }
  Require(!found, status);
}

void ForbidUnsafeCall() {
  const Thread& thread = ThisThread();
  if (thread.capture_mode == CaptureMode::kRelaxed) return;
  ForbidCaptures(
      [&](const Capture& capture) {
        if (capture.thread == &thread) return capture.mode != CaptureMode::kRelaxed;
        return capture.mode == CaptureMode::kGlobal && thread.capture_mode == CaptureMode::kGlobal;
      },
      Status::kCaptureUnsupported);
}

void ForbidCapturing(Handle handle) {
  const std::shared_ptr<Stream> stream = FindStream(handle);
  if (stream->capture) BreakCapture(*stream->capture, Status::kCaptureUnsupported);
}

void ForbidImplicitCapture(Handle handle) {
  const std::shared_ptr<Stream> stream = FindStream(handle);
  if (stream != stream->context->legacy) return;
  ForbidCaptures(
      [&](const Capture& capture) { return BlocksLegacyStream(capture, *stream->context); },
      Status::kCaptureImplicit);
}

void CloseCapture(const std::shared_ptr<Capture>& capture) {
  for (const auto& stream : std::exchange(capture->streams, {})) {
    stream->capture = nullptr;
    stream->captured.reset();
  }
  capture->ended = true;
  std::erase(TheState().captures, capture);
}

bool BlocksLegacyStream(const Capture& capture, const Context& context) {
  return std::ranges::any_of(capture.streams, [&](const auto& stream) {
    return stream->blocking && stream->context == &context;
  });
}

CaptureInfo DescribeCapture(Handle handle) {
  if (TheState().driver.cuda() && TheState().reset_streams.contains(handle)) {
    ++TheState().tally.reset_stream_queries;
    Refuse(Status::kContextDestroyed);
  }
  const std::shared_ptr<Stream> stream = FindStream(handle);
  if (stream == stream->context->legacy) {
    for (const auto& capture : TheState().captures) {
      // ROCm looks at the streams of every device.
      const Context& context =
          *(TheState().driver.hip() ? capture->streams.front() : stream)->context;
      if (BlocksLegacyStream(*capture, context)) Report(Status::kCaptureImplicit);
    }
  }
  if (!stream->capture) return {};
  if (stream->capture->invalidated) return {.status = 2};
  return {1, stream->capture->id, stream->capture->graph};
}

CaptureMode ExchangeCaptureMode(CaptureMode mode) {
  Require(mode <= CaptureMode::kRelaxed);
  return std::exchange(ThisThread().capture_mode, mode);
}

void StartCapture(Handle handle, CaptureMode mode) {
  State& state = TheState();
  const std::shared_ptr<Stream> stream = FindStream(handle);
  Require(stream != stream->context->legacy, Status::kCaptureUnsupported);
  Require(!stream->capture, Status::kIllegalState);
  auto capture = std::make_shared<Capture>();
  capture->id = state.next_id++;
  capture->mode = mode;
  capture->thread = &ThisThread();
  capture->graph = state.graphs.Add(std::make_shared<Graph>());
  JoinCapture(stream, capture);
  state.captures.push_back(capture);
}

Handle FinishCapture(Handle handle) {
  const std::shared_ptr<Stream> origin = FindStream(handle);
  const std::shared_ptr<Capture> capture = origin->capture;
  Require(capture != nullptr, Status::kIllegalState);
  if (origin != capture->streams.front()) BreakCapture(*capture, Status::kCaptureUnmatched);
  if (capture->mode != CaptureMode::kRelaxed && capture->thread != &ThisThread()) {
    BreakCapture(*capture, Status::kCaptureWrongThread);
  }
  // Only nodes can be left unjoined, so a stream that was forked and given no work need not join.
  const bool joined = std::ranges::all_of(capture->streams, [&](const auto& stream) {
    return origin->captured->clock.Covers(stream->captured->end());
  });
  CloseCapture(capture);
  if (joined && !capture->invalidated) return capture->graph;
  DeleteGraph(capture->graph);
  Refuse(capture->invalidated ? Status::kCaptureInvalidated : Status::kCaptureUnjoined);
}

void CaptureOperation(Stream& stream, const Operation& operation) {
  Capture& capture = *stream.capture;
  Require(!capture.invalidated, Status::kCaptureInvalidated);
  Lane& lane = *stream.captured;
  ++lane.line->submitted;
  lane.clock.Join(lane.end());
  for (const Use& use : operation.uses) {
    CheckUse(use, lane.end(), lane.clock, "a captured use", &capture);
  }
  TheState().graphs.Get(capture.graph)->operations.push_back(operation);
}

void CaptureWait(const std::shared_ptr<Stream>& stream, const Event& event) {
  if (!event.capture) BreakCapture(*stream->capture, Status::kCaptureIsolation);
  Require(!event.capture->ended);
  Require(!event.capture->invalidated, Status::kCaptureInvalidated);
  if (stream == stream->context->legacy) BreakCapture(*event.capture, Status::kCaptureImplicit);
  if (!stream->capture) JoinCapture(stream, event.capture);
  if (stream->capture != event.capture) {
    Invalidate(*event.capture);
    BreakCapture(*stream->capture, Status::kCaptureMerge);
  }
  stream->captured->clock.Join(event.clock);
}

std::size_t CountNodes(Handle graph) { return TheState().graphs.Get(graph)->operations.size(); }

Handle CloneGraph(Handle graph) {
  return TheState().graphs.Add(std::make_shared<Graph>(*TheState().graphs.Get(graph)));
}

void UpdateGraph(Handle executable, Handle graph) {
  const std::shared_ptr<Graph> to = TheState().graphs.Get(executable);
  const std::shared_ptr<Graph> from = TheState().graphs.Get(graph);
  Require(to->operations.size() == from->operations.size());
  to->operations = from->operations;
  // On ROCm the executable keeps those of the graph that it was made from.
  if (TheState().driver.cuda()) to->objects = from->objects;
}

void LaunchGraph(Handle executable, Handle handle) {
  const std::shared_ptr<Graph> graph = TheState().graphs.Get(executable);
  ForbidCapturing(handle);
  const std::shared_ptr<Stream> stream = FindStream(handle);
  OrderImplicitly(stream);
  // An executable graph never runs beside itself.
  Follow(stream, graph->launches);
  for (const Operation& operation : graph->operations) Execute(stream, operation);
  for (const auto& object : graph->objects) object->launches.Join(stream->lane.clock);
  // The launch keeps the user objects alive until it has run.
  Append(stream, [objects = graph->objects] { return true; });
  graph->launches = stream->lane.clock;
}

void DeleteGraph(Handle graph) { TheState().graphs.Remove(graph); }

Handle NewUserObject(std::function<void()> destroy, unsigned references) {
  Require(references > 0);
  auto object = std::make_shared<UserObject>();
  object->destroy = std::move(destroy);
  ++TheState().user_objects;
  return TheState().user_references.Add(
      std::make_shared<UserReferences>(UserReferences{object, references}));
}

void ReleaseUserObject(Handle object, unsigned references) {
  unsigned& count = TheState().user_references.Get(object)->count;
  Require(references > 0 && references <= count);
  count -= references;
  if (count == 0) TheState().user_references.Remove(object);
}

void GraphRetainUserObject(Handle graph, Handle object, unsigned references, bool move) {
  State& state = TheState();
  Require(references > 0);
  state.graphs.Get(graph)->objects.push_back(state.user_references.Get(object)->object);
  if (move) ReleaseUserObject(object, references);
}

}  // namespace sim::model
