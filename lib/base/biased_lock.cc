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
constinit std::atomic<BiasedLock::Seat*> BiasedLock::seats_ = nullptr;
constinit std::atomic<bool> BiasedLock::all_seats_closed_ = false;

void BiasedLock::lock() {
  while (held_.exchange(true, std::memory_order_acquire)) {
    WaitWhile([&] { return held_.load(std::memory_order_relaxed); });
  }
  const void* me = system::ThisThread();
  const Seat* favoured = favoured_.load(std::memory_order_relaxed);
  if (favoured->thread == me) return;
  if (favoured != &nobody_) WithdrawFavour(*favoured);

  streak_ = last_thread_ == me ? streak_ + 1 : 0;
  last_thread_ = me;
  if (streak_ >= streak_needed_ && system::HasProcessBarrier()) {
    Seat* seat = SeatOfThisThread();
    // Asked again, since CloseAllSeats may have missed a new seat.
    if (!system::HasProcessBarrier()) return;
    seat->inside = nullptr;  // A fork may have cut the seat's last thread off halfway in.
    favoured_.store(seat, std::memory_order_release);
  }
}

void BiasedLock::WithdrawFavour(const Seat& seat) {
  favoured_.store(&nobody_);
  if (!all_seats_closed_ && !system::ProcessBarrier()) CloseAllSeats();
  WaitWhile([&] { return seat.inside.load(std::memory_order_acquire) == this; });
  streak_needed_ = static_cast<std::uint16_t>(std::min(streak_needed_ * 4, kLongestStreakNeeded));
}

// After the barrier, a thread that still found its seat open has its mark in plain view.
void BiasedLock::CloseAllSeats() {
  for (Seat* seat = seats_; seat != nullptr; seat = seat->next) seat->self = nullptr;
  system::SlowProcessBarrier();
  all_seats_closed_ = true;
}

// A new thread often has the identity of a dead one, and takes over its seat, so the list stays as
// short as the most threads alive at once.
BiasedLock::Seat* BiasedLock::SeatOfThisThread() {
  for (Seat* seat = seats_; seat != nullptr; seat = seat->next) {
    if (seat->thread == system::ThisThread()) return seat;
  }
  Seat* seat = new (std::nothrow) Seat{system::ThisThread(), nullptr, seats_};
  if (seat == nullptr) return &nobody_;
  while (!seats_.compare_exchange_weak(seat->next, seat)) {
  }
  return seat;
}

}  // namespace usmm::internal
