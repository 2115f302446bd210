#include "lib/driver/driver_allocator.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "lib/base/host_heap.h"
#include "lib/base/try.h"

namespace usmm::internal {

DriverAllocator::DriverAllocator(DeviceStreams& device, std::unique_ptr<DriverSource> source,
                                 const Options& options)
    : device_(device),
      source_(std::move(source)),
      pool_(source_->pool()),
      options_(options),
      limit_(options.limit),
      mutex_(device.backend().survives_fork_and_exit()) {
  tally_.allocator = this;
  tally_.quick = options.allows_hits && pool_ != nullptr;
}

Result<void*> DriverAllocator::Allocate(const Request& request) {
  Collect();
  if (!Charge(request.bytes)) return Error(ErrorCode::kOutOfMemory, "");
  absl::Cleanup refund = [&] { charged_ -= request.bytes; };
  BlockRegistry::Removed record = blocks_.Prepare(tally_);
  USMM_ASSIGN(const Range allocation,
              Obtain(request.bytes + (request.alignment - options_.alignment), request));
  const Address block = AlignUp(allocation.begin, request.alignment);
  blocks_.Add(std::move(record), {block, block + request.bytes}, allocation,
              request.stream_state());
  NoteAllocation();
  std::move(refund).Cancel();
  return ToPointer(block);
}

// The general path repeats a call that has failed, and explains the error.
void* DriverAllocator::TryAllocate(StreamKey /*key*/, StreamState* stream, std::size_t bytes) {
  if (pool_ == nullptr || stream == nullptr || !IsOwnNativeStream(*stream) ||
      deferred_.bytes() + tally_.parked_bytes > 0 || !Charge(bytes)) {
    return nullptr;
  }
  absl::Cleanup refund = [&] { charged_ -= bytes; };
  BlockRegistry::Removed record = blocks_.Prepare(tally_);
  const Result<void*> base = pool_->Allocate(bytes, stream->native);
  if (!base) return nullptr;
  const Range block = {ToAddress(*base), ToAddress(*base) + bytes};
  blocks_.Add(std::move(record), block, block, stream);
  NoteAllocation();
  std::move(refund).Cancel();
  return *base;
}

void* DriverAllocator::AllocateWithoutGrowing(const Request& request) {
  Collect();
  if (!source_->HasKept(request.bytes + (request.alignment - options_.alignment))) return nullptr;
  const Result<void*> block = Allocate(request);
  return block ? *block : nullptr;
}

// No reference to the pool is held: its charge for the block keeps it alive, and is dropped last.
bool DriverAllocator::TryFree(StreamState& stream, Address block) {
  BlockRegistry& blocks = BlockRegistry::OfDriverStrategy();
  if (!blocks.ever_used() || stream.type != StreamState::Type::kNative ||
      !stream.TakesDriverCalls())
    return false;
  BlockRegistry::Removed removed = blocks.RemoveQuickly(block, stream);
  if (removed.empty()) return false;
  const Record& record = removed.mapped();
  auto& owner = static_cast<DriverAllocator&>(*record.tally->allocator);
  const std::size_t bytes = record.block.size();
  void* base = ToPointer(record.allocation.begin);
  if (!Succeeds([&] { return owner.pool_->Free(base, stream.native); })) {
    blocks.Restore(std::move(removed));
    return false;
  }
  blocks.Recycle(std::move(removed));
  owner.charged_ -= bytes;
  return true;
}

bool DriverAllocator::IsOwnNativeStream(const StreamState& stream) const {
  return stream.type == StreamState::Type::kNative && stream.used && &stream.device == &device_ &&
         stream.TakesDriverCalls();
}

void DriverAllocator::NoteAllocation() {
  if (const std::size_t held = charged_; held > most_since_trim_) most_since_trim_ = held;
}

bool DriverAllocator::Charge(std::size_t bytes) {
  for (std::size_t charged = charged_; charged + bytes <= limit_;) {
    if (charged_.compare_exchange_weak(charged, charged + bytes)) return true;
  }
  return false;
}

bool DriverAllocator::PoolOrders(const ResolvedStream* stream) const {
  return pool_ != nullptr && stream != nullptr && stream->takes_work_now() &&
         device_.IsSameDevice(stream->state->device);
}

// In a capture the vendor's pool would make an allocation that belongs to the graph, under other
// rules than usmm's. So a capture gets memory that is usable at once.
Result<Range> DriverAllocator::Obtain(std::size_t bytes, const Request& request) {
  if (request.attempt != Request::Attempt::kFirst) {
    USMM_TRY(source_->Trim(0, request.attempt == Request::Attempt::kMayWait));
  }
  if (PoolOrders(request.stream)) {
    USMM_ASSIGN(void* base, pool_->Allocate(bytes, request.stream->handle));
    return Range{ToAddress(base), ToAddress(base) + bytes};
  }
  if (request.stream != nullptr && request.stream->state->type == StreamState::Type::kCapture) {
    if (const std::optional<Range> reused = ReuseInCapture(bytes, *request.stream->state)) {
      return *reused;
    }
  }
  return source_->Allocate(bytes, *request.budget);
}

std::optional<Range> DriverAllocator::ReuseInCapture(std::size_t bytes,
                                                     const StreamState& capture) {
  const Lock lock(mutex_);
  const std::optional<Freed> found =
      deferred_.TakeOne([&](const Points& after, const Freed& freed) -> std::size_t {
        const std::size_t size = freed.allocation.size();
        const bool ours = freed.within_capture && after.back().timeline == capture.timeline;
        return ours && bytes <= size && size <= 2 * bytes ? size : 0;
      });
  return found ? std::optional(found->allocation) : std::nullopt;
}

Result<void> DriverAllocator::Free(Address block, Disposal& disposal) {
  using State = BlockRegistry::State;
  // Out of the registry first: the driver may hand the address to another thread at once.
  BlockRegistry::Removed removed =
      blocks_.Remove(block, disposal.parked ? State::kParked : State::kLive);
  if (removed.empty()) return LostRace();
  absl::Cleanup restore = [&] { blocks_.Restore(std::move(removed)); };
  USMM_TRY(Dispose(removed.mapped(), disposal));
  std::move(restore).Cancel();
  if (!disposal.parked) charged_ -= removed.mapped().block.size();
  IfHeapAllows([this] { Collect(); });
  return {};
}

bool DriverAllocator::Park(Address block) {
  const std::size_t bytes = blocks_.Locate(block).range.size();
  if (!blocks_.Park(block)) return false;
  charged_ -= bytes;
  return true;
}

Result<void> DriverAllocator::Dispose(const Record& record, Disposal& disposal) {
  const ResolvedStream* stream = disposal.stream;
  const bool nothing_else = AllPassed(disposal.after);
  if (nothing_else && PoolOrders(stream)) {
    return pool_->Free(ToPointer(record.allocation.begin), stream->handle);
  }
  USMM_TRY(disposal.MarkStream());
  if (AllPassed(disposal.after)) {
    source_->Recycle(record.allocation);
    return {};
  }
  const bool within_capture = nothing_else && options_.kind == Kind::kDevice && stream != nullptr &&
                              stream->state == record.stream.get() &&
                              stream->state->type == StreamState::Type::kCapture;
  const Lock lock(mutex_);
  deferred_.Add(disposal.after, {record.allocation, within_capture}, record.allocation.size());
  return {};
}

Points DriverAllocator::Awaited() {
  Points awaited;
  const Lock lock(mutex_);
  deferred_.ListAwaited(awaited);
  return awaited;
}

void DriverAllocator::Collect() {
  if (deferred_.bytes() == 0) return;
  Poll(Awaited());
  std::unique_lock lock(mutex_);
  const auto batches = deferred_.Take(AllPassed);
  lock.unlock();
  for (const auto& [key, batch] : batches) {
    for (const Freed& freed : batch.items) source_->Recycle(freed.allocation);
  }
}

Result<void> DriverAllocator::Reserve(std::size_t bytes, WaitBudget& budget) {
  if (pool_ == nullptr) return {};
  USMM_ASSIGN(const Range allocation, source_->Allocate(bytes, budget));
  source_->Recycle(allocation);
  return {};
}

Result<std::size_t> DriverAllocator::Trim(std::size_t bytes_to_keep, bool may_wait) {
  const std::size_t before = Stats().reserved_bytes;
  Collect();
  USMM_TRY(source_->Trim(bytes_to_keep, may_wait));
  most_since_trim_ = std::min(most_since_trim_.get(), bytes_to_keep);
  return SaturatingSub(before, Stats().reserved_bytes);
}

bool DriverAllocator::SetLimit(std::size_t bytes) {
  const std::size_t before = limit_.exchange(bytes);
  if (charged_ <= bytes) return true;
  limit_ = before;
  return false;
}

Result<void> DriverAllocator::SetReleaseThreshold(std::size_t bytes) {
  return pool_ != nullptr ? pool_->SetReleaseThreshold(bytes) : Result<void>();
}

Result<void> DriverAllocator::SetPeerAccess(const std::shared_ptr<Backend>& peer, bool allowed) {
  return pool_ != nullptr ? pool_->SetPeerAccess(*peer, allowed) : Result<void>();
}

PoolStats DriverAllocator::Stats() {
  PoolStats stats;
  blocks_.CopyFigures(tally_, stats);
  stats.pending_bytes += deferred_.bytes();
  stats.graph_bytes = deferred_.graph_bytes();
  std::optional<DriverPool::Usage> usage;
  IfHeapAllows([&] {
    if (const Result<DriverPool::Usage> counted = source_->Usage()) usage = *counted;
  });
  if (usage) {
    stats.reserved_bytes = usage->reserved_bytes;
    stats.peak_reserved_bytes = std::max(usage->peak_reserved_bytes, usage->reserved_bytes);
  } else {
    stats.reserved_bytes = std::max(stats.live_bytes + stats.pending_bytes, most_since_trim_.get());
    stats.peak_reserved_bytes = std::max(stats.peak_live_bytes, stats.reserved_bytes);
  }
  return stats;
}

Result<void> DriverAllocator::ResetPeaks() {
  USMM_TRY(source_->ResetPeak());
  blocks_.ResetPeak(tally_);
  return {};
}

bool DriverAllocator::IsEmpty() {
  return charged_ == 0 && tally_.parked_bytes == 0 && deferred_.bytes() == 0 &&
         source_->kept_bytes() == 0;
}

}  // namespace usmm::internal
