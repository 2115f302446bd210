#include "usmm/pool.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "lib/base/try.h"
#include "lib/front/access.h"
#include "lib/front/hits.h"
#include "lib/front/pool_state.h"
#include "usmm/memory.h"
#include "usmm/transfer.h"

namespace usmm {
namespace {

using internal::Access;
using internal::PoolState;

constexpr std::size_t kDefaultRowAlignment = 512;
// How long a trim waits for work that is about to finish.
constexpr std::chrono::milliseconds kTrimPatience(5);

[[gnu::noinline]] Result<void*> AllocateOutOfLine(PoolState& pool, std::size_t bytes,
                                                  std::size_t alignment, StreamRef stream) {
  if (void* block = internal::TryAllocate(pool, bytes, alignment, stream)) return block;
  return pool.Allocate(bytes, alignment, &stream);
}

Result<std::size_t> Multiply(const PoolState& pool, std::size_t count, std::size_t size,
                             std::size_t alignment, const StreamRef* stream) {
  Result<std::size_t> bytes =
      internal::CheckProduct(pool.device().info(), pool.kind(), count, size);
  return bytes ? bytes : pool.Refuse(bytes.error(), alignment, stream);
}

Result<PitchedBlock> AllocateRows(PoolState& pool, Extent2D extent, std::size_t alignment,
                                  const StreamRef* stream) {
  if (const Result<void> valid = internal::CheckAlignment(alignment); !valid) {
    return pool.Refuse(valid.error(), alignment, stream);
  }
  if (alignment == 0) alignment = kDefaultRowAlignment;
  // A width that would wrap when rounded is far above any limit as it is.
  const std::size_t pitch = std::max(extent.width, internal::AlignUp(extent.width, alignment));
  USMM_ASSIGN(const std::size_t bytes, Multiply(pool, extent.height, pitch, alignment, stream));
  USMM_ASSIGN(void* base, pool.Allocate(bytes, alignment, stream));
  return PitchedBlock{base, pitch};
}

Result<void> FillWithZeros(void* block, std::size_t bytes, StreamRef stream) {
  const char zero = 0;
  return Fill(block, bytes, &zero, 1, stream);
}

// On a stream of its own, so that it waits for no other work and joins no capture.
Result<void> ZeroAtOnce(const PoolState& pool, void* block, std::size_t bytes) {
  USMM_ASSIGN(auto handle, pool.device().streams().Create());
  const Stream stream = Access::Wrap(std::move(handle));
  USMM_TRY(FillWithZeros(block, bytes, stream));
  return pool.device().backend().streams().Synchronize(stream.native());
}

}  // namespace

[[gnu::flatten]] Result<void*> Pool::AllocateAsync(std::size_t bytes, StreamRef stream,
                                                   std::size_t alignment) const {
  if (void* block = internal::TryAllocateBiased(*state_, bytes, alignment, stream)) [[likely]] {
    return block;
  }
  return AllocateOutOfLine(*state_, bytes, alignment, stream);
}

void* Pool::TryAllocateAsync(std::size_t bytes, StreamRef stream) const {
  return internal::TryAllocate(*state_, bytes, 0, stream);
}

Result<void*> Pool::Allocate(std::size_t bytes, std::size_t alignment) const {
  void* block = state_->MayHit(bytes, alignment, nullptr)
                    ? state_->TryAllocate(internal::kNoStream, nullptr, bytes)
                    : nullptr;
  if (block == nullptr) {
    USMM_ASSIGN(block, state_->Allocate(bytes, alignment, nullptr));
  }
  state_->device().streams().NotePlainBlock(internal::ToAddress(block));
  return block;
}

Result<void*> Pool::AllocateArray(std::size_t count, std::size_t size,
                                  std::size_t alignment) const {
  USMM_ASSIGN(const std::size_t bytes, Multiply(*state_, count, size, alignment, nullptr));
  return Allocate(bytes, alignment);
}

Result<void*> Pool::AllocateArrayAsync(std::size_t count, std::size_t size, StreamRef stream,
                                       std::size_t alignment) const {
  USMM_ASSIGN(const std::size_t bytes, Multiply(*state_, count, size, alignment, &stream));
  return AllocateAsync(bytes, stream, alignment);
}

Result<void*> Pool::AllocateZeroed(std::size_t bytes, std::size_t alignment) const {
  USMM_ASSIGN(void* block, Allocate(bytes, alignment));
  absl::Cleanup undo = [&] { (void)Free(block); };
  USMM_TRY(ZeroAtOnce(*state_, block, bytes));
  std::move(undo).Cancel();
  return block;
}

// The CPU may use host and shared blocks at once, so their zeros cannot wait for the stream. In a
// graph they also have to be written anew at every launch.
Result<void*> Pool::AllocateZeroedAsync(std::size_t bytes, StreamRef stream,
                                        std::size_t alignment) const {
  USMM_ASSIGN(void* block, AllocateAsync(bytes, stream, alignment));
  bool on_stream = true;
  // The stream may be what is failing, and a plain free needs nothing of it.
  absl::Cleanup undo = [&] {
    if (!on_stream || !FreeAsync(block, stream)) (void)Free(block);
  };
  USMM_ASSIGN(const internal::ResolvedStream resolved, Access::Resolve(stream));
  on_stream =
      kind() == Kind::kDevice || resolved.state->type == internal::StreamState::Type::kCapture;
  USMM_TRY(on_stream ? FillWithZeros(block, bytes, stream) : ZeroAtOnce(*state_, block, bytes));
  std::move(undo).Cancel();
  return block;
}

Result<PitchedBlock> Pool::AllocatePitched(Extent2D extent, std::size_t alignment) const {
  return AllocateRows(*state_, extent, alignment, nullptr);
}

Result<PitchedBlock> Pool::AllocatePitchedAsync(Extent2D extent, StreamRef stream,
                                                std::size_t alignment) const {
  return AllocateRows(*state_, extent, alignment, &stream);
}

Result<std::size_t> Pool::Trim(std::size_t bytes_to_keep) const {
  USMM_TRY(state_->CheckUsable());
  return state_->Trim(bytes_to_keep, internal::Clock::now() + kTrimPatience);
}

Result<std::size_t> Pool::TrimInBackground(std::size_t bytes_to_keep) const {
  USMM_TRY(state_->CheckUsable());
  return state_->allocator().Trim(bytes_to_keep, /*may_wait=*/false);
}

Result<void> Pool::SetMaxSize(std::size_t bytes) const { return state_->SetMaxSize(bytes); }

Result<void> Pool::SetReleaseThreshold(std::size_t bytes) const {
  return state_->SetReleaseThreshold(bytes);
}

void Pool::SetOutOfMemoryHandler(OutOfMemoryHandler handler) const {
  state_->SetHandler(std::move(handler));
}

Result<void> Pool::ResetPeaks() const {
  USMM_TRY(state_->CheckUsable());
  return state_->allocator().ResetPeaks();
}

PoolStats Pool::stats() const { return state_->Stats(); }
Kind Pool::kind() const { return state_->kind(); }
Strategy Pool::strategy() const { return state_->strategy(); }
bool Pool::guarded() const { return state_->guarded(); }
const DeviceInfo& Pool::device_info() const { return state_->device().info(); }
std::size_t Pool::max_alloc_size() const { return device_info().max_alloc_size[kind()]; }
std::size_t Pool::max_size() const { return state_->max_size(); }
std::size_t Pool::release_threshold() const { return state_->release_threshold(); }
NativePool Pool::native() const { return state_->allocator().native(); }

}  // namespace usmm
