// The driver that CUDA and HIP have in common. The vendor libraries translate their arguments and
// call this. Every function here runs inside Enter, and refuses by throwing.
#ifndef USMM_TESTS_SIM_MODEL_DRIVER_H_
#define USMM_TESTS_SIM_MODEL_DRIVER_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "tests/sim/sim.h"

namespace sim::model {

// Called once, by the vendor library as it loads.
void Install(Driver driver);

// Makes one driver call: counts it, applies injected failures, and runs `body` under the lock.
Status Enter(Call call, absl::FunctionRef<void()> body);
// Ends the call with `status`.
[[noreturn]] void Refuse(Status status);
inline void Require(bool condition, Status otherwise = Status::kInvalidValue) {
  if (!condition) Refuse(otherwise);
}
// Makes the call return `status`, and goes on. For outcomes too common to pay for an exception.
void Report(Status status);
void Fault(const std::string& message);

// Devices and contexts.
void Init();
int DeviceCount();
const DeviceConfig& ConfigOf(int device);
std::size_t FreeBytes(int device);
Handle RetainPrimary(int device);
bool IsPrimaryActive(int device);
void ReleasePrimary(int device);
void ResetPrimary(int device);
Handle NewContext(int device);
Handle NewGreenContext(int device);
void DeleteContext(Handle context);
void PushContext(Handle context);
Handle PopContext();
void SetContext(Handle context);
Handle GetContext();
void SetDevice(int device);  // HIP's way, which creates no context until one is needed.
int CurrentDevice();
int DeviceOfContext(Handle context);
// Of the current context, if `context` is null.
std::uint64_t IdOfContext(Handle context);
void WaitForContext();
void RecordContext(Handle context, Handle event);
bool CanAccessPeer(int device, int owner);
void SetPeerAccess(int owner, bool allowed);

// Streams and events.
struct StreamInfo {
  std::uint64_t id;
  int device;
  Handle context;
  bool green;
};
Handle NewStream(bool blocking);
void DeleteStream(Handle stream);
// ROCm's way, which first waits for the stream's work.
void FinishAndDeleteStream(Handle stream);
StreamInfo DescribeStream(Handle stream);
void QueryStream(Handle stream);
void WaitForStream(Handle stream);
// The function is told of a kernel that has faulted.
void LaunchHostFunction(Handle stream, std::function<void(Status)> function);
Handle NewEvent();
void DeleteEvent(Handle event);
void RecordEvent(Handle event, Handle stream);
void QueryEvent(Handle event);
void WaitForEvent(Handle event);
void StreamWaitEvent(Handle stream, Handle event);

// Graphs.
struct CaptureInfo {
  int status = 0;  // None, active or invalidated, as both vendors number them.
  std::uint64_t id = 0;
  Handle graph = nullptr;
};
CaptureInfo DescribeCapture(Handle stream);
CaptureMode ExchangeCaptureMode(CaptureMode mode);
void StartCapture(Handle stream, CaptureMode mode);
Handle FinishCapture(Handle stream);
// Refuses, and invalidates the capture, if the stream is capturing.
void ForbidCapturing(Handle stream);
// The same, if it is the legacy stream and would synchronise with one that is.
void ForbidImplicitCapture(Handle stream);
std::size_t CountNodes(Handle graph);
Handle CloneGraph(Handle graph);
void UpdateGraph(Handle executable, Handle graph);
void LaunchGraph(Handle executable, Handle stream);
void DeleteGraph(Handle graph);
Handle NewUserObject(std::function<void()> destroy, unsigned references);
void ReleaseUserObject(Handle object, unsigned references);
void GraphRetainUserObject(Handle graph, Handle object, unsigned references, bool move);

// Memory. Allocations report kOutOfMemory and return null.
enum class Memory : std::uint8_t { kDevice, kPinned, kManaged };
struct AllocationInfo {
  Memory memory;
  int device;
  Handle context;
  void* base;
  std::size_t size;
  std::uint64_t id;  // Of a plain allocation. It never repeats.
};
void* Allocate(Memory memory, std::size_t bytes);
void Free(void* base, bool pinned);
void RegisterHost(void* address, std::size_t bytes);
void UnregisterHost(void* address);
std::optional<AllocationInfo> Describe(const void* address);
void ExportMemory(const void* address, void* handle);
void* ImportMemory(const void* handle);
void CloseMemory(void* base);

// Page mapping.
inline constexpr std::size_t kGranularity = std::size_t{2} << 20;
void* Reserve(std::size_t bytes, std::size_t alignment);
void Unreserve(void* address, std::size_t bytes);
Handle NewPage(int device, std::size_t bytes);
void ReleasePage(Handle page);
void Map(void* address, std::size_t bytes, std::size_t offset, Handle page);
void Unmap(void* address, std::size_t bytes);
void SetAccess(void* address, std::size_t bytes, int device, bool allowed);

// Stream-ordered pools. Attributes have the numbers that both vendors use.
bool HasPools(int device);
Handle NewPool(int device, std::size_t max_size);
Handle DefaultPool(int device);
void DeletePool(Handle pool);
void SetPoolAttribute(Handle pool, int attribute, const void* value);
void GetPoolAttribute(Handle pool, int attribute, void* value);
void SetPoolAccess(Handle pool, int device, bool allowed);
void TrimPool(Handle pool, std::size_t bytes_to_keep);
void* PoolAllocate(Handle pool, std::size_t bytes, Handle stream);
void PoolFree(void* block, Handle stream);

// Transfers.
struct Rows {
  const void* base = nullptr;
  std::size_t pitch = 0;
};
inline constexpr std::size_t kMaxPitch = INT32_MAX;
void CopyRows(Handle stream, Rows to, Rows from, std::size_t width, std::size_t height);
// `width` counts elements.
void SetRows(Handle stream, Rows to, std::uint32_t value, std::size_t value_size, std::size_t width,
             std::size_t height);
// `device` is -1 for the host.
void Prefetch(Handle stream, const void* address, std::size_t bytes, int device);
void Advise(const void* address, std::size_t bytes, int advice, int device);

}  // namespace sim::model

#endif  // USMM_TESTS_SIM_MODEL_DRIVER_H_
