#include "lib/arena/live_ledger.h"

#include <algorithm>
#include <utility>

#include "absl/container/inlined_vector.h"

namespace usmm::internal {
namespace {

// Bounds the work of one call, however many lanes there are.
constexpr std::size_t kSharers = 16;

constexpr std::size_t kLivePerMargin = 16;
constexpr std::chrono::milliseconds kRaceLasts(50);  // After two threads last met at the mutex.

using Clock = std::chrono::steady_clock;

}  // namespace

void LiveLedger::ResetPeak() {
  const std::lock_guard lock(mutex_);
  while (listed_ != nullptr) TakeBackRoom();
  peak_ = ceilings_;
}

std::size_t LiveLedger::CountLive() {
  const std::lock_guard lock(mutex_);
  while (listed_ != nullptr) TakeBackRoom();
  return ceilings_;
}

void LiveLedger::Raise(Account& account) {
  std::unique_lock lock(mutex_, std::try_to_lock);
  const bool contended = !lock;
  if (contended) lock.lock();
  // A lane that only grows gets no margin, so the peak of a ramp is exact even in a race.
  const bool with_margins = IsRacing(contended) && account.listed_;

  SetCeiling(account, account.live_);
  absl::InlinedVector<Account*, kSharers> sharers = {&account};
  while (listed_ != nullptr && (ceilings_ > peak_ || sharers.size() < kSharers)) {
    if (listed_ != &account && sharers.size() < kSharers) sharers.push_back(listed_);
    TakeBackRoom();
  }
  peak_ = std::max(peak(), ceilings_);

  // Equal shares of the room, so that no busy lane comes back soon.
  const std::size_t share = (peak_ - ceilings_) / sharers.size();
  if (share == 0 && !with_margins) return;
  for (Account* sharer : sharers) {
    SetCeiling(*sharer, sharer->ceiling_ + share);
    if (with_margins) sharer->alarm_ += sharer->live() / kLivePerMargin;
    List(*sharer);
  }
}

bool LiveLedger::IsRacing(bool contended) {
  if (!contended && racing_until_ == Clock::time_point()) return false;
  const Clock::time_point now = Clock::now();
  if (contended) racing_until_ = now + kRaceLasts;
  if (now > racing_until_) racing_until_ = {};
  return now <= racing_until_;
}

void LiveLedger::Offer(Account& account) {
  const std::lock_guard lock(mutex_);
  List(account);
}

void LiveLedger::Close(Account& account) {
  const std::lock_guard lock(mutex_);
  while (account.listed_) TakeBackRoom();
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
  account.alarm_ = ceiling;
}

void LiveLedger::TakeBackRoom() {
  Account& account = *std::exchange(listed_, listed_->next_);
  account.listed_ = false;
  SetCeiling(account, account.live());
}

}  // namespace usmm::internal
