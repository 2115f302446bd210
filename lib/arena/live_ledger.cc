#include "lib/arena/live_ledger.h"

#include <algorithm>
#include <utility>

namespace usmm::internal {

void LiveLedger::ResetPeak() {
  const std::lock_guard lock(mutex_);
  while (listed_ != nullptr) Reclaim();
  peak_ = ceilings_;
}

void LiveLedger::Raise(Account& account) {
  const std::lock_guard lock(mutex_);
  SetCeiling(account, account.live_);
  while (listed_ != nullptr && ceilings_ > peak_) Reclaim();
  peak_ = std::max(peak(), ceilings_);
  // Half of the room, so that neither this lane nor the next one comes back at once.
  if (const std::size_t spare = (peak_ - ceilings_) / 2; spare > 0) {
    SetCeiling(account, account.ceiling_ + spare);
    List(account);
  }
}

void LiveLedger::Offer(Account& account) {
  const std::lock_guard lock(mutex_);
  List(account);
}

void LiveLedger::Close(Account& account) {
  const std::lock_guard lock(mutex_);
  while (account.listed_) Reclaim();
  SetCeiling(account, 0);
}

void LiveLedger::List(Account& account) {
  if (account.listed_) return;
  account.listed_ = true;
  account.next_ = std::exchange(listed_, &account);
}

void LiveLedger::SetCeiling(Account& account, std::size_t ceiling) {
  ceilings_ += ceiling - account.ceiling_;
  account.ceiling_ = ceiling;
}

void LiveLedger::Reclaim() {
  Account& account = *std::exchange(listed_, listed_->next_);
  account.listed_ = false;
  SetCeiling(account, std::min(account.ceiling_.get(), account.live()));
}

}  // namespace usmm::internal
