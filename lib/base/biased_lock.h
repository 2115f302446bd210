// A spin lock that costs no atomic instruction while one thread keeps taking it.
//
// A stream is nearly always fed by one thread, and two atomic exchanges would be a quarter of the
// cost of its free and allocate. So after a streak of acquisitions the lock favours that thread,
// which then enters with plain stores: it marks its seat, and checks that it is still favoured.
// Any other thread withdraws the favour, runs a barrier on all threads, and waits for the seat to
// empty. The barrier stands in for the fence that Dekker's protocol needs between mark and check.
//
// If a sandbox takes the barrier away, every lock's favour is withdrawn behind one slow barrier,
// and from then on they are plain spin locks.
//
// A thread may hold one BiasedLock at a time.
#ifndef USMM_LIB_BASE_BIASED_LOCK_H_
#define USMM_LIB_BASE_BIASED_LOCK_H_

#include <atomic>
#include <cstdint>

#include "lib/base/system.h"

namespace usmm::internal {

class BiasedLock {
  // One for each thread, never freed: a thread that lost the favour long ago may still write here.
  struct alignas(64) Seat {
    const void* thread = nullptr;
    std::atomic<const BiasedLock*> inside = nullptr;
    Seat* next = nullptr;
  };

 public:
  // Holds the lock only if this thread is favoured. It makes no call, which keeps a fast path a
  // leaf.
  class FavouriteGuard {
   public:
    explicit FavouriteGuard(BiasedLock& lock) : seat_(lock.EnterAsFavourite()) {}
    FavouriteGuard(const FavouriteGuard&) = delete;
    FavouriteGuard& operator=(const FavouriteGuard&) = delete;
    ~FavouriteGuard() {
      if (seat_ != nullptr) seat_->inside.store(nullptr, std::memory_order_release);
    }

    explicit operator bool() const { return seat_ != nullptr; }

   private:
    Seat* seat_;
  };

  class Guard {
   public:
    explicit Guard(BiasedLock& lock) : lock_(lock), favourite_(lock) {
      if (!favourite_) lock.lock();
    }
    ~Guard() {
      if (!favourite_) lock_.unlock();
    }

   private:
    BiasedLock& lock_;
    const FavouriteGuard favourite_;
  };

  ~BiasedLock();

  // The unbiased way in. A thread may hold many locks this way.
  void lock();
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  Seat* EnterAsFavourite() {
    Seat* seat = favoured_.load(std::memory_order_acquire);
    if (seat->thread != system::ThisThread()) return nullptr;
    seat->inside.store(this, std::memory_order_release);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (favoured_.load(std::memory_order_relaxed) == seat) return seat;
    seat->inside.store(nullptr, std::memory_order_release);
    return nullptr;
  }

  // A lock that has had a favourite. Never freed, as the list is read with no lock.
  struct Listing {
    std::atomic<BiasedLock*> lock;
    Listing* next;
  };

  void FavourThisThread();
  void WithdrawFavour();
  static void WithdrawEveryFavour();
  static Seat* SeatOf(const void* thread);

  static Seat nobody_;
  static std::atomic<Listing*> listings_;
  static std::atomic<int> withdrawing_everywhere_;  // How many threads are.

  std::atomic<Seat*> favoured_ = &nobody_;
  std::atomic<bool> held_ = false;

  // Guarded by held_.
  bool listed_ = false;
  bool granted_ = false;  // Whether last_thread_ was favoured, and so may be inside.
  std::uint16_t streak_ = 0;
  std::uint16_t streak_needed_ = 64;
  const void* last_thread_ = nullptr;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_BASE_BIASED_LOCK_H_
