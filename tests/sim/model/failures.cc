// The two ways in which a context loses its work: a kernel's fault, and a reset.
#include <utility>
#include <vector>

#include "tests/sim/model/state.h"

namespace sim::model {
namespace {

// CUDA destroys all that belongs to the context, and pages and pools belong to the device. ROCm
// empties the device's part of its table of memory, which holds pages and pool blocks too. Host
// and managed memory is in that part only if there is no other device.
bool DiesInReset(const Span& span, const Context& context) {
  if (TheState().driver.cuda()) return span.context == &context;
  return span.device == context.device && (span.memory == Memory::kDevice || DeviceCount() == 1);
}

void DestroyPagesAndPools(int device) {
  State& state = TheState();
  const auto on_device = [&](const auto& object) { return object.device == device; };
  for (Handle page : state.pages.Select(on_device)) state.pages.Retire(page);
  for (Handle pool : state.pools.Select(on_device)) state.pools.Retire(pool);
  std::erase_if(state.reserving_pools, [&](const auto& pool) { return on_device(*pool); });
  state.devices[device].default_pool = nullptr;
}

}  // namespace

void RequireHealthy(Context& context) {
  Require(context.root().error == Status::kOk, context.root().error);
}

void FailContext(Context& context, Status error) {
  if (context.root().error != Status::kOk) return;
  context.root().error = error;
  TheState().just_failed.push_back(&context.root());
}

void AbandonFailedWork() {
  State& state = TheState();
  while (!state.just_failed.empty()) {
    for (Context* context : std::exchange(state.just_failed, {})) {
      for (const auto& stream : context->busy) state.stalled.push_back(stream->lane.line);
    }
    ResumeStalledStreams();
  }
}

void Recover(Context& context) {
  AbandonFailedWork();
  Clock all;
  for (const auto& stream : BusyStreams(context)) all.Join(stream->lane.clock);
  WaitUntilDone(std::move(all));
  context.error = Status::kOk;
}

void ResetPrimary(int device) {
  if (!IsPrimaryActive(device)) return;
  State& state = TheState();
  Context& context = *state.devices[device].primary;
  FailContext(context, Status::kContextDestroyed);
  Recover(context);

  const auto owned = [&](const auto& object) { return &object.context->root() == &context; };
  for (const auto& capture : std::vector(state.captures)) {
    if (!owned(*capture->streams.front())) continue;
    CloseCapture(capture);
    DeleteGraph(capture->graph);
  }
  for (Handle stream : state.streams.Select(owned)) {
    state.streams.Get(stream)->destroyed = true;
    state.streams.Retire(stream);
    state.reset_streams.insert(stream);
  }
  std::erase_if(state.spans, [&](const auto& entry) { return DiesInReset(entry.second, context); });
  if (state.driver.cuda()) {
    for (Handle event : state.events.Select(owned)) state.events.Retire(event);
  } else {
    DestroyPagesAndPools(device);
  }
  const auto is_green = [&](const Context& other) { return other.primary == &context; };
  for (Handle green : state.contexts.Select(is_green)) state.contexts.Get(green)->alive = false;
  context.alive = false;
  context.peers = 0;
}

}  // namespace sim::model
