// The simulated HIP runtime: streams, events and graphs.
#include "tests/sim/hip/api.h"

constexpr unsigned kNoDestructorSync = 1;
constexpr unsigned kMoveReferences = 1;

extern "C" int hipGetStreamDeviceId(hipStream_t stream) {
  int device = -1;
  static_cast<void>(
      Run(Call::kDescribeStream, [&] { device = model::DescribeStream(stream).device; }));
  return device;
}

SINCE(0, hipStreamCreateWithFlags)(hipStream_t* stream, unsigned flags) {
  return Run(Call::kCreateStream, [&] {
    Require(flags <= 1);
    Store(stream, model::NewStream(/*blocking=*/flags == 0));
  });
}

SINCE(0, hipStreamDestroy)(hipStream_t stream) {
  return Run(Call::kDestroyStream, [&] { model::FinishAndDeleteStream(stream); });
}

SINCE(0, hipStreamQuery)(hipStream_t stream) {
  return Run(Call::kQueryEvent, [&] { model::QueryStream(stream); });
}

SINCE(0, hipStreamSynchronize)(hipStream_t stream) {
  return Run(Call::kSynchronizeStream, [&] { model::WaitForStream(stream); });
}

SINCE(0, hipStreamWaitEvent)(hipStream_t stream, hipEvent_t event, unsigned flags) {
  return Run(Call::kWaitForEvent, [&] {
    Require(flags == 0);
    model::StreamWaitEvent(stream, event);
  });
}

SINCE(0, hipStreamAddCallback)(hipStream_t stream, hipStreamCallback_t callback, void* data,
                               unsigned flags) {
  return Run(Call::kLaunchHostFunction, [&] {
    Require(flags == 0);
    model::ForbidCapturing(stream);
    model::LaunchHostFunction(
        stream, [=](Status status) { callback(stream, static_cast<hipError_t>(status), data); });
  });
}

SINCE(503, hipLaunchHostFunc)(hipStream_t stream, hipHostFn_t function, void* data) {
  return Run(Call::kLaunchHostFunction, [&] {
    model::LaunchHostFunction(stream, [=](Status status) {
      if (status == Status::kOk) function(data);
    });
  });
}

UNDECLARED_SINCE(506, hipStreamGetDevice, (hipStream_t stream, int* device)) {
  return Run(Call::kDescribeStream, [&] { Store(device, model::DescribeStream(stream).device); });
}

UNDECLARED_SINCE(701, hipStreamGetId, (hipStream_t stream, unsigned long long* id)) {
  return Run(Call::kDescribeStream, [&] { Store(id, model::DescribeStream(stream).id); });
}

SINCE(0, hipEventCreateWithFlags)(hipEvent_t* event, unsigned /*flags*/) {
  return Run(Call::kCreateEvent, [&] { Store(event, model::NewEvent()); });
}

SINCE(0, hipEventDestroy)(hipEvent_t event) {
  return Run(Call::kDestroyEvent, [&] { model::DeleteEvent(event); });
}

SINCE(0, hipEventRecord)(hipEvent_t event, hipStream_t stream) {
  return Run(Call::kRecordEvent, [&] { model::RecordEvent(event, stream); });
}

SINCE(0, hipEventQuery)(hipEvent_t event) {
  return Run(Call::kQueryEvent, [&] { model::QueryEvent(event); });
}

SINCE(0, hipEventSynchronize)(hipEvent_t event) {
  return Run(Call::kSynchronizeStream, [&] { model::WaitForEvent(event); });
}

SINCE(0, hipStreamIsCapturing)(hipStream_t stream, hipStreamCaptureStatus* status) {
  return Run(Call::kQueryCapture, [&] { Store(status, model::DescribeCapture(stream).status); });
}

SINCE(0, hipStreamGetCaptureInfo)(hipStream_t stream, hipStreamCaptureStatus* status,
                                  unsigned long long* id) {
  return Run(Call::kQueryCapture, [&] {
    const model::CaptureInfo info = model::DescribeCapture(stream);
    Store(status, info.status);
    StoreIfWanted(id, info.id);
  });
}

SINCE(0, hipStreamGetCaptureInfo_v2)(hipStream_t stream, hipStreamCaptureStatus* status,
                                     unsigned long long* id, hipGraph_t* graph,
                                     const hipGraphNode_t** /*dependencies*/,
                                     size_t* dependency_count) {
  return Run(Call::kQueryCapture, [&] {
    const model::CaptureInfo info = model::DescribeCapture(stream);
    Store(status, info.status);
    StoreIfWanted(id, info.id);
    StoreIfWanted(graph, info.graph);
    StoreIfWanted(dependency_count, 0);
  });
}

SINCE(0, hipThreadExchangeStreamCaptureMode)(hipStreamCaptureMode* mode) {
  return Run(Call::kSwitchCaptureMode, [&] {
    Store(mode, model::ExchangeCaptureMode(static_cast<sim::CaptureMode>(*mode)));
  });
}

SINCE(0, hipStreamBeginCapture)(hipStream_t stream, hipStreamCaptureMode mode) {
  return Run(Call::kGraph,
             [&] { model::StartCapture(stream, static_cast<sim::CaptureMode>(mode)); });
}

SINCE(0, hipStreamEndCapture)(hipStream_t stream, hipGraph_t* graph) {
  return Run(Call::kGraph, [&] {
    Store(graph, nullptr);
    Store(graph, model::FinishCapture(stream));
  });
}

SINCE(0, hipGraphInstantiateWithFlags)(hipGraphExec_t* executable, hipGraph_t graph,
                                       unsigned long long /*flags*/) {
  return Run(Call::kGraph, [&] { Store(executable, model::CloneGraph(graph)); });
}

SINCE(0, hipGraphLaunch)(hipGraphExec_t executable, hipStream_t stream) {
  return Run(Call::kGraph, [&] { model::LaunchGraph(executable, stream); });
}

SINCE(0, hipGraphExecDestroy)(hipGraphExec_t executable) {
  return Run(Call::kGraph, [&] { model::DeleteGraph(executable); });
}

SINCE(0, hipGraphDestroy)(hipGraph_t graph) {
  return Run(Call::kGraph, [&] { model::DeleteGraph(graph); });
}

UNDECLARED_SINCE(503, hipUserObjectCreate,
                 (void** object, void* data, hipHostFn_t destroy, unsigned references,
                  unsigned flags)) {
  return Run(Call::kRetainUserObject, [&] {
    Require(flags == kNoDestructorSync);
    Store(object, model::NewUserObject([=] { destroy(data); }, references));
  });
}

UNDECLARED_SINCE(503, hipUserObjectRelease, (void* object, unsigned references)) {
  return Run(Call::kReleaseUserObject, [&] { model::ReleaseUserObject(object, references); });
}

UNDECLARED_SINCE(503, hipGraphRetainUserObject,
                 (hipGraph_t graph, void* object, unsigned references, unsigned flags)) {
  return Run(Call::kRetainUserObject, [&] {
    model::GraphRetainUserObject(graph, object, references, flags == kMoveReferences);
  });
}
