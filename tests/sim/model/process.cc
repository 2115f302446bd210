// The way into the driver, and its life in a process: start-up, threads, fork and exit.
#include <pthread.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <utility>

#include "tests/sim/model/state.h"

namespace sim::model {
namespace {

struct Refusal {
  Status status;
};

// Read without the lock, which a thread that the child does not have may hold.
std::atomic<bool> forked{false};
std::atomic<std::uint64_t> calls_after_fork{0};

// Plain values, because destructors of other thread-locals still call the driver.
thread_local Thread* this_thread = nullptr;
thread_local Status reported = Status::kOk;
thread_local int driver_depth = 0;

void ForgetThread(void* thread) {
  if (forked) return;
  const std::lock_guard lock(TheState().mutex);
  TheState().threads.remove_if([&](const Thread& listed) { return &listed == thread; });
  this_thread = nullptr;
}

bool IsCleanup(Call call) {
  switch (call) {
    case Call::kSwitchContext:
    case Call::kSwitchCaptureMode:
    case Call::kReleaseContext:
    case Call::kDestroyStream:
    case Call::kDestroyEvent:
    case Call::kReleaseUserObject:
    case Call::kFree:
    case Call::kUnreserve:
    case Call::kReleasePage:
    case Call::kUnmap:
    case Call::kDestroyPool:
    case Call::kPoolFree:
    case Call::kUnregister:
    case Call::kCloseShared:
      return true;
    default:
      return false;
  }
}

// Pages and pools belong to no context, yet their calls too fail in one that has faulted.
bool MeetsStickyError(Call call) { return call >= Call::kReserve && call <= Call::kTrimPool; }

bool Matches(Call pattern, Call call) { return pattern == Call::kAny || pattern == call; }

bool InjectsFailure(State& state, Call call) {
  Failure& failure = state.failure;
  if (failure.times == 0 || !Matches(state.failing_call, call)) return false;
  if (failure.spare_cleanup && IsCleanup(call)) return false;
  if (failure.skip > 0) {
    --failure.skip;
    return false;
  }
  --failure.times;
  ++state.tally.injected_failures;
  return true;
}

State* NewState() {
  const DriverScope scope;
  auto* state = new State;
  if (const char* sizes = std::getenv("SIM_DEVICES_GIB")) {
    state->config.devices.clear();
    std::istringstream list(sizes);
    for (std::string size; std::getline(list, size, ',');) {
      state->config.devices.push_back({.total_bytes = std::stoul(size) << 30});
    }
  }
  return state;
}

}  // namespace

DriverScope::DriverScope() { ++driver_depth; }
DriverScope::~DriverScope() { --driver_depth; }

State& TheState() {
  static State* const state = NewState();
  return *state;
}

Thread& ThisThread() {
  static const pthread_key_t key = [] {
    pthread_key_t created{};
    pthread_key_create(&created, ForgetThread);
    return created;
  }();
  if (this_thread == nullptr) {
    this_thread = &TheState().threads.emplace_back();
    pthread_setspecific(key, this_thread);
  }
  return *this_thread;
}

void Install(Driver driver) {
  if (TheState().driver.vendor != Driver::Vendor::kNone) Fault("two simulated drivers are loaded");
  TheState().driver = driver;
}

void Init() {
  State& state = TheState();
  Require(!state.config.devices.empty(), Status::kNoDevice);
  if (std::exchange(state.initialized, true)) return;
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  // As in a real driver, this runs before the destructor of every static made earlier.
  std::atexit([] {
    if (!forked) Locked([] { TheState().shut_down = true; });
  });
}

void Refuse(Status status) { throw Refusal{status}; }

void Report(Status status) { reported = status; }

void Fault(const std::string& message) {
  if (TheState().collect_faults && !TheState().shut_down) {
    TheState().faults.push_back(message);
    return;
  }
  std::fprintf(stderr, "simulated driver: %s\n", message.c_str());
  std::abort();
}

void RefuseDeadHandle(Handle handle) {
  ++TheState().tally.dead_handle_calls;
  Fault((std::ostringstream() << "a call on the dead handle " << handle).str());
  Refuse(Status::kInvalidHandle);
}

Status Locked(absl::FunctionRef<void()> body) {
  const DriverScope scope;
  const std::lock_guard lock(TheState().mutex);
  reported = Status::kOk;
  try {
    body();
  } catch (const Refusal& refusal) {
    reported = refusal.status;
  }
  AbandonFailedWork();
  return reported;
}

Status Enter(Call call, absl::FunctionRef<void()> body) {
  if (forked) {
    ++calls_after_fork;
    return Status::kNotInitialized;
  }
  return Locked([&] {
    State& state = TheState();
    ++state.calls[static_cast<std::size_t>(Call::kAny)];
    ++state.calls[static_cast<std::size_t>(call)];
    if (state.shut_down) Fault("a call after the driver has shut down");
    if (state.block && Matches(state.blocking_call, call)) {
      const std::shared_ptr<Gate::State> gate = std::exchange(state.block, nullptr);
      gate->reached = true;
      state.changed.notify_all();
      state.changed.wait(state.mutex, [&] { return gate->open; });
    }
    if (InjectsFailure(state, call)) return Report(state.failure.status);
    if (call != Call::kInit) {
      if (state.driver.hip()) Init();
      Require(state.initialized, Status::kNotInitialized);
    }
    if (MeetsStickyError(call) && GetContext() != nullptr) {
      RequireHealthy(*state.contexts.Get(GetContext()));
    }
    body();
  });
}

}  // namespace sim::model

bool sim::InsideDriver() { return model::driver_depth > 0; }

std::uint64_t sim::CallsAfterFork() { return model::calls_after_fork; }
