#include <algorithm>
#include <sstream>
#include <stdexcept>
#include <type_traits>
#include <utility>

#include "tests/sim/model/state.h"
#include "tests/sim/sim.h"

namespace sim {
namespace {

using model::TheState;

// Runs `body` under the driver's lock, and throws if the driver refuses.
template <typename Body>
auto Run(Body body) {
  const model::DriverScope scope;
  if constexpr (std::is_void_v<decltype(body())>) {
    const Status status = model::Locked(body);
    if (status != Status::kOk) {
      throw std::runtime_error("the simulated driver refused with code " +
                               std::to_string(static_cast<int>(status)));
    }
  } else {
    decltype(body()) result{};
    Run([&] { result = body(); });
    return result;
  }
}

Handle RecordNewEvent(Handle stream) {
  auto event = std::make_shared<model::Event>();
  event->context = &model::FindStream(stream)->context->root();
  Handle handle = TheState().events.Add(event);
  model::RecordEvent(handle, stream);
  return handle;
}

}  // namespace

Driver LoadedDriver() { return TheState().driver; }

void Configure(const Config& config) {
  Run([&] {
    model::Require(config.devices.size() <= model::kMaxDevices);
    TheState().config = config;
    TheState().unfinished_queries = 0;
  });
}

Ledger Held(std::optional<int> device) {
  return Run([&] {
    model::State& state = TheState();
    const auto counts = [&](int ordinal) { return device.value_or(ordinal) == ordinal; };
    const auto in_context = [&](const auto& object) { return counts(object.context->device); };
    // A destroyed pool keeps its memory only until its last frees have run.
    for (const auto& pool : state.reserving_pools) {
      if (pool->destroyed) model::Shrink(*pool, 0);
    }
    Ledger ledger;
    for (int i = 0; i < model::kMaxDevices; ++i) {
      if (!counts(i)) continue;
      const auto& [device_bytes, pinned_bytes, managed_bytes] = state.devices[i].held;
      ledger.device_bytes += device_bytes;
      ledger.pinned_bytes += pinned_bytes;
      ledger.managed_bytes += managed_bytes;
    }
    for (const auto& [begin, reservation] : state.reservations) {
      ledger.reserved_address_bytes += reservation.end - begin;
    }
    ledger.contexts = state.contexts
                          .Select([&](const model::Context& context) {
                            return context.alive && counts(context.device);
                          })
                          .size();
    ledger.streams = state.streams.Select(in_context).size();
    ledger.events = state.events.Select(in_context).size();
    ledger.pools = state.pools
                       .Select([&](const model::Pool& pool) {
                         return !pool.is_default && counts(pool.device);
                       })
                       .size();
    ledger.user_objects = state.user_objects;
    ledger.foreign_ranges = std::ranges::count_if(state.spans, [&](const auto& entry) {
      return entry.second.origin >= model::Span::Origin::kRegistered && counts(entry.second.device);
    });
    return ledger;
  });
}

std::string ToString(const Ledger& ledger) {
  const model::DriverScope scope;
  std::ostringstream text;
  text << ledger.device_bytes << " device, " << ledger.pinned_bytes << " pinned, "
       << ledger.managed_bytes << " managed and " << ledger.reserved_address_bytes
       << " address bytes; " << ledger.contexts << " contexts, " << ledger.streams << " streams, "
       << ledger.events << " events, " << ledger.pools << " pools, " << ledger.user_objects
       << " user objects, " << ledger.foreign_ranges << " foreign ranges";
  return text.str();
}

std::vector<Piece> Pieces() {
  return Run([] {
    std::vector<Piece> pieces;
    std::set<std::uint64_t> in_use;
    for (const auto& [begin, span] : TheState().spans) {
      const bool mapped = span.origin == model::Span::Origin::kMapped;
      if (!span.physical || (!mapped && span.origin != model::Span::Origin::kPlain)) continue;
      if (!span.users.observed()) in_use.insert(span.physical->serial);
      if (mapped && begin != span.physical->latest_address) continue;
      pieces.push_back({span.physical->serial, begin, span.end});
    }
    for (Piece& piece : pieces) piece.in_use = in_use.contains(piece.serial);
    return pieces;
  });
}

Glance TakeGlance() {
  return Run([] {
    const model::State& state = TheState();
    Glance glance = {state.last_serial, 0, state.tally.injected_failures,
                     !state.captures.empty() || state.waiting_threads > 0};
    for (std::size_t i = 0; i < state.config.devices.size(); ++i) {
      for (const std::size_t bytes : state.devices[i].held) glance.held_bytes += bytes;
    }
    const auto is_done = [](const auto& stream) { return stream->lane.clock.done(); };
    state.contexts.ForEach([&](model::Context& context) {
      glance.busy = glance.busy || !std::ranges::all_of(model::BusyStreams(context), is_done);
    });
    return glance;
  });
}

Tally Totals() {
  return Run([] { return TheState().tally; });
}

std::uint64_t Calls(Call call) {
  return Run([&] { return TheState().calls[static_cast<std::size_t>(call)]; });
}

std::uint64_t ContextsEverCreated(int device) {
  return Run([&] { return TheState().devices.at(device).contexts_created; });
}

void CollectFaults(bool collect) {
  Run([&] { TheState().collect_faults = collect; });
}

std::vector<std::string> TakeFaults() {
  return Run([] { return std::exchange(TheState().faults, {}); });
}

void Fail(Call call, Failure failure) {
  Run([&] {
    TheState().failing_call = call;
    TheState().failure = failure;
  });
}

void StopFailing() { Fail(Call::kAny, {.times = 0}); }

void Gate::Open() {
  if (!state_) return;
  model::Locked([&] {
    state_->open = true;
    model::ResumeStalledStreams();
  });
}

void Gate::AwaitArrival() const {
  Run([&] { TheState().changed.wait(TheState().mutex, [&] { return state_->reached; }); });
}

Gate Stall(Handle stream) {
  const model::DriverScope scope;
  auto gate = std::make_shared<Gate::State>();
  model::Operation stall;
  stall.prepare = [gate](const model::Stream& on) {
    return [gate, context = &on.context->root()] {
      return gate->open || context->error != Status::kOk;
    };
  };
  Run([&] { model::Submit(stream, stall); });
  return Gate(gate);
}

Gate Block(Call call) {
  return Gate(Run([&] {
    TheState().blocking_call = call;
    return TheState().block = std::make_shared<Gate::State>();
  }));
}

Handle RetainPrimaryContext(int device) {
  return Run([&] { return model::RetainPrimary(device); });
}

void ReleasePrimaryContext(int device) {
  Run([&] { model::ReleasePrimary(device); });
}

Handle CreateContext(int device) {
  return Run([&] { return model::NewContext(device); });
}

Handle CreateGreenContext(int device) {
  return Run([&] { return model::NewGreenContext(device); });
}

void ResetDevice(int device) {
  Run([&] { model::ResetPrimary(device); });
}

void DestroyContext(Handle context) {
  Run([&] { model::DeleteContext(context); });
}

void SetCurrentContext(Handle context) {
  Run([&] { model::SetContext(context); });
}

Handle CurrentContext() { return Run(model::GetContext); }

Handle CreateStream(bool blocking) {
  return Run([&] { return model::NewStream(blocking); });
}

void DestroyStream(Handle stream) {
  Run([&] { model::DeleteStream(stream); });
}

void Wait(Handle stream, Handle other) {
  Run([&] {
    const std::shared_ptr<model::Event> event = TheState().events.Remove(RecordNewEvent(other));
    model::WaitOnStream(model::FindStream(stream), *event);
  });
}

void Synchronize(Handle stream) {
  Run([&] { model::WaitForStream(stream); });
}

void SynchronizeContext() {
  Run([] { model::WaitForContext(); });
}

bool IsIdle(Handle stream) {
  return Run([&] { return model::FindStream(stream)->lane.end().done(); });
}

void RunQueuedWork(Handle stream) {
  Run([&] {
    const model::Point end = model::FindStream(stream)->lane.end();
    end.line->RunTo(end.step);
  });
}

void RunAllQueuedWork() {
  Run([] {
    TheState().contexts.ForEach([](model::Context& context) {
      for (const auto& stream : std::vector(context.busy)) {
        stream->lane.line->RunTo(stream->lane.line->submitted);
      }
    });
  });
}

Handle CreateFence(Handle stream) {
  return Run([&] {
    const model::Stream& on = *TheState().streams.Get(stream);
    auto fence = std::make_shared<model::Event>();
    fence->context = &on.context->root();
    fence->clock = on.lane.clock;
    return TheState().events.Add(std::move(fence));
  });
}

bool HasFinished(Handle fence) {
  return model::Locked([&] { model::Query(TheState().events.Get(fence)->clock); }) == Status::kOk;
}

void DestroyFence(Handle fence) {
  Run([&] { model::DeleteEvent(fence); });
}

void Read(Handle stream, const void* address, std::size_t bytes) {
  Run([&] { model::Submit(stream, {{{model::RangeOf(address, bytes), /*writes=*/false}}}); });
}

void Write(Handle stream, void* address, std::size_t bytes) {
  Run([&] { model::Submit(stream, {{{model::RangeOf(address, bytes), /*writes=*/true}}}); });
}

void FaultKernel(Handle stream) {
  Run([&] {
    model::Operation kernel;
    kernel.prepare = [](const model::Stream& on) {
      return [context = on.context] {
        model::FailContext(*context, Status::kIllegalAddress);
        return true;
      };
    };
    model::Submit(stream, kernel);
  });
}

void ClearKernelFault(int device) {
  Run([&] {
    const auto failed = [&](const model::Context& context) {
      return context.device == device && context.error != Status::kOk;
    };
    for (Handle context : TheState().contexts.Select(failed)) {
      model::Recover(*TheState().contexts.Get(context));
    }
  });
}

void HostWrite(void* address, std::size_t bytes) {
  Run([&] {
    model::CheckUse({model::RangeOf(address, bytes), /*writes=*/true}, {}, {}, "the host's write");
  });
}

void Set(Handle stream, void* to, unsigned char value, std::size_t bytes) {
  Run([&] { model::SetRows(stream, {to}, value, 1, bytes, 1); });
}

void Copy(Handle stream, void* to, const void* from, std::size_t bytes) {
  Run([&] { model::CopyRows(stream, {to}, {from}, bytes, 1); });
}

bool CanReach(int device, const void* address) {
  return Run([&] {
    const auto* span = model::FindSpan(model::Address(address));
    const model::Context* context = TheState().devices.at(device).primary;
    return span != nullptr && context != nullptr && model::Reaches(*context, span->second);
  });
}

Advice AdviceAt(const void* address) {
  return Run([&] {
    const auto* span = model::FindSpan(model::Address(address));
    if (span == nullptr || span->second.advised.empty()) return Advice();
    return model::FirstEndingAfter(span->second.advised, model::Address(address))->second.advice;
  });
}

void* AllocateDeviceMemory(std::size_t bytes) {
  void* base = nullptr;
  model::Locked([&] { base = model::Allocate(model::Memory::kDevice, bytes); });
  return base;
}

void FreeDeviceMemory(void* base) {
  Run([&] { model::Free(base, /*pinned=*/false); });
}

Handle CreatePool(int device) {
  return Run([&] { return model::NewPool(device, 0); });
}

void DestroyPool(Handle pool) {
  Run([&] { model::DeletePool(pool); });
}

std::size_t PoolMaxSize(Handle pool) {
  return Run([&] { return TheState().pools.Get(pool)->max_size; });
}

void BeginCapture(Handle stream, CaptureMode mode) {
  Run([&] { model::StartCapture(stream, mode); });
}

Handle EndCapture(Handle stream) {
  Handle graph = nullptr;
  model::Locked([&] { graph = model::FinishCapture(stream); });
  return graph;
}

std::size_t NodeCount(Handle graph) {
  return Run([&] { return model::CountNodes(graph); });
}

Handle Instantiate(Handle graph) {
  return Run([&] { return model::CloneGraph(graph); });
}

void Update(Handle executable, Handle graph) {
  Run([&] { model::UpdateGraph(executable, graph); });
}

void Launch(Handle executable, Handle stream) {
  Run([&] { model::LaunchGraph(executable, stream); });
}

void DestroyGraph(Handle graph_or_executable) {
  Run([&] { model::DeleteGraph(graph_or_executable); });
}

}  // namespace sim
