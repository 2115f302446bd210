#include "lib/diagnostics/guard.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "lib/base/format.h"
#include "lib/base/host_heap.h"
#include "lib/base/try.h"

namespace usmm::internal {
namespace {

constexpr std::size_t kCanaryBytes = 256;
constexpr std::size_t kPoisonedBytes = Canaries::kLongestRange;
constexpr std::size_t kQuarantineBlocks = 4096;
constexpr std::size_t kQuarantineBytes = 64 * kMiB;

// How long a free waits for its work, so that the call at fault is the one that reports.
constexpr std::chrono::milliseconds kPatience(50);

Range CanaryBefore(Range block) { return {block.begin - kCanaryBytes, block.begin}; }
Range CanaryAfter(Range block) { return {block.end, block.end + kCanaryBytes}; }
Range Poisoned(Range block) {
  return {block.begin, std::min(block.end, block.begin + kPoisonedBytes)};
}

void AwaitBriefly(const Points& points) {
  const Clock::time_point deadline = Clock::now() + kPatience;
  for (const Point& point : points) {
    if (point.timeline->source() == Timeline::Source::kGraph) return;
    if (const Result<bool> passed = AwaitAll({point}, deadline); !passed || !*passed) return;
  }
}

}  // namespace

GuardAllocator::GuardAllocator(DeviceStreams& device, std::unique_ptr<Allocator> inner)
    : inner_(std::move(inner)),
      mutex_(device.backend().survives_fork_and_exit()),
      canaries_(device) {
  tally_.allocator = this;
}

// The inner block is one that is usable at once, since the canaries are written outside any order.
Result<void*> GuardAllocator::Allocate(const Request& request) {
  const Lock lock(mutex_);
  QuarantineFinished();
  if (request.attempt != Request::Attempt::kFirst) Evict(0, 0);
  USMM_TRY(TakeFinding());

  const std::size_t front = std::max(kCanaryBytes, request.alignment);
  const std::size_t bytes = front + request.bytes + kCanaryBytes;
  BlockRegistry::Removed record = blocks_.Prepare(tally_);
  USMM_ASSIGN(void* base, inner_->Allocate({bytes, request.alignment, nullptr, request.budget,
                                            request.attempt}));
  const Range allocation = {ToAddress(base), ToAddress(base) + bytes};
  const Range block = {allocation.begin + front, allocation.end - kCanaryBytes};
  absl::Cleanup give_back = [&] { GiveBack(allocation); };
  USMM_TRY(canaries_.Write({CanaryBefore(block), CanaryAfter(block)}));
  std::move(give_back).Cancel();
  blocks_.Add(std::move(record), block, allocation, request.stream_state());
  return ToPointer(block.begin);
}

Result<void> GuardAllocator::Free(Address block, Disposal& disposal) {
  using State = BlockRegistry::State;
  USMM_TRY(disposal.MarkStream());
  if (!disposal.parked) AwaitBriefly(disposal.after);

  const Lock lock(mutex_);
  BlockRegistry::Removed removed =
      blocks_.Remove(block, disposal.parked ? State::kParked : State::kLive);
  if (removed.empty()) return LostRace();
  {
    const absl::Cleanup restore = [&] { blocks_.Restore(std::move(removed)); };
    BlockRegistry::Record& record = removed.mapped();
    unfinished_.Add(disposal.after, {record.block, record.allocation}, record.block.size());
    record.state = State::kQuarantined;
    record.stream = nullptr;
    record.notes = nullptr;
  }
  // No caller hears of a parked block's free, so a finding waits for the next call.
  Result<void> finding;
  IfHeapAllows([&] {
    QuarantineFinished();
    if (!disposal.parked) finding = TakeFinding();
  });
  return finding;
}

void GuardAllocator::QuarantineFinished() {
  Points awaited;
  unfinished_.ListAwaited(awaited);
  Poll(awaited);
  unfinished_.Drain(AllPassed, [&](Freed freed, const Points&) {
    // The latest block stays whatever its size.
    Evict(kQuarantineBlocks - 1, kQuarantineBytes);
    Inspect(freed, CanaryBefore(freed.block));
    Inspect(freed, CanaryAfter(freed.block));
    freed.poisoned = canaries_.Write({Poisoned(freed.block)}).ok();
    quarantine_.push_back(freed);
    quarantined_bytes_ += freed.allocation.size();
    return freed.block.size();
  });
}

void GuardAllocator::Evict(std::size_t blocks, std::size_t bytes) {
  for (; quarantine_.size() > blocks || quarantined_bytes_ > bytes; quarantine_.pop_front()) {
    const Freed& freed = quarantine_.front();
    if (freed.poisoned) Inspect(freed, Poisoned(freed.block));
    quarantined_bytes_ -= freed.allocation.size();
    blocks_.Remove(freed.block.begin, BlockRegistry::State::kQuarantined);
    GiveBack(freed.allocation);
  }
}

void GuardAllocator::Inspect(const Freed& freed, Range marks) {
  const Result<std::optional<Address>> damage = canaries_.FindDamage(marks);
  if (!damage || !*damage) return;
  const Address address = **damage;
  const char* fault = freed.block.Contains(address)
                          ? "after it was freed"
                          : (address < freed.block.begin ? "before its start" : "past its end");
  findings_.emplace_back(
      ErrorCode::kCorruption,
      Format("corruption: the block of %d bytes at %#x was written %s, at offset %d",
             freed.block.size(), freed.block.begin, fault,
             static_cast<std::ptrdiff_t>(address - freed.block.begin)));
}

Result<void> GuardAllocator::TakeFinding() {
  if (findings_.empty()) return {};
  Result<void> finding = findings_.front();
  findings_.pop_front();
  return finding;
}

// A free that waits for nothing needs neither the heap nor a stream, and so cannot fail.
void GuardAllocator::GiveBack(Range allocation) {
  Disposal idle;
  (void)inner_->Free(allocation.begin, idle);
}

Points GuardAllocator::Awaited() {
  Points awaited;
  const Lock lock(mutex_);
  unfinished_.ListAwaited(awaited);
  return awaited;
}

Result<std::size_t> GuardAllocator::Trim(std::size_t bytes_to_keep, bool may_wait) {
  const Lock lock(mutex_);
  const std::size_t before = inner_->Stats().reserved_bytes;
  QuarantineFinished();
  if (before > bytes_to_keep) Evict(0, 0);
  USMM_TRY(inner_->Trim(bytes_to_keep, may_wait));
  USMM_TRY(TakeFinding());
  return SaturatingSub(before, inner_->Stats().reserved_bytes);
}

PoolStats GuardAllocator::Stats() {
  PoolStats stats = inner_->Stats();
  stats.pending_bytes = unfinished_.bytes();
  stats.graph_bytes = unfinished_.graph_bytes();
  blocks_.CopyFigures(tally_, stats);
  return stats;
}

Result<void> GuardAllocator::ResetPeaks() {
  blocks_.ResetPeak(tally_);
  return inner_->ResetPeaks();
}

void GuardAllocator::set_owner(const std::weak_ptr<void>& owner) {
  Allocator::set_owner(owner);
  inner_->set_owner(owner);
}

}  // namespace usmm::internal
