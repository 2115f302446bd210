#include "lib/base/biased_lock.h"

#include <algorithm>
#include <chrono>
#include <new>
#include <thread>

namespace usmm::internal {
namespace {

// Withdrawing the favour takes microseconds, which a turn of this many entries repays. After such a
// turn the next thread is favoured almost at once. After shorter ones, it has to earn that.
constexpr std::uint16_t kLongTurn = 512;
constexpr std::uint16_t kShortestStreakNeeded = 16;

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

constinit BiasedLock::ThreadSlot BiasedLock::nobody_;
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
  if (last_thread_ != me) {
    const bool was_granted = granted_;
    const std::uint32_t turn = streak_ + (was_granted ? WithdrawFavour() : 0);
    if (turn >= kLongTurn) {
      streak_needed_ = kShortestStreakNeeded;
    } else if (was_granted) {
      streak_needed_ = std::min<std::uint16_t>(4 * streak_needed_, kLongTurn);
    }
  }

  streak_ = last_thread_ == me ? std::min<std::uint16_t>(streak_ + 1, kLongTurn) : 0;
  last_thread_ = me;
  if (streak_ >= streak_needed_ && system::HasProcessBarrier()) FavourThisThread();
}

void BiasedLock::FavourThisThread() {
  ThreadSlot* slot = SlotOf(last_thread_);
  if (slot == nullptr) return;
  if (!listed_) {
    auto* listing = new (std::nothrow) Listing{this, listings_};
    if (listing == nullptr) return;
    while (!listings_.compare_exchange_weak(listing->next, listing)) {
    }
    listed_ = true;
  }
  slot->inside = nullptr;  // A fork may have cut the slot's last thread off halfway in.
  granted_ = true;
  entries_at_grant_ = static_cast<std::uint32_t>(slot->entries.load(std::memory_order_relaxed));
  favoured_.store(slot, std::memory_order_release);
}

std::uint32_t BiasedLock::WithdrawFavour() {
  // A favour that is gone already needs no barrier, once the thread that took it has run its own.
  const bool gone = favoured_.exchange(&nobody_) == &nobody_ && withdrawing_everywhere_ == 0;
  if (!gone && !system::ProcessBarrier()) WithdrawEveryFavour();
  const ThreadSlot& slot = *SlotOf(last_thread_);
  WaitWhile([&] { return slot.inside.load(std::memory_order_acquire) == this; });
  granted_ = false;
  return static_cast<std::uint32_t>(slot.entries.load(std::memory_order_relaxed)) -
         entries_at_grant_;
}

// It leaves the wait for each slot to the next thread that takes that lock.
void BiasedLock::WithdrawEveryFavour() {
  ++withdrawing_everywhere_;
  for (const Listing* listing = listings_; listing != nullptr; listing = listing->next) {
    if (BiasedLock* lock = listing->lock) lock->favoured_ = &nobody_;
  }
  system::SlowProcessBarrier();
  --withdrawing_everywhere_;
}

// A new thread often has the identity of a dead one, and takes over its slot, so the list stays as
// short as the most threads alive at once. Null if a new slot finds no heap.
BiasedLock::ThreadSlot* BiasedLock::SlotOf(const void* thread) {
  static constinit std::atomic<ThreadSlot*> slots = nullptr;
  for (ThreadSlot* slot = slots; slot != nullptr; slot = slot->next) {
    if (slot->thread == thread) return slot;
  }
  ThreadSlot* slot = new (std::nothrow) ThreadSlot{thread, nullptr, 0, slots};
  if (slot == nullptr) return nullptr;
  while (!slots.compare_exchange_weak(slot->next, slot)) {
  }
  return slot;
}

}  // namespace usmm::internal
