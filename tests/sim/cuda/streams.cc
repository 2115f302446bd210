// The simulated CUDA driver: streams, events and graphs.
#include "tests/sim/cuda/api.h"

SINCE(0, cuStreamCreate)(CUstream* stream, unsigned flags) {
  return Run(Call::kCreateStream, [&] {
    Require(flags <= 1);
    Store(stream, model::NewStream(/*blocking=*/flags == 0));
  });
}

SINCE(0, cuStreamDestroy_v2)(CUstream stream) {
  return Run(Call::kDestroyStream, [&] { model::DeleteStream(stream); });
}

SINCE(0, cuStreamQuery)(CUstream stream) {
  return Run(Call::kQueryEvent, [&] { model::QueryStream(stream); });
}

SINCE(0, cuStreamSynchronize)(CUstream stream) {
  return Run(Call::kSynchronizeStream, [&] { model::WaitForStream(stream); });
}

SINCE(0, cuStreamWaitEvent)(CUstream stream, CUevent event, unsigned flags) {
  return Run(Call::kWaitForEvent, [&] {
    Require(flags == 0);
    model::StreamWaitEvent(stream, event);
  });
}

SINCE(0, cuStreamAddCallback)(CUstream stream, CUstreamCallback callback, void* data,
                              unsigned flags) {
  return Run(Call::kLaunchHostFunction, [&] {
    Require(flags == 0);
    model::ForbidCapturing(stream);
    model::LaunchHostFunction(
        stream, [=](Status status) { callback(stream, static_cast<CUresult>(status), data); });
  });
}

SINCE(1000, cuLaunchHostFunc)(CUstream stream, CUhostFn function, void* data) {
  return Run(Call::kLaunchHostFunction, [&] {
    model::LaunchHostFunction(stream, [=](Status status) {
      if (status == Status::kOk) function(data);
    });
  });
}

SINCE(902, cuStreamGetCtx)(CUstream stream, CUcontext* context) {
  return Run(Call::kDescribeStream, [&] { Store(context, model::DescribeStream(stream).context); });
}

// NVIDIA's CCCL documents that a capturing stream refuses this.
SINCE(1200, cuStreamGetId)(CUstream stream, unsigned long long* id) {
  return Run(Call::kDescribeStream, [&] {
    model::ForbidCapturing(stream);
    model::ForbidImplicitCapture(stream);
    Store(id, model::DescribeStream(stream).id);
  });
}

// A green context has one handle here, for both of its types.
SINCE(1204, cuStreamGetGreenCtx)(CUstream stream, struct CUgreenCtx_st** green) {
  return Run(Call::kDescribeStream, [&] {
    model::ForbidImplicitCapture(stream);
    const model::StreamInfo info = model::DescribeStream(stream);
    Store(green, info.green ? info.context : nullptr);
  });
}

SINCE(0, cuEventCreate)(CUevent* event, unsigned /*flags*/) {
  return Run(Call::kCreateEvent, [&] { Store(event, model::NewEvent()); });
}

SINCE(0, cuEventDestroy_v2)(CUevent event) {
  return Run(Call::kDestroyEvent, [&] { model::DeleteEvent(event); });
}

SINCE(0, cuEventRecord)(CUevent event, CUstream stream) {
  return Run(Call::kRecordEvent, [&] { model::RecordEvent(event, stream); });
}

SINCE(0, cuEventQuery)(CUevent event) {
  return Run(Call::kQueryEvent, [&] { model::QueryEvent(event); });
}

SINCE(0, cuEventSynchronize)(CUevent event) {
  return Run(Call::kSynchronizeStream, [&] { model::WaitForEvent(event); });
}

SINCE(1000, cuStreamIsCapturing)(CUstream stream, CUstreamCaptureStatus* status) {
  return Run(Call::kQueryCapture, [&] { Store(status, model::DescribeCapture(stream).status); });
}

SINCE(1001, cuStreamGetCaptureInfo)(CUstream stream, CUstreamCaptureStatus* status,
                                    cuuint64_t* id) {
  return Run(Call::kQueryCapture, [&] {
    const model::CaptureInfo info = model::DescribeCapture(stream);
    Store(status, info.status);
    StoreIfWanted(id, info.id);
  });
}

SINCE(1103, cuStreamGetCaptureInfo_v2)(CUstream stream, CUstreamCaptureStatus* status,
                                       cuuint64_t* id, CUgraph* graph,
                                       const CUgraphNode** /*dependencies*/,
                                       size_t* dependency_count) {
  return Run(Call::kQueryCapture, [&] {
    const model::CaptureInfo info = model::DescribeCapture(stream);
    Store(status, info.status);
    StoreIfWanted(id, info.id);
    StoreIfWanted(graph, info.graph);
    StoreIfWanted(dependency_count, 0);
  });
}

SINCE(1001, cuThreadExchangeStreamCaptureMode)(CUstreamCaptureMode* mode) {
  return Run(Call::kSwitchCaptureMode, [&] {
    Store(mode, model::ExchangeCaptureMode(static_cast<sim::CaptureMode>(*mode)));
  });
}

SINCE(1001, cuStreamBeginCapture_v2)(CUstream stream, CUstreamCaptureMode mode) {
  return Run(Call::kGraph,
             [&] { model::StartCapture(stream, static_cast<sim::CaptureMode>(mode)); });
}

SINCE(1000, cuStreamEndCapture)(CUstream stream, CUgraph* graph) {
  return Run(Call::kGraph, [&] {
    Store(graph, nullptr);
    Store(graph, model::FinishCapture(stream));
  });
}

// It only counts them.
SINCE(1000, cuGraphGetNodes)(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  return Run(Call::kGraph, [&] {
    Require(nodes == nullptr, Status::kNotSupported);
    Store(count, model::CountNodes(graph));
  });
}

SINCE(1104, cuGraphInstantiateWithFlags)(CUgraphExec* executable, CUgraph graph,
                                         unsigned long long /*flags*/) {
  return Run(Call::kGraph, [&] { Store(executable, model::CloneGraph(graph)); });
}

SINCE(1000, cuGraphLaunch)(CUgraphExec executable, CUstream stream) {
  return Run(Call::kGraph, [&] { model::LaunchGraph(executable, stream); });
}

SINCE(1200, cuGraphExecUpdate_v2)(CUgraphExec executable, CUgraph graph,
                                  struct CUgraphExecUpdateResultInfo_st* /*outcome*/) {
  return Run(Call::kGraph, [&] { model::UpdateGraph(executable, graph); });
}

SINCE(1000, cuGraphExecDestroy)(CUgraphExec executable) {
  return Run(Call::kGraph, [&] { model::DeleteGraph(executable); });
}

SINCE(1000, cuGraphDestroy)(CUgraph graph) {
  return Run(Call::kGraph, [&] { model::DeleteGraph(graph); });
}

SINCE(1103, cuUserObjectCreate)(CUuserObject* object, void* data, CUhostFn destroy,
                                unsigned references, unsigned flags) {
  return Run(Call::kRetainUserObject, [&] {
    Require(flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    Store(object, model::NewUserObject([=] { destroy(data); }, references));
  });
}

SINCE(1103, cuUserObjectRelease)(CUuserObject object, unsigned references) {
  return Run(Call::kReleaseUserObject, [&] { model::ReleaseUserObject(object, references); });
}

SINCE(1103, cuGraphRetainUserObject)(CUgraph graph, CUuserObject object, unsigned references,
                                     unsigned flags) {
  return Run(Call::kRetainUserObject, [&] {
    model::GraphRetainUserObject(graph, object, references, flags == CU_GRAPH_USER_OBJECT_MOVE);
  });
}
