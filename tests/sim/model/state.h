// The simulated driver's objects. One lock, State::mutex, guards them all.
#ifndef USMM_TESTS_SIM_MODEL_STATE_H_
#define USMM_TESTS_SIM_MODEL_STATE_H_

#include <array>
#include <condition_variable>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "tests/sim/model/checker.h"
#include "tests/sim/model/driver.h"
#include "tests/sim/model/order.h"

namespace sim {

struct Gate::State {
  bool open = false;
  bool reached = false;
};

namespace model {

inline constexpr int kMaxDevices = 16;
// A device allocation this small comes out of the context's own memory, which the ledger leaves
// out.
inline constexpr std::size_t kUncountedBytes = 1;
using DeviceSet = std::uint32_t;

[[noreturn]] void RefuseDeadHandle(Handle handle);

// Hands out handles as drivers do: the one freed last comes back first.
template <typename T, std::uintptr_t kTag>
class Handles {
 public:
  Handle Add(std::shared_ptr<T> object) {
    std::size_t index = slots_.size();
    if (free_.empty()) {
      slots_.emplace_back();
    } else {
      index = free_.back();
      free_.pop_back();
    }
    slots_[index] = std::move(object);
    return reinterpret_cast<Handle>(kBase + index * kStride);
  }

  std::shared_ptr<T> Get(Handle handle) const {
    const std::size_t index = IndexOf(handle);
    Require(handle != nullptr, Status::kInvalidHandle);
    if (index >= slots_.size() || !slots_[index]) RefuseDeadHandle(handle);
    return slots_[index];
  }

  std::shared_ptr<T> Remove(Handle handle) {
    std::shared_ptr<T> object = Get(handle);
    slots_[IndexOf(handle)] = nullptr;
    free_.push_back(IndexOf(handle));
    return object;
  }

  // As Remove, but the handle never comes back, so that every later use of it is noticed.
  void Retire(Handle handle) {
    Remove(handle);
    free_.pop_back();
  }

  template <typename Visitor>
  void ForEach(Visitor visit) const {
    for (const std::shared_ptr<T>& slot : slots_) {
      if (slot) visit(*slot);
    }
  }

  // Those that `matches` accepts.
  template <typename Predicate>
  std::vector<Handle> Select(Predicate matches) const {
    std::vector<Handle> handles;
    for (std::size_t i = 0; i < slots_.size(); ++i) {
      if (slots_[i] && matches(*slots_[i])) {
        handles.push_back(reinterpret_cast<Handle>(kBase + i * kStride));
      }
    }
    return handles;
  }

 private:
  static constexpr std::uintptr_t kBase = kTag << 36;
  static constexpr std::size_t kStride = 64;

  static std::size_t IndexOf(Handle handle) {
    return (reinterpret_cast<std::uintptr_t>(handle) - kBase) / kStride;
  }

  std::vector<std::shared_ptr<T>> slots_;
  std::vector<std::size_t> free_;
};

struct Capture;
struct Context;
struct Physical;
struct Pool;
struct Thread;

// A sequence of work: a stream's, or the part of a capture that one stream records.
struct Lane {
  Lane();
  Point end() const { return {line, line->submitted}; }

  std::shared_ptr<Timeline> line;
  Clock clock;  // All that the next piece of work follows.
};

struct Stream {
  Context* context = nullptr;
  bool blocking = false;
  bool listed_busy = false;
  bool destroyed = false;
  Lane lane;
  std::shared_ptr<Capture> capture;
  std::optional<Lane> captured;
};

struct Event {
  Context* context = nullptr;
  Clock clock;
  std::shared_ptr<Capture> capture;  // In which it was last recorded.
  // On ROCm, the stream of its last record outside a capture, unless that was the legacy one.
  std::shared_ptr<Stream> stream;
};

// Never deleted, so that whatever outlives its context can tell.
struct Context {
  // A green context shares its events, memory, errors and `busy` list with the primary one.
  Context& root() { return primary != nullptr ? *primary : *this; }

  Handle handle = nullptr;
  int device = 0;
  Context* primary = nullptr;  // Set in a green context.
  bool alive = false;
  std::uint64_t id = 0;        // A new one each time it comes to life.
  Status error = Status::kOk;  // Sticky.
  int references = 0;
  DeviceSet peers = 0;  // Whose plain allocations it can reach.
  std::shared_ptr<Stream> legacy;
  // Streams with work that the host has not observed, destroyed ones too.
  std::vector<std::shared_ptr<Stream>> busy;
};

struct Thread {
  std::vector<Context*> contexts;
  int device = 0;
  CaptureMode capture_mode = CaptureMode::kGlobal;
  std::map<std::uint64_t, std::shared_ptr<Stream>> streams;  // By the context's id.
};

// A kernel, copy or host function.
struct Operation {
  std::vector<Use> uses;
  // Resolves addresses when the operation is submitted or its graph launched. May be empty.
  std::function<Work(const Stream& stream)> prepare = {};
  bool needs_access = true;
};

struct UserObject {
  ~UserObject();

  std::function<void()> destroy;
  Clock launches;
};

struct UserReferences {
  std::shared_ptr<UserObject> object;
  unsigned count = 0;
};

// A graph or an executable one.
struct Graph {
  std::vector<Operation> operations;  // In an order that keeps their dependencies.
  std::vector<std::shared_ptr<UserObject>> objects;
  Clock launches;
};

struct Capture {
  std::uint64_t id = 0;
  CaptureMode mode = CaptureMode::kGlobal;
  const Thread* thread = nullptr;
  bool invalidated = false;
  bool ended = false;
  Handle graph = nullptr;
  std::vector<std::shared_ptr<Stream>> streams;  // The origin first.
  // For races between the graph's own branches: in each page, and by address everywhere else.
  std::map<std::weak_ptr<Physical>, Checker, std::owner_less<>> page_checkers;
  Checker checker;
};

// Untouched addresses, unmapped with the object.
class Mapping {
 public:
  // Null if the system has no such range.
  static std::shared_ptr<Mapping> Create(std::size_t bytes, std::size_t alignment, bool accessible);

  explicit Mapping(Range range) : range_(range) {}
  Mapping(const Mapping&) = delete;
  ~Mapping();

  std::uintptr_t begin() const { return range_.begin; }

 private:
  Range range_;
};

// The contents of some memory. A device's are kept apart from its addresses, which stay
// inaccessible, so a host that reads a device pointer crashes as it would on hardware.
struct Contents {
  ~Contents();
  std::byte* data();

  std::size_t size = 0;
  std::shared_ptr<Mapping> bytes;  // Made at the first use.
  int file = -1;                   // Once it has been exported.
};

// Memory that counts against a device or the host until the object dies.
struct Physical {
  Physical(Memory memory, int device, std::size_t bytes);
  Physical(const Physical&) = delete;
  ~Physical();

  Memory memory;
  int device;
  std::uint64_t serial;
  std::shared_ptr<Contents> contents;
  // For a page: its uses by offset, through whichever address, and how many addresses it has.
  Checker checker;
  int mappings = 0;
  std::uintptr_t latest_address = 0;
};

struct AdvisedRange {
  std::uintptr_t end = 0;
  Advice advice;
};

// Addresses that work may use.
struct Span {
  enum class Origin : std::uint8_t { kPlain, kMapped, kPooled, kRegistered, kImported };

  std::uintptr_t end = 0;
  Origin origin = Origin::kPlain;
  Memory memory = Memory::kDevice;
  int device = 0;
  Context* context = nullptr;
  std::shared_ptr<Physical> physical = {};
  std::shared_ptr<Contents> contents = {};  // Null where the addresses themselves hold the bytes.
  std::size_t offset = 0;                   // Of the span in its contents.
  std::shared_ptr<Mapping> addresses = {};
  std::shared_ptr<Pool> pool = {};
  DeviceSet access = 0;  // For kMapped.
  Clock users = {};      // For kMapped: the work that uses the page through these addresses.
  std::uint64_t id = 0;
  std::map<std::uintptr_t, AdvisedRange> advised = {};
};

struct Reservation {
  std::uintptr_t end = 0;
  std::shared_ptr<Mapping> addresses;
  std::vector<std::shared_ptr<Physical>> unmapped = {};  // What a leaking ROCm still holds.
};

struct Pool {
  struct Gap {
    std::uintptr_t end = 0;
    Clock freed;
  };
  struct Chunk {
    std::uintptr_t end = 0;
    std::shared_ptr<Mapping> addresses;
    std::shared_ptr<Physical> physical;
    std::map<std::uintptr_t, Gap> gaps;
    std::size_t blocks = 0;
  };

  int device = 0;
  bool is_default = false;
  bool destroyed = false;
  DeviceSet access = 0;
  std::size_t max_size = 0;
  std::uint64_t release_threshold = 0;
  std::uint64_t reserved = 0;
  std::uint64_t reserved_high = 0;
  std::uint64_t used = 0;
  std::uint64_t used_high = 0;
  std::map<std::uintptr_t, Chunk> chunks;
};

struct Device {
  Context* primary = nullptr;
  Handle default_pool = nullptr;
  std::uint64_t contexts_created = 0;
  std::array<std::size_t, 3> held = {};  // By Memory.
};

struct State {
  std::mutex mutex;
  std::condition_variable_any changed;

  Driver driver;
  // Listed here because GCC 12's leak checker overlooks the thread-locals of a thread that has the
  // id of an earlier, detached one.
  std::list<Thread> threads;
  Config config;
  bool initialized = false;
  bool shut_down = false;

  Tally tally;
  std::array<std::uint64_t, static_cast<std::size_t>(Call::kLast) + 1> calls = {};
  bool collect_faults = false;
  std::vector<std::string> faults;
  Call failing_call = Call::kAny;
  Failure failure = {.times = 0};
  Call blocking_call = Call::kAny;
  std::shared_ptr<Gate::State> block;

  std::uint64_t next_id = 1;
  std::uint64_t last_serial = 0;
  int waiting_threads = 0;  // In WaitIn.
  std::uint64_t unfinished_queries = 0;
  std::array<Device, kMaxDevices> devices;
  Handles<Context, 1> contexts;
  Handles<Stream, 2> streams;
  Handles<Event, 3> events;
  Handles<Graph, 4> graphs;
  Handles<UserReferences, 5> user_references;
  Handles<Physical, 6> pages;
  Handles<Pool, 7> pools;
  std::size_t user_objects = 0;
  std::set<Handle> reset_streams;
  std::vector<std::shared_ptr<Timeline>> stalled;
  std::vector<Context*> just_failed;  // Their queued work has yet to be abandoned.
  std::vector<std::shared_ptr<Capture>> captures;
  std::vector<std::shared_ptr<Pool>>
      reserving_pools;  // Destroyed ones too, while they hold memory.
  std::map<std::uintptr_t, Span> spans;
  std::map<std::uintptr_t, Reservation> reservations;
  Checker checker;  // For all memory but pages, which have their own.
};

// Makes InsideDriver true on this thread.
class DriverScope {
 public:
  DriverScope();
  DriverScope(const DriverScope&) = delete;
  ~DriverScope();
};

State& TheState();
Thread& ThisThread();
// Runs `body` under the lock, for the control interface.
Status Locked(absl::FunctionRef<void()> body);

// The current context. The second also refuses with its sticky error.
Context& CurrentContextOrRefuse();
Context& RequireContext();
void RequireHealthy(Context& context);
// Sets the sticky error. It may be called from running work.
void FailContext(Context& context, Status error);
// Runs what is left of the work of contexts that have just failed.
void AbandonFailedWork();
// Waits until a failed context has no work left, and clears its error.
void Recover(Context& context);
// The streams of the context that have unobserved work.
const std::vector<std::shared_ptr<Stream>>& BusyStreams(Context& context);
// Waits as cuCtxSynchronize does, and like it breaks the context's captures.
void Drain(Context& context);

std::shared_ptr<Stream> NewStreamIn(Context& context, bool blocking);
std::shared_ptr<Stream> FindStream(Handle handle);
// Applies the implicit order between the legacy stream and blocking ones. Comes before new work.
void OrderImplicitly(const std::shared_ptr<Stream>& stream);
void Append(const std::shared_ptr<Stream>& stream, Work work);
void Follow(const std::shared_ptr<Stream>& stream, const Clock& clock);
void WaitOnStream(const std::shared_ptr<Stream>& stream, const Event& event);
void Submit(Handle stream, const Operation& operation);
// Submits to a stream that is not capturing and is already ordered.
void Execute(const std::shared_ptr<Stream>& stream, const Operation& operation);
// Reports kNotReady unless the work has finished.
void Query(const Clock& clock);
// Releases the lock while it waits.
void WaitUntilDone(Clock clock);
// The same, but it refuses as soon as the context has failed.
void WaitIn(Context& context, Clock clock);
void ResumeStalledStreams();

// Records a use at `at`, which follows `after`, and faults if it races with an earlier one. A write
// with no point is the host's. With a capture, only that capture's uses count.
void CheckUse(const Use& use, const Point& at, const Clock& after, const char* what,
              Capture* capture = nullptr);
// Faults unless the host has seen the end of all work that uses the span's own addresses.
void CheckUnused(std::uintptr_t begin, const Span& span, const char* what);

[[noreturn]] void BreakCapture(Capture& capture, Status status);
// Invalidates the captures that `matches` accepts, and refuses if there is one.
void ForbidCaptures(absl::FunctionRef<bool(const Capture&)> matches, Status status);
// For the calls that CUDA deems unsafe during a capture, unless the thread's mode is relaxed.
void ForbidUnsafeCall();
// Takes its streams out of the capture.
void CloseCapture(const std::shared_ptr<Capture>& capture);
bool BlocksLegacyStream(const Capture& capture, const Context& context);
void CaptureOperation(Stream& stream, const Operation& operation);
void CaptureWait(const std::shared_ptr<Stream>& stream, const Event& event);

const std::pair<const std::uintptr_t, Span>* FindSpan(std::uintptr_t address);
bool Reaches(const Context& context, const Span& span);
// Null, with kOutOfMemory reported, if there is no room.
std::shared_ptr<Physical> NewPhysical(Memory memory, int device, std::size_t bytes);
// Removes the span, which no work may be using.
void RemoveSpan(std::uintptr_t begin, const char* what);
void FreePooledBlock(void* block, const Clock& freed);
// Only chunks whose frees the host has observed can go.
void Shrink(Pool& pool, std::size_t bytes_to_keep);
// What every synchronisation does.
void ApplyReleaseThresholds();

inline std::uintptr_t Address(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer);
}
inline void* Pointer(std::uintptr_t address) { return reinterpret_cast<void*>(address); }
inline std::size_t RoundUp(std::size_t bytes, std::size_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

}  // namespace model
}  // namespace sim

#endif  // USMM_TESTS_SIM_MODEL_STATE_H_
