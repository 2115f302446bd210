// The process's one recording: who starts it, and what becomes of it at a fork and at exit.
#include "lib/trace/recorder.h"

#include <pthread.h>
#include <unistd.h>

#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/host_heap.h"
#include "lib/base/process_flags.h"
#include "lib/base/try.h"
#include "lib/trace/recording.h"
#include "usmm/trace.h"

namespace usmm {
namespace internal {
namespace {

// No other lock is taken under this one. It also decides the order of the rows: a free is recorded
// before its block can be reused, and an allocation before its caller has the block, so that order
// is one in which the program could have run.
constinit std::mutex g_mutex;

// Guarded by g_mutex. They have no destructors, as requests go on while the process exits.
constinit Recording* g_recording = nullptr;
constinit bool g_setting_used = false;
constinit bool g_forked = false;

std::unique_ptr<Recording> Detach() {
  Clear(ProcessFlag::kTracing);
  return std::unique_ptr<Recording>(std::exchange(g_recording, nullptr));
}

// At load time, so that no fork can find the lock held and the handlers not yet in place.
[[gnu::constructor]] void HandleForks() {
  pthread_atfork([] { g_mutex.lock(); }, [] { g_mutex.unlock(); },
                 [] {
                   Detach();  // The file is the parent's.
                   g_forked |= std::exchange(g_setting_used, false);
                   g_mutex.unlock();
                 });
}

// This runs after the destructors of the program's statics, so their frees are in the trace.
[[gnu::destructor]] void FinishAtExit() {
  const std::lock_guard lock(g_mutex);
  if (g_recording) static_cast<void>(Detach()->Finish());
}

Result<void> StartLocked(const std::string& path) {
  USMM_ASSIGN(std::unique_ptr<Recording> recording, Recording::Start(path));
  g_recording = recording.release();
  Set(ProcessFlag::kTracing);
  return {};
}

// "run.csv" becomes "run.1234.csv".
std::string WithProcessId(std::string path) {
  const std::size_t name = path.rfind('/') + 1;
  const std::size_t dot = path.rfind('.');
  const bool has_extension = dot != std::string::npos && dot > name;
  return path.insert(has_extension ? dot : path.size(), absl::StrCat(".", getpid()));
}

template <typename Add>
void Record(Add add) noexcept {
  const std::lock_guard lock(g_mutex);
  if (!g_recording || g_recording->failed()) return;
  if (!IfHeapAllows([&] { add(*g_recording); })) g_recording->FailForLackOfHeap();
  if (g_recording->failed()) Clear(ProcessFlag::kTracing);
}

}  // namespace

Result<void> StartTraceFromSetting(const std::string& path) {
  const std::lock_guard lock(g_mutex);
  // Once only: to start again after a StopTrace would wipe the finished trace.
  if (g_setting_used || g_recording) return {};
  // Child processes inherit the setting, and must not write over their parent's trace.
  Result<void> started = StartLocked(g_forked ? WithProcessId(path) : path);
  if (started.code() == ErrorCode::kUnavailable) started = StartLocked(WithProcessId(path));
  if (!started) return Error(ErrorCode::kIo, absl::StrCat("USMM_TRACE: ", started.error().message));
  g_setting_used = true;
  return {};
}

void RecordAllocation(const TracedRequest& request, const void* block) noexcept {
  Record([&](Recording& recording) { recording.AddAllocation(request, block, CurrentTag()); });
}

void RecordFree(const TracedRequest& request, const void* block) noexcept {
  Record([&](Recording& recording) { recording.AddFree(request, block); });
}

void RecordRefusal(const TracedRequest& request, const Error& error) noexcept {
  Record([&](Recording& recording) { recording.AddRefusal(request, error, CurrentTag()); });
}

}  // namespace internal

Result<void> StartTrace(const std::string& path) {
  const std::lock_guard lock(internal::g_mutex);
  if (internal::g_recording) {
    return Error(ErrorCode::kInvalidArgument, "a trace is already running; call StopTrace first");
  }
  const Result<void> started = internal::StartLocked(path);
  if (!started) return Error(ErrorCode::kIo, started.error().message);
  return {};
}

Result<void> StopTrace() {
  const std::lock_guard lock(internal::g_mutex);
  const std::unique_ptr<internal::Recording> recording = internal::Detach();
  if (!recording) return Error(ErrorCode::kInvalidArgument, "no trace is running");
  return recording->Finish();
}

}  // namespace usmm
