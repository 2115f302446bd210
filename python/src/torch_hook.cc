// PyTorch's own streams are never destroyed, so they are adopted: a free on one records no fence,
// and record_stream covers its work up to the free, as PyTorch defines it. An external stream may
// be gone by the time that its tensor dies. Its handle is therefore never used at a free, and such
// a block is freed with Free, which is safe whatever stream still uses it.
#include "python/src/torch_hook.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "python/src/libtorch.h"
#include "python/src/refusal.h"
#include "usmm/adapter.h"
#include "usmm/usmm.h"

namespace usmm::python {
namespace {

void* const kLegacyHandle = reinterpret_cast<void*>(1);
void* const kPerThreadHandle = reinterpret_cast<void*>(2);

// An adopted stream, and the pool that it allocates from.
struct Lane {
  int device;
  void* handle;
  Pool pool;
  Stream stream;
};

// Never destroyed, since tensors die during exit.
struct State {
  std::mutex mutex;                             // Never held across a call to usmm.
  std::map<std::pair<int, void*>, Lane> lanes;  // Only grows, so a Lane never moves.
  std::set<int> devices;
  // The lane to free a block on, or null for Free. Blocks of the home lane are left out, so a
  // program with one stream looks nothing up.
  absl::flat_hash_map<const void*, const Lane*> away;
  std::string refused_free;
};

State& TheState() {
  static State& state = []() -> State& {
    // A forked DataLoader worker may free the tensors that it inherits.
    static State& created = *new State();
    const auto unlock = [] { created.mutex.unlock(); };
    pthread_atfork([] { created.mutex.lock(); }, unlock, unlock);
    return created;
  }();
  return state;
}

// These keep the mutex off the usual path.
constinit std::atomic<const Lane*> last_lane = nullptr;
constinit std::atomic<const Lane*> home_lane = nullptr;  // The first.
constinit std::atomic<bool> any_away = false;
constinit std::atomic<bool> any_refused_free = false;

constinit const LibTorch* torch = nullptr;  // Null when a benchmark calls the hook by itself.

const Lane* Adopted(int device, void* handle) {
  State& state = TheState();
  const std::lock_guard lock(state.mutex);
  const auto known = state.lanes.find({device, handle});
  return known != state.lanes.end() ? &known->second : nullptr;
}

const Lane& Adopt(int ordinal, void* handle) {
  if (const Lane* known = Adopted(ordinal, handle)) return *known;
  const Device& device = CudaDevice(ordinal);
  const Lane lane = {ordinal, handle, device.pool(Kind::kDevice), *device.AdoptStream(handle)};
  State& state = TheState();
  const std::lock_guard lock(state.mutex);
  state.devices.insert(ordinal);
  const Lane& kept = state.lanes.try_emplace({ordinal, handle}, lane).first->second;
  if (home_lane == nullptr) home_lane = &kept;
  return kept;
}

bool IsCurrentAndImmortal(int device, void* handle) {
  if (torch == nullptr) return false;
  const TorchStream current = torch->CurrentStream(device);
  return torch->Handle(current) == handle && !torch->IsExternal(current);
}

[[gnu::noinline]] const Lane* FindLaneSlowly(int device, void* handle) {
  const Lane* lane = Adopted(device, handle);
  if (lane == nullptr) {
    const bool is_default = handle == nullptr || handle == kLegacyHandle;
    if (!is_default && !IsCurrentAndImmortal(device, handle)) return nullptr;
    lane = &Adopt(device, handle);
  }
  last_lane.store(lane, std::memory_order_release);
  return lane;
}

// Null for an external stream, whose handle it does not touch.
const Lane* FindLane(int device, void* handle) {
  const Lane* lane = last_lane.load(std::memory_order_acquire);
  if (lane != nullptr && lane->handle == handle && lane->device == device) [[likely]] {
    return lane;
  }
  return FindLaneSlowly(device, handle);
}

[[gnu::noinline]] Result<void*> AllocateExternally(std::size_t bytes, int ordinal, void* handle) {
  const Device& device = CudaDevice(ordinal);
  {
    State& state = TheState();
    const std::lock_guard lock(state.mutex);
    state.devices.insert(ordinal);
  }
  return device.pool(Kind::kDevice).AllocateAsync(bytes, device.Borrow(handle));
}

[[gnu::noinline]] void FreeLaterOn(const Lane* lane, const void* block) {
  State& state = TheState();
  const std::lock_guard lock(state.mutex);
  state.away[block] = lane;
  any_away.store(true, std::memory_order_relaxed);
}

// Whatever set `any_away` for a block happens before that block's free.
const Lane* TakeLaneOf(const void* block) {
  const Lane* const home = home_lane.load(std::memory_order_acquire);
  if (!any_away.load(std::memory_order_relaxed)) return home;
  State& state = TheState();
  const std::lock_guard lock(state.mutex);
  const auto entry = state.away.extract(block);
  any_away.store(!state.away.empty(), std::memory_order_relaxed);
  return entry ? entry.mapped() : home;
}

std::set<int> DevicesInUse() {
  State& state = TheState();
  const std::lock_guard lock(state.mutex);
  return state.devices;
}

[[noreturn, gnu::cold]] void ThrowRefusal(const Error& error) {
  if (!CountsAsOutOfMemory(error)) throw std::runtime_error("usmm: " + error.message);
  if (torch == nullptr) throw BadAlloc(error);
  // Libraries such as Accelerate and Lightning look for these first words.
  torch->ThrowOutOfMemory("CUDA out of memory. usmm: " + error.message);
}

[[gnu::cold]] void KeepRefusedFree(const char* reason) {
  State& state = TheState();
  const std::lock_guard lock(state.mutex);
  if (!any_refused_free.exchange(true)) state.refused_free = reason;
}

[[gnu::cold]] void ThrowRefusedFree() {
  State& state = TheState();
  const std::lock_guard lock(state.mutex);
  if (!any_refused_free.exchange(false)) return;
  throw std::runtime_error("usmm: an earlier free failed: " + state.refused_free);
}

// PyTorch's versions of these five put every block in a table of their own, which takes longer than
// all that usmm does.
DataPtr Allocate(void* /*allocator*/, std::size_t bytes) {
  const TorchStream stream = torch->CurrentStream();
  void* const block = usmm_torch_alloc(bytes, stream.device, torch->Handle(stream));
  return {block, {block, usmm_torch_free}, kCudaDeviceType, stream.device};
}

void* RawAlloc(void* allocator, std::size_t bytes) {
  return Allocate(allocator, bytes).context.release();
}

void* RawAllocWithStream(void* /*allocator*/, std::size_t bytes, void* stream) {
  return usmm_torch_alloc(bytes, torch->CurrentDevice(), stream);
}

void RawDelete(void* /*allocator*/, void* block) { usmm_torch_free(block); }

Deleter RawDeleter(void* /*allocator*/) { return usmm_torch_free; }

// With cudnn.benchmark, every new convolution asks this. PyTorch's version only throws.
void CacheInfo(void* /*allocator*/, DeviceIndex ordinal, std::size_t* largest_block) {
  const Device& device = CudaDevice(ordinal);
  const Pool& pool = device.pool(Kind::kDevice);
  const MemoryInfo memory = *device.QueryMemory();
  std::size_t room = memory.free_bytes + memory.reclaimable_bytes;
  if (const std::size_t cap = pool.max_size(); cap != 0) {
    room = std::min(room, cap - std::min(cap, pool.stats().live_bytes));
  }
  *largest_block = std::max(*largest_block, room);
}

// PyTorch's version passes on the handle alone, which for a default stream names no device.
void RecordStream(void* /*allocator*/, const DataPtr& tensor, TorchStream stream) {
  const std::optional<PointerInfo> block = QueryPointer(tensor.data);
  if (!block) return;  // An empty tensor, or one over memory that is not usmm's.
  void* const handle = torch->Handle(stream);
  const Lane* lane =
      torch->IsExternal(stream) ? FindLane(stream.device, handle) : &Adopt(stream.device, handle);
  if (lane != nullptr) return RecordUse(tensor.data, lane->stream).value();
  FreeLaterOn(nullptr, block->base);
}

// PyTorch's versions of these two serve only memory from cudaMalloc, not mapped pages.
void EnablePeerAccess(void* /*allocator*/, DeviceIndex device, DeviceIndex owner) {
  CudaDevice(device).EnablePeerAccess(CudaDevice(owner)).value();
}

int MemcpyAsync(void* /*allocator*/, void* to, int to_device, const void* from, int from_device,
                std::size_t bytes, void* stream, bool peer_access) {
  constexpr int kDeviceToDevice = 3;
  if (peer_access || to_device == from_device) {
    return torch->cuda_memcpy_async(to, from, bytes, kDeviceToDevice, stream);
  }
  return torch->cuda_memcpy_peer_async(to, to_device, from, from_device, bytes, stream);
}

// For the calls that Python makes through ctypes, which no exception may leave.
template <typename Call>
const char* ReasonForFailure(const Call& call) noexcept {
  thread_local std::string reason;
  try {
    call();
    return nullptr;
  } catch (const std::exception& exception) {
    reason = exception.what();
    return reason.c_str();
  }
}

}  // namespace
}  // namespace usmm::python

using namespace usmm;
using namespace usmm::python;

const char* usmm_torch_bind() noexcept {
  return ReasonForFailure([] {
    if (torch != nullptr) return;
    // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): ReasonForFailure handles it.
    torch = new LibTorch({Allocate, RawAlloc, RawAllocWithStream, RawDelete, RawDeleter, CacheInfo,
                          RecordStream, EnablePeerAccess, MemcpyAsync});
  });
}

void usmm_torch_complete_allocator() noexcept { torch->Subclass(); }

void* usmm_torch_alloc(std::size_t bytes, int device, void* stream) {
  if (any_refused_free.load(std::memory_order_relaxed)) ThrowRefusedFree();
  if (bytes == 0) return nullptr;
  const Lane* lane = FindLane(device, stream);
  const Result<void*> block = lane != nullptr ? lane->pool.AllocateAsync(bytes, lane->stream)
                                              : AllocateExternally(bytes, device, stream);
  // PyTorch would take null for a tensor's address.
  if (!block) ThrowRefusal(block.error());
  if (lane == nullptr || lane != home_lane.load(std::memory_order_relaxed))
    FreeLaterOn(lane, *block);
  return *block;
}

void usmm_torch_free(void* block) noexcept {
  try {
    const Lane* lane = TakeLaneOf(block);
    const Result<void> freed = lane != nullptr ? FreeAsync(block, lane->stream) : Free(block);
    if (!freed && freed.code() != ErrorCode::kDriverGone) freed.value();
  } catch (const std::exception& exception) {
    KeepRefusedFree(exception.what());
  }
}

const char* usmm_torch_adopt_stream(int device, void* stream) noexcept {
  return ReasonForFailure([&] {
    if (stream == kPerThreadHandle) {
      throw std::invalid_argument("the per-thread stream ends with its thread");
    }
    Adopt(device, stream);
  });
}

// usmm makes no device-wide wait while a stream that it knows is capturing.
void usmm_torch_begin_capture(int device) {
  FindLane(device, torch->Handle(torch->CurrentStream(device)));
}

void usmm_torch_empty_cache() {
  for (const int ordinal : DevicesInUse()) {
    // PyTorch's allocator waits here too. That would break a capture, so usmm refuses during one,
    // but it cannot see those of an external stream.
    if (torch == nullptr || !torch->IsExternal(torch->CurrentStream(ordinal))) {
      static_cast<void>(CudaDevice(ordinal).Synchronize());
    }
    static_cast<void>(CudaDevice(ordinal).pool(Kind::kDevice).Trim().value());
  }
}
