#include "lib/diagnostics/guard.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "lib/base/try.h"

namespace usmm::internal {
namespace {

constexpr std::size_t kCanaryBytes = 256;
constexpr std::size_t kPoisonedBytes = 4 * kKiB;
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
    if (point.timeline->source() == Timeline::Source::kGraph || !AwaitAny({point}, deadline))
      return;
  }
}

}  // namespace

Guard::Guard(DeviceStreams& device, std::unique_ptr<Allocator> inner)
    : inner_(std::move(inner)),
      mutex_(device.backend().survives_fork_and_exit()),
      canaries_(device) {
  tally_.allocator = this;
}

// The inner block is one that is usable at once, since the canaries are written outside any order.
Result<void*> Guard::Allocate(const Request& request) {
  const Lock lock(mutex_);
  QuarantineFinished();
  if (request.attempt != Request::Attempt::kFirst) Evict(0, 0);
  USMM_TRY(TakeFinding());

  const std::size_t front = std::max(kCanaryBytes, request.alignment);
  const std::size_t bytes = front + request.bytes + kCanaryBytes;
  USMM_ASSIGN(void* base, inner_->Allocate({bytes, request.alignment, nullptr, request.attempt}));
  const Range allocation = {ToAddress(base), ToAddress(base) + bytes};
  const Range block = {allocation.begin + front, allocation.end - kCanaryBytes};
  if (const Result<void> marked = canaries_.Write({CanaryBefore(block), CanaryAfter(block)});
      !marked) {
    GiveBack(allocation);
    return marked.error();
  }
  blocks_.Add(block, allocation, tally_, request.stream_state());
  return ToPointer(block.begin);
}

Result<void> Guard::Free(Address block, Disposal& disposal) {
  if (disposal.stream != nullptr) {
    USMM_ASSIGN(Point freed_on, disposal.stream->Mark());
    disposal.after.push_back(std::move(freed_on));
  }
  std::unique_ptr<BlockRegistry::Record> record = blocks_.Remove(block);
  if (record == nullptr) return LostRace();
  if (record->stream != nullptr && !disposal.idle) {
    disposal.after.push_back(Now(record->stream->timeline));
  }
  const Freed freed = {record->block, record->allocation};
  blocks_.Bury(std::move(record));

  AwaitBriefly(disposal.after);
  const Lock lock(mutex_);
  unfinished_.Add(disposal.after, freed, freed.block.size());
  QuarantineFinished();
  return TakeFinding();
}

void Guard::QuarantineFinished() {
  Points awaited;
  unfinished_.ListAwaited(awaited);
  Poll(awaited);
  for (auto& batch : unfinished_.Take(AllPassed)) {
    for (Freed& freed : batch.items) {
      Inspect(freed, CanaryBefore(freed.block));
      Inspect(freed, CanaryAfter(freed.block));
      freed.poisoned = canaries_.Write({Poisoned(freed.block)}).ok();
      quarantine_.push_back(freed);
      quarantined_bytes_ += freed.allocation.size();
      // The latest block stays whatever its size.
      Evict(kQuarantineBlocks, kQuarantineBytes + freed.allocation.size());
    }
  }
}

void Guard::Evict(std::size_t blocks, std::size_t bytes) {
  for (; quarantine_.size() > blocks || quarantined_bytes_ > bytes; quarantine_.pop_front()) {
    const Freed& freed = quarantine_.front();
    if (freed.poisoned) Inspect(freed, Poisoned(freed.block));
    quarantined_bytes_ -= freed.allocation.size();
    blocks_.Forget(freed.allocation);
    GiveBack(freed.allocation);
  }
}

void Guard::Inspect(const Freed& freed, Range marks) {
  const Result<std::optional<Address>> damage = canaries_.FindDamage(marks);
  if (!damage || !*damage) return;
  const Address address = **damage;
  const char* fault = freed.block.Contains(address)
                          ? "after it was freed"
                          : (address < freed.block.begin ? "before its start" : "past its end");
  findings_.emplace_back(
      ErrorCode::kCorruption,
      absl::StrFormat("corruption: the block of %d bytes at %#x was written %s, at offset %d",
                      freed.block.size(), freed.block.begin, fault,
                      static_cast<std::ptrdiff_t>(address - freed.block.begin)));
}

Result<void> Guard::TakeFinding() {
  if (findings_.empty()) return {};
  Error finding = std::move(findings_.front());
  findings_.pop_front();
  return finding;
}

// An idle free involves no stream, and so cannot fail.
void Guard::GiveBack(Range allocation) {
  Disposal idle = {nullptr, {}, /*idle=*/true};
  (void)inner_->Free(allocation.begin, idle);
}

Points Guard::Awaited() {
  Points awaited;
  const Lock lock(mutex_);
  unfinished_.ListAwaited(awaited);
  return awaited;
}

Result<std::size_t> Guard::Trim(std::size_t bytes_to_keep, bool may_wait) {
  const Lock lock(mutex_);
  const std::size_t before = inner_->Stats().reserved_bytes;
  QuarantineFinished();
  if (before > bytes_to_keep) Evict(0, 0);
  USMM_TRY(inner_->Trim(bytes_to_keep, may_wait));
  USMM_TRY(TakeFinding());
  return SaturatingSub(before, inner_->Stats().reserved_bytes);
}

PoolStats Guard::Stats() {
  PoolStats stats = inner_->Stats();
  blocks_.CopyFigures(tally_, stats);
  stats.pending_bytes = unfinished_.bytes();
  return stats;
}

Result<void> Guard::ResetPeaks() {
  blocks_.ResetPeak(tally_);
  return inner_->ResetPeaks();
}

void Guard::set_pool(const std::weak_ptr<PoolState>& pool) {
  Allocator::set_pool(pool);
  inner_->set_pool(pool);
}

}  // namespace usmm::internal
