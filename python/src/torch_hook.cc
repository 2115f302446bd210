#include "python/src/torch_hook.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <exception>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include "python/src/adopted_streams.h"
#include "python/src/libtorch.h"
#include "python/src/refusal.h"
#include "usmm/adapter.h"
#include "usmm/usmm.h"

namespace usmm::python {
namespace {

// Of a fixed size, because it may have to say that the host's heap has failed.
using Reason = std::array<char, 1024>;

struct State {
  State();

  AdoptedStreams streams;
  std::atomic<bool> any_refused_free = false;
  std::mutex refused_free_mutex;
  Reason refused_free = {};
};

// Never destroyed, since tensors die during exit.
// NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): it is created as the library loads.
State& state = *new State();

// A forked DataLoader worker may free the tensors and graphs that it inherits.
State::State() {
  const auto lock = [] {
    std::lock(state.streams.mutex(), PrivatePools::Get().mutex(), state.refused_free_mutex);
  };
  const auto unlock = [] {
    state.streams.mutex().unlock();
    PrivatePools::Get().mutex().unlock();
    state.refused_free_mutex.unlock();
  };
  pthread_atfork(lock, unlock, unlock);
}

constinit const LibTorch* torch = nullptr;  // Null when a test calls the hook by itself.

void* CurrentHandle(int device) { return torch->Handle(torch->CurrentStream(device)); }

[[gnu::noinline]] const AdoptedStream* AdoptIfImmortal(int device, void* handle) {
  const bool immortal = handle == nullptr || handle == kLegacyHandle ||
                        (torch != nullptr && CurrentHandle(device) == handle &&
                         !torch->IsExternal(torch->CurrentStream(device)));
  return immortal ? &state.streams.Adopt(device, handle) : nullptr;
}

// Null for an external stream, whose handle it does not touch.
const AdoptedStream* FindAdopted(int device, void* handle) {
  const AdoptedStream* adopted = state.streams.Find(device, handle);
  return adopted != nullptr ? adopted : AdoptIfImmortal(device, handle);
}

[[noreturn, gnu::cold]] void ThrowRefusal(const Error& error) {
  if (!CountsAsOutOfMemory(error)) throw std::runtime_error("usmm: " + error.message);
  if (torch == nullptr) throw BadAlloc(error);
  // Libraries such as Accelerate and Lightning look for these first words.
  torch->ThrowOutOfMemory("CUDA out of memory. usmm: " + error.message);
}

[[gnu::cold]] void KeepRefusedFree(const char* reason) noexcept {
  const std::lock_guard lock(state.refused_free_mutex);
  if (state.any_refused_free.exchange(true)) return;
  std::snprintf(state.refused_free.data(), state.refused_free.size(),
                "usmm: an earlier free failed: %s", reason);
}

[[gnu::cold]] void ThrowRefusedFree() {
  const std::lock_guard lock(state.refused_free_mutex);
  if (!state.any_refused_free) return;
  const std::runtime_error error(state.refused_free.data());
  state.any_refused_free = false;
  throw std::runtime_error(error);
}

[[gnu::cold]] void* RetryOrThrow(const Error& error, std::size_t bytes,
                                 const AdoptedStream* adopted, int device, void* handle) {
  if (error.code == ErrorCode::kDriverGone && adopted != nullptr) {
    state.streams.UseDevice(device);
    const bool was_reset = state.streams.Find(device, handle) != adopted;
    if (was_reset) return usmm_torch_alloc(bytes, device, handle);
  }
  // PyTorch would take null for a tensor's address.
  ThrowRefusal(error);
}

// For a block that is not freed on the home stream, or that may be the first of a capture.
[[gnu::noinline]] void* AllocateInGeneral(std::size_t bytes, const AdoptedStream* adopted,
                                          int device, void* handle) {
  if (PrivatePools::any_waiting()) PrivatePools::Get().Join(device, handle);
  FrameworkPool& pool = adopted != nullptr ? *adopted->pool : state.streams.UseDevice(device);
  const StreamRef stream = adopted != nullptr ? adopted->stream : CudaDevice(device).Borrow(handle);
  const Result<void*> block = pool.Allocate(bytes, stream);
  if (!block) return RetryOrThrow(block.error(), bytes, adopted, device, handle);
  if (state.streams.IsHome(adopted)) return *block;
  try {
    state.streams.FreeLaterBy({pool.serial(), adopted != nullptr ? &adopted->stream : nullptr},
                              *block);
  } catch (...) {
    FrameworkPool::PutBack(*block, stream);
    throw;
  }
  return *block;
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
  const AdoptedStream* adopted = torch->IsExternal(stream)
                                     ? FindAdopted(stream.device, handle)
                                     : &state.streams.Adopt(stream.device, handle);
  if (adopted != nullptr) return RecordUse(tensor.data, adopted->stream).value();
  if (block->pool)
    state.streams.FreeLaterBy({internal::SerialOf(*block->pool), nullptr}, block->base);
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
  thread_local Reason reason;
  try {
    call();
    return nullptr;
  } catch (const std::exception& exception) {
    std::snprintf(reason.data(), reason.size(), "%s", exception.what());
    return reason.data();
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
  if (state.any_refused_free.load(std::memory_order_relaxed)) ThrowRefusedFree();
  if (bytes == 0) return nullptr;
  const AdoptedStream* adopted = FindAdopted(device, stream);
  if (PrivatePools::any_waiting() || !state.streams.IsHome(adopted)) {
    return AllocateInGeneral(bytes, adopted, device, stream);
  }
  const Result<void*> block = adopted->pool->Allocate(bytes, adopted->stream);
  return block ? *block : RetryOrThrow(block.error(), bytes, adopted, device, stream);
}

void usmm_torch_free(void* block) noexcept {
  try {
    const FreeRoute route = state.streams.TakeRouteOf(block);
    const Result<void> freed = internal::FreeInDestructor(block, route.pool_serial, route.stream);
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
    state.streams.UseDevice(device);  // After a reset, the handle may be that of an old stream.
    state.streams.Adopt(device, stream);
  });
}

void usmm_torch_begin_pool(int device, PoolId pool, StreamFilter filter) {
  void* const stream = CurrentHandle(device);
  state.streams.UseDevice(device);
  // usmm makes no device-wide wait while a stream that it knows is capturing.
  FindAdopted(device, stream);
  PrivatePools::Get().Begin(device, pool, stream, std::move(filter));
}

// After a failure, the capture's first request tries again, and can report it.
void usmm_torch_capture_began() noexcept {
  ReasonForFailure([] {
    const TorchStream stream = torch->CurrentStream();
    PrivatePools::Get().Join(stream.device, torch->Handle(stream));
  });
}

// After a failure, the stream's next capture tries again.
void usmm_torch_capture_failed() noexcept {
  ReasonForFailure([] {
    const TorchStream stream = torch->CurrentStream();
    PrivatePools::Get().DropFailed(stream.device, torch->Handle(stream));
  });
}

void usmm_torch_end_pool(int device, PoolId pool) noexcept {
  PrivatePools::Get().End(device, pool);
}

void usmm_torch_release_pool(int device, PoolId pool) noexcept {
  PrivatePools::Get().Release(device, pool);
}

void usmm_torch_empty_cache() {
  for (const int ordinal : state.streams.DevicesInUse()) {
    const Device& device = CudaDevice(ordinal);
    // PyTorch's allocator waits here too. That would break a capture, so usmm refuses during one,
    // but it may not have seen that of an external stream.
    const bool may_wait = torch == nullptr || !torch->IsExternal(torch->CurrentStream(ordinal));
    PrivatePools::Get().ReleaseAfter(ordinal, [&] { return may_wait && device.Synchronize(); });
    static_cast<void>(device.pool(Kind::kDevice).Trim().value());
  }
}
