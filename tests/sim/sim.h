// Controls the simulated GPU driver, and plays the application beside usmm.
//
//   sim::Configure({.devices = {{.total_bytes = 16 * kGiB}}});
//   sim::Gate gate = sim::Stall(stream.native());
//   sim::Write(stream.native(), block, bytes);  // A kernel, as far as the checker cares.
//   sim::Fail(sim::Call::kCreatePage);
//
// The program must also load one of the driver libraries, which usmm does through LD_LIBRARY_PATH.
// Nothing here counts as a driver call, and no injected failure strikes it. docs/testing.md says
// what is modelled.
#ifndef USMM_TESTS_SIM_SIM_H_
#define USMM_TESTS_SIM_SIM_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace sim {

using Handle = void*;  // A stream, event, context, pool or graph.

inline const auto kLegacyStream = reinterpret_cast<Handle>(1);
inline const auto kPerThreadStream = reinterpret_cast<Handle>(2);

// The numbers are those that CUDA and HIP share.
enum class Status : int {
  kOk = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialized = 3,
  kDeinitialized = 4,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kInvalidContext = 201,
  kPeerUnsupported = 217,
  kInvalidHandle = 400,
  kIllegalState = 401,
  kNotFound = 500,
  kNotReady = 600,
  kIllegalAddress = 700,
  kPeerAlreadyEnabled = 704,
  kPeerNotEnabled = 705,
  kContextDestroyed = 709,
  kAlreadyRegistered = 712,
  kNotRegistered = 713,
  kNotSupported = 801,
  kCaptureUnsupported = 900,
  kCaptureInvalidated = 901,
  kCaptureMerge = 902,
  kCaptureUnmatched = 903,
  kCaptureUnjoined = 904,
  kCaptureIsolation = 905,
  kCaptureImplicit = 906,
  kCapturedEvent = 907,
  kCaptureWrongThread = 908,
  kUnknown = 999,
};

// Driver calls, by what they do and not by a vendor's name for them.
enum class Call : std::uint8_t {
  kAny,  // Matches every call below.
  kInit,
  kDescribe,  // Versions, device counts, attributes, free memory.
  kSwitchContext,
  kRetainContext,
  kReleaseContext,
  kSynchronizeContext,
  kRecordContext,  // An event over all of a context's work.
  kCreateStream,
  kDestroyStream,
  kDescribeStream,
  kSynchronizeStream,
  kLaunchHostFunction,
  kCreateEvent,
  kDestroyEvent,
  kRecordEvent,
  kQueryEvent,
  kWaitForEvent,
  kQueryCapture,
  kSwitchCaptureMode,
  kGraph,
  kRetainUserObject,
  kReleaseUserObject,
  kAllocate,
  kFree,
  kReserve,
  kUnreserve,
  kCreatePage,
  kReleasePage,
  kMap,
  kUnmap,
  kSetAccess,
  kCreatePool,
  kDestroyPool,
  kConfigurePool,
  kTrimPool,
  kPoolAllocate,
  kPoolFree,
  kTransfer,
  kHint,
  kRegister,
  kUnregister,
  kQueryPointer,
  kOpenShared,
  kCloseShared,
  kLast = kCloseShared,
};

struct Driver {
  enum class Vendor : std::uint8_t { kNone, kCuda, kHip };
  Vendor vendor = Vendor::kNone;
  int version = 0;  // Major x 100 + minor.

  bool cuda() const { return vendor == Vendor::kCuda; }
  bool hip() const { return vendor == Vendor::kHip; }
  bool AtLeast(int cuda_version, int hip_version) const {
    return version >= (cuda() ? cuda_version : hip_version);
  }
};

// The driver library that this process has loaded, if any.
Driver LoadedDriver();

// Whether the calling thread is inside a driver call or a function of this file. It neither
// allocates nor locks, so a test's failing operator new can ask, and spare the simulation.
bool InsideDriver();

struct DeviceConfig {
  std::size_t total_bytes = std::size_t{80} << 30;
  std::optional<std::size_t> granted_bytes = {};        // What it really gives, if not the total.
  std::optional<std::size_t> reported_free_bytes = {};  // What it claims, if not the truth.
  bool pools = true;
  bool page_mapping = true;
  bool managed_memory = true;
  bool oversubscription = true;
  bool peer_access = true;
  // True on a real card. With it, usmm touches large pinned allocations, which then cost real RAM.
  bool host_pointers_for_registered_memory = false;
};

struct Config {
  // A program that calls no Configure gets one device for each size in SIM_DEVICES_GIB=80,16.
  std::vector<DeviceConfig> devices = {DeviceConfig()};
  std::size_t max_pinned_bytes = SIZE_MAX;  // Registered memory counts too.
  std::size_t max_reservation_bytes = std::size_t{8} << 40;
  // Plain and pool allocations get odd multiples of 256, the least that a driver promises.
  bool least_alignment = false;
  // Reservations get odd multiples of the granularity, whatever they ask, as on some HIP runtimes.
  bool reservations_ignore_alignment = false;
  // With 0, work runs as soon as it can. With N, it runs only when the host waits for it, and at
  // every Nth query that finds it unfinished.
  int queries_per_progress = 0;
  // Sabotage, to show that the checker notices: usmm's waits between streams succeed and do
  // nothing.
  bool drop_waits = false;
};

// Changes nothing that exists, so call it while usmm has no device open.
void Configure(const Config& config);

struct Ledger {
  std::size_t device_bytes = 0;  // Plain allocations, pages and what pools have reserved.
  std::size_t pinned_bytes = 0;  // Allocated or registered.
  std::size_t managed_bytes = 0;
  std::size_t reserved_address_bytes = 0;
  std::size_t contexts = 0;
  std::size_t streams = 0;
  std::size_t events = 0;
  std::size_t pools = 0;  // Default pools aside.
  std::size_t user_objects = 0;
  std::size_t foreign_ranges = 0;  // Registered or imported.

  friend bool operator==(const Ledger&, const Ledger&) = default;
};

// What the driver holds for one device, or for all.
Ledger Held(std::optional<int> device = {});
std::string ToString(const Ledger& ledger);

// A page, or a plain allocation of any kind of memory.
struct Piece {
  std::uint64_t serial = 0;  // They are numbered from 1 as they are created.
  std::uintptr_t begin = 0;  // A page's latest address.
  std::uintptr_t end = 0;
  bool in_use = false;  // For a page: the host has not seen the end of all work on it.
};
// Those that have an address, by address.
std::vector<Piece> Pieces();

// Cheap enough to take around every call.
struct Glance {
  std::uint64_t last_serial = 0;
  std::size_t held_bytes = 0;
  std::uint64_t injected_failures = 0;
  // Some work has yet to run, some thread has yet to wake from a wait, or some stream is capturing.
  bool busy = false;
};
Glance TakeGlance();

// Running totals.
struct Tally {
  std::uint64_t dead_handle_calls = 0;
  // cuStreamIsCapturing on a stream that a reset destroyed. It fails, and is not a fault.
  std::uint64_t reset_stream_queries = 0;
  std::uint64_t wrong_context_frees = 0;
  std::uint64_t default_pool_calls = 0;
  std::uint64_t injected_failures = 0;
  std::uint64_t broken_captures = 0;
};
Tally Totals();
std::uint64_t Calls(Call call = Call::kAny);
// The one function here that a forked child may call.
std::uint64_t CallsAfterFork();
std::uint64_t ContextsEverCreated(int device);

// A fault is what a real driver punishes later or never: unordered uses of the same memory, memory
// freed or unmapped while in use, a dead handle, a call after shutdown. It aborts the process,
// unless faults are being collected. A page is the same memory at each of its addresses, and an
// address may be unmapped while work uses the page through another.
void CollectFaults(bool collect);
std::vector<std::string> TakeFaults();

struct Failure {
  Status status = Status::kUnknown;
  std::uint64_t skip = 0;  // Matching calls that succeed first.
  std::uint64_t times = 1;
  // Spares calls that undo or restore, such as frees: when those fail, no caller can avoid a leak.
  bool spare_cleanup = false;
};

// Makes calls fail with no effect. It replaces the failure set before.
void Fail(Call call, Failure failure = {});
void StopFailing();

// Holds something up until it is opened or destroyed.
class [[nodiscard]] Gate {
 public:
  struct State;
  explicit Gate(std::shared_ptr<State> state) : state_(std::move(state)) {}
  Gate(Gate&&) = default;
  ~Gate() { Open(); }

  void Open();
  // For Block: returns once a thread is held.
  void AwaitArrival() const;

 private:
  std::shared_ptr<State> state_;
};

// Queues work that does not finish.
Gate Stall(Handle stream);
// Holds the next thread that makes this call, inside the driver.
Gate Block(Call call);

// The application's own use of the driver. These throw std::runtime_error where it would refuse.

Handle RetainPrimaryContext(int device);
void ReleasePrimaryContext(int device);
Handle CreateContext(int device);
// A part of the device's primary context, from CUDA 12.4, as cuCtxFromGreenCtx returns it.
Handle CreateGreenContext(int device);
// A green context goes at once, and its queued work still runs.
void DestroyContext(Handle context);
// As cudaDeviceReset and hipDeviceReset. Queued work is abandoned. On CUDA the primary context is
// then inactive until it is next retained.
void ResetDevice(int device);
// On HIP this selects the context's device.
void SetCurrentContext(Handle context);
Handle CurrentContext();

// These work in the current context. A blocking stream synchronises with the legacy one.
Handle CreateStream(bool blocking = false);
// Returns at once, though ROCm's own call waits for the stream's work.
void DestroyStream(Handle stream);
void Wait(Handle stream, Handle other);
void Synchronize(Handle stream);
void SynchronizeContext();
// Whether its work has run. Unlike a driver's query, this tells the checker nothing.
bool IsIdle(Handle stream);
// Runs the stream's work, and likewise tells the checker nothing.
void RunQueuedWork(Handle stream);
// The same for every stream, destroyed ones too.
void RunAllQueuedWork();
// The fences of a scheduler other than the driver's, which no capture or fault restricts.
Handle CreateFence(Handle stream);
bool HasFinished(Handle fence);
void DestroyFence(Handle fence);

// Kernels that only the checker sees: they cost nothing, whatever their size.
void Read(Handle stream, const void* address, std::size_t bytes);
void Write(Handle stream, void* address, std::size_t bytes);
// A kernel that uses an illegal address. Once it has run, the context abandons its queued work,
// pending callbacks get kIllegalAddress, and so does every later call that needs the context.
void FaultKernel(Handle stream);
// Lets the device's contexts work again, as no real driver does, so that a test can clean up.
void ClearKernelFault(int device);
// Tells the checker that the CPU writes here now.
void HostWrite(void* address, std::size_t bytes);
// These really move bytes.
void Set(Handle stream, void* to, unsigned char value, std::size_t bytes);
void Copy(Handle stream, void* to, const void* from, std::size_t bytes);
// Whether a kernel of the device could use the address.
bool CanReach(int device, const void* address);

// What a page of managed memory has been advised. A device is its ordinal, and the host is -1.
struct Advice {
  bool read_mostly = false;
  std::optional<int> preferred_location = {};
  std::set<int> accessed_by = {};
  bool coarse_grain = false;  // On HIP only.

  friend bool operator==(const Advice&, const Advice&) = default;
};
inline constexpr std::size_t kAdvicePage = 4096;  // Advice is rounded outwards to these.
Advice AdviceAt(const void* address);

// Null if the device is full.
void* AllocateDeviceMemory(std::size_t bytes);
void FreeDeviceMemory(void* base);
Handle CreatePool(int device);
void DestroyPool(Handle pool);
std::size_t PoolMaxSize(Handle pool);

enum class CaptureMode : std::uint8_t { kGlobal, kThreadLocal, kRelaxed };

void BeginCapture(Handle stream, CaptureMode mode = CaptureMode::kGlobal);
// Null if the capture was invalidated.
Handle EndCapture(Handle stream);
std::size_t NodeCount(Handle graph);
Handle Instantiate(Handle graph);
void Update(Handle executable, Handle graph);
void Launch(Handle executable, Handle stream);
void DestroyGraph(Handle graph_or_executable);

}  // namespace sim

#endif  // USMM_TESTS_SIM_SIM_H_
