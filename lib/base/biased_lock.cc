#include "lib/base/biased_lock.h"

#include <algorithm>
#include <chrono>
#include <new>
#include <thread>

namespace usmm::internal {
namespace {

// The barrier takes microseconds, so threads that take turns must earn the favour over many calls.
constexpr int kLongestStreakNeeded = 16384;

// Spins at first, since holders leave within nanoseconds unless they were preempted.
template <typename Condition>
void WaitWhile(Condition condition) {
  constexpr int kSpins = 256;
  constexpr int kYields = 64;
  for (int round = 0; condition(); round = std::min(round + 1, kSpins + kYields)) {
    if (round < kSpins) {
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    } else if (round < kSpins + kYields) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
}

}  // namespace

constinit BiasedLock::Seat BiasedLock::nobody_;
constinit std::atomic<BiasedLock::Listing*> BiasedLock::listings_ = nullptr;
constinit std::atomic<int> BiasedLock::withdrawing_everywhere_ = 0;

BiasedLock::~BiasedLock() {
  if (!listed_) return;
  Listing* listing = listings_;
  while (listing->lock != this) listing = listing->next;
  listing->lock = nullptr;
  WaitWhile([] { return withdrawing_everywhere_ > 0; });
}

void BiasedLock::lock() {
  while (held_.exchange(true, std::memory_order_acquire)) {
    WaitWhile([&] { return held_.load(std::memory_order_relaxed); });
  }
  const void* me = system::ThisThread();
  if (granted_ && last_thread_ == me) return;
  if (granted_) WithdrawFavour();

  streak_ = last_thread_ == me ? streak_ + 1 : 0;
  last_thread_ = me;
  if (streak_ >= streak_needed_ && system::HasProcessBarrier()) FavourThisThread();
}

void BiasedLock::FavourThisThread() {
  Seat* seat = SeatOf(last_thread_);
  if (seat == nullptr) return;
  if (!listed_) {
    auto* listing = new (std::nothrow) Listing{this, listings_};
    if (listing == nullptr) return;
    while (!listings_.compare_exchange_weak(listing->next, listing)) {
    }
    listed_ = true;
  }
  seat->inside = nullptr;  // A fork may have cut the seat's last thread off halfway in.
  granted_ = true;
  favoured_.store(seat, std::memory_order_release);
}

void BiasedLock::WithdrawFavour() {
  // A favour that is gone already needs no barrier, once the thread that took it has run its own.
  const bool gone = favoured_.exchange(&nobody_) == &nobody_ && withdrawing_everywhere_ == 0;
  if (!gone && !system::ProcessBarrier()) WithdrawEveryFavour();
  const Seat& seat = *SeatOf(last_thread_);
  WaitWhile([&] { return seat.inside.load(std::memory_order_acquire) == this; });
  granted_ = false;
  streak_needed_ = static_cast<std::uint16_t>(std::min(streak_needed_ * 4, kLongestStreakNeeded));
}

// It leaves the wait for each seat to the next thread that takes that lock.
void BiasedLock::WithdrawEveryFavour() {
  ++withdrawing_everywhere_;
  for (const Listing* listing = listings_; listing != nullptr; listing = listing->next) {
    if (BiasedLock* lock = listing->lock) lock->favoured_ = &nobody_;
  }
  system::SlowProcessBarrier();
  --withdrawing_everywhere_;
}

// A new thread often has the identity of a dead one, and takes over its seat, so the list stays as
// short as the most threads alive at once. Null if a new seat finds no heap.
BiasedLock::Seat* BiasedLock::SeatOf(const void* thread) {
  static constinit std::atomic<Seat*> seats = nullptr;
  for (Seat* seat = seats; seat != nullptr; seat = seat->next) {
    if (seat->thread == thread) return seat;
  }
  Seat* seat = new (std::nothrow) Seat{thread, nullptr, seats};
  if (seat == nullptr) return nullptr;
  while (!seats.compare_exchange_weak(seat->next, seat)) {
  }
  return seat;
}

}  // namespace usmm::internal
