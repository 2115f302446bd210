// How a pool gives memory back: trims, caps, the release threshold and closing.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "lib/base/host_heap.h"
#include "lib/base/try.h"
#include "lib/front/locate.h"
#include "lib/front/pool_state.h"
#include "lib/front/process.h"

namespace usmm::internal {
namespace {

// Memory can wait for several points in turn, and busy threads could supply new ones for ever.
constexpr int kMostTrimRounds = 16;

}  // namespace

Result<std::size_t> PoolState::Trim(std::size_t bytes_to_keep, Clock::time_point deadline,
                                    bool device_is_idle) {
  FinishParkedFrees();
  std::size_t released = 0;
  for (int round = 0; round < kMostTrimRounds; ++round) {
    USMM_ASSIGN(const std::size_t bytes,
                allocator_->Trim(bytes_to_keep, /*may_wait=*/device_is_idle && round == 0));
    released += bytes;
    if (Stats().reserved_bytes <= bytes_to_keep) return released;
    USMM_ASSIGN(const bool passed, AwaitAny(allocator_->Awaited(), deadline));
    if (!passed) break;
  }
  USMM_ASSIGN(const bool releasable, AwaitReleasable(deadline));
  if (!releasable) return released;
  USMM_ASSIGN(const std::size_t bytes, allocator_->Trim(bytes_to_keep, /*may_wait=*/true));
  return released + bytes;
}

Result<bool> PoolState::AwaitReleasable(Clock::time_point deadline) {
  const Allocator::ReleaseNeeds needs = allocator_->release_needs();
  if (needs == Allocator::ReleaseNeeds::kNothing) return false;
  DeviceStreams& device = device_->streams();
  return needs == Allocator::ReleaseNeeds::kIdleDevice ? device.AwaitIdle(kind_, deadline)
                                                       : device.AwaitKnownWork(deadline);
}

Result<void> PoolState::SetMaxSize(std::size_t bytes) {
  USMM_TRY(CheckUsable());
  USMM_TRY(CheckMaxSize(strategy_, bytes));
  if (LimitFor(*device_, kind_, bytes) > ceiling_) bytes = ceiling_;
  const std::size_t limit = LimitFor(*device_, kind_, bytes);
  if (!allocator_->SetLimit(limit)) {
    if (Stats().live_bytes <= limit) USMM_TRY(Trim(limit, Clock::now() + wait_limit_));
    if (!allocator_->SetLimit(limit)) {
      return Error(ErrorCode::kInvalidArgument,
                   absl::StrCat(name(), " cannot be capped at ", DescribeBytes(bytes), " while ",
                                DescribeBytes(allocator_->RoughReservedBytes()), " are in use"));
    }
  }
  max_size_ = bytes;
  return {};
}

Result<void> PoolState::SetReleaseThreshold(std::size_t bytes) {
  USMM_TRY(CheckUsable());
  USMM_TRY(allocator_->SetReleaseThreshold(bytes));
  release_threshold_ = bytes;
  Process::Get().RequestUpkeep(*this);
  Upkeep();
  return {};
}

// A failure here leaves memory cached, and the next upkeep tries again.
void PoolState::Upkeep(bool device_is_idle) {
  if (!needs_upkeep() || IsGone()) return;
  const std::size_t bytes_to_keep =
      closed_ ? 0 : std::min(release_threshold_.load(), allocator_->trim_wanted());
  if (!closed_ && Stats().reserved_bytes <= release_threshold_ &&
      bytes_to_keep == release_threshold_)
    return;
  // This is the last moment at which the caller's context is known to exist, so it is worth a wait.
  const bool last_chance = closed_ && device_->context_may_end() && Stats().live_blocks == 0;
  const Clock::time_point start = last_chance ? device_->ClosingWaitStart() : kNoWait;
  const Clock::time_point deadline = last_chance ? start + wait_limit_ : kNoWait;
  if (!closed_ || !allocator_->IsEmpty()) {
    IfHeapAllows([&] {
      (void)Trim(bytes_to_keep, deadline, device_is_idle && device_->streams().IsAloneFor(kind_));
    });
  }
  if (last_chance && !allocator_->IsEmpty() && !abandoned_.exchange(true)) {
    allocator_->Abandon();
    if (Clock::now() >= deadline) device_->OnClosingWaitRanOut(start);
  }
  if (abandoned_ || (closed_ && allocator_->IsEmpty())) Process::Get().Remove(*this);
}

void PoolState::DropEverything() {
  if (IsGone()) return;
  for (const Block& block : allocator_->List(Allocator::Listing::kLive)) {
    // Another device's pool may have been given the address since the reset.
    if (Locate(block.range.begin).pool == this) (void)Free(block, FreeForm::kIdle, nullptr);
  }
  (void)Trim(0, kNoWait, /*device_is_idle=*/true);
}

void PoolState::Close() {
  if (leaks_ && !IsSet(ProcessFlag::kForked)) leaks_->Report();
  SetHandler(nullptr);
  if (IsGone()) return;
  closed_ = true;
  allocator_->Close();
  Upkeep();
  Process::Get().RequestUpkeep(*this);
}

}  // namespace usmm::internal
