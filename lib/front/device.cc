#include "usmm/device.h"

#include <algorithm>
#include <new>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "lib/base/try.h"
#include "lib/front/access.h"
#include "lib/front/locate.h"
#include "lib/front/outside_blocks.h"
#include "lib/front/pool_factory.h"
#include "lib/front/pool_state.h"
#include "lib/front/process.h"

namespace usmm {
namespace {

using internal::Access;
using internal::DeviceState;
using internal::OutsideBlocks;
using internal::Process;

Result<Stream> Wrap(DeviceState& device, Result<internal::DeviceStreams::Handle> handle) {
  USMM_TRY(handle);
  return device.Wrap(*std::move(handle));
}

// On a failure the access that was already granted stays, and repeating the call finishes the job.
Result<void> SetPeerAccess(const Device& user, const Device& owner, bool allowed,
                           bool contexts_too) {
  DeviceState& from = *Access::Unwrap(user).state;
  DeviceState& to = *Access::Unwrap(owner).state;
  if (from.streams().IsSameDevice(to.streams())) return {};
  USMM_ASSIGN(const bool possible, user.CanAccessPeer(owner));
  if (!possible) {
    return Error(ErrorCode::kUnsupported,
                 absl::StrCat(from.info().id, " cannot access the memory of ", to.info().id));
  }
  const internal::Lock lock(to.peer_change_mutex());
  const auto peers = to.peers();
  const auto pools = Process::Get().PoolsOn(to.streams());
  const auto set_pools = [&](bool open) -> Result<void> {
    for (const auto& pool : pools) {
      if (&pool->device() != &to || pool->kind() != Kind::kDevice) continue;
      USMM_TRY(pool->allocator().SetPeerAccess(from.streams().shared_backend(), open));
    }
    to.SetPeer(from.streams(), open);
    return {};
  };
  // Only a new grant takes heap memory, and it can be taken back without.
  try {
    USMM_TRY(set_pools(allowed));
  } catch (const std::bad_alloc&) {
    if (allowed && std::ranges::count(peers, from.streams().shared_from_this()) == 0) {
      (void)set_pools(false);
    }
    throw;
  }
  return contexts_too ? from.backend().peers()->SetAccess(to.backend(), allowed) : Result<void>();
}

}  // namespace

const DeviceInfo& Device::info() const { return open_->state->info(); }

Result<MemoryInfo> Device::QueryMemory() const {
  const DeviceState& state = *open_->state;
  USMM_TRY(state.streams().CheckDriver());
  MemoryInfo memory;
  memory.total_bytes = info().global_mem_size;
  USMM_ASSIGN(memory.free_bytes, state.backend().FreeBytes());
  for (const auto& pool : Process::Get().PoolsOn(state.streams())) {
    if (pool->kind() != Kind::kDevice) continue;
    const PoolStats stats = pool->Stats();
    memory.reclaimable_bytes += stats.cached_bytes + stats.pending_bytes;
  }
  return memory;
}

Result<void> Device::CheckLocalMemory(std::size_t bytes) const {
  if (bytes <= info().local_mem_size) return {};
  Error error(ErrorCode::kOutOfLocalMemory,
              absl::StrCat("out of local memory: the kernel needs ", internal::DescribeBytes(bytes),
                           ", and ", info().id, " allows ",
                           internal::DescribeBytes(info().local_mem_size)));
  error.requested_bytes = bytes;
  error.limit_bytes = info().local_mem_size;
  return error;
}

const Pool& Device::pool(Kind kind) const { return *open_->pools[kind]; }

Result<Pool> Device::CreatePool(Kind kind, const PoolOptions& options) const {
  return internal::CreatePool(open_->state, kind, options);
}

Result<Pool> Device::AdoptPool(NativePool pool) const {
  return internal::AdoptPool(open_->state, pool);
}

Result<Stream> Device::CreateStream() const {
  return Wrap(*open_->state, open_->state->streams().Create());
}

Result<Stream> Device::CreateStream(StreamCallbacks callbacks) const {
  USMM_TRY(open_->state->streams().CheckDriver());
  if (!callbacks.record || !callbacks.is_done) {
    return Error(ErrorCode::kInvalidArgument, "a stream needs the callbacks record and is_done");
  }
  return Wrap(*open_->state, open_->state->streams().FromCallbacks(std::move(callbacks)));
}

Result<Stream> Device::AdoptStream(NativeStream stream) const {
  return Wrap(*open_->state, open_->state->streams().Adopt(stream));
}

const Stream& Device::default_stream() const { return open_->default_stream; }

StreamRef Device::Borrow(NativeStream stream) const {
  internal::DeviceStreams& streams = open_->state->streams();
  return stream == nullptr ? Access::Refer(streams.default_stream(), Access::BorrowedDefault())
                           : Access::Refer(streams.borrowed(), stream);
}

Result<void> Device::Synchronize() const {
  Process::Get().FinishParkedFrees(open_->state->streams());
  USMM_TRY(open_->state->streams().Synchronize());
  Process::Get().Upkeep(&open_->state->streams(), /*idle=*/true);
  return {};
}

Result<bool> Device::CanAccessPeer(const Device& owner) const {
  const DeviceState& from = *open_->state;
  const DeviceState& to = *owner.open_->state;
  USMM_TRY(from.streams().CheckDriver());
  if (from.streams().IsSameDevice(to.streams())) return true;
  Peers* peers = from.backend().peers();
  if (peers == nullptr || from.backend().family() != to.backend().family()) return false;
  return peers->CanAccess(to.backend());
}

Result<void> Device::EnablePeerAccess(const Device& owner) const {
  return SetPeerAccess(*this, owner, /*allowed=*/true, /*contexts_too=*/true);
}

Result<void> Device::DisablePeerAccess(const Device& owner) const {
  return SetPeerAccess(*this, owner, /*allowed=*/false, /*contexts_too=*/true);
}

Result<void> Device::OpenPoolsTo(const Device& reader) const {
  return SetPeerAccess(reader, *this, /*allowed=*/true, /*contexts_too=*/false);
}

Result<void> Device::RegisterHostMemory(void* address, std::size_t bytes) const {
  USMM_TRY(open_->state->streams().CheckDriver());
  USMM_ASSIGN(const internal::Range range,
              internal::CheckSpan(address, bytes, {bytes, 1}, "register"));
  ForeignMemory* driver = open_->state->backend().foreign_memory();
  if (driver == nullptr) {
    return Error(ErrorCode::kUnsupported, absl::StrCat(info().id, " cannot register host memory"));
  }
  const auto is_known = [](internal::Address at) {
    return internal::Locate(at).state != internal::Block::State::kForeign;
  };
  if (is_known(range.begin) || is_known(range.end - 1) ||
      !OutsideBlocks::Get().Add({range, Kind::kHost, open_->state})) {
    return Error(ErrorCode::kInvalidArgument,
                 "the range overlaps memory that is registered or belongs to a pool");
  }
  absl::Cleanup drop = [&] { OutsideBlocks::Get().Drop(range.begin, Kind::kHost); };
  USMM_TRY(driver->Register(address, bytes));
  std::move(drop).Cancel();
  return {};
}

Result<void> Device::UnregisterHostMemory(void* address) const {
  const auto unregister = [&](const internal::OutsideBlock& block) -> Result<void> {
    Backend& backend = block.device->backend();
    return internal::IsGone(backend) ? Result<void>()
                                     : backend.foreign_memory()->Unregister(address);
  };
  USMM_ASSIGN(const bool found,
              OutsideBlocks::Get().Unregister(internal::ToAddress(address), unregister));
  if (found) return {};
  return Error(ErrorCode::kForeignPointer, "the pointer is not the start of registered memory");
}

}  // namespace usmm
