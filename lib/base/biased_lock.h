// A spin lock that costs no atomic instruction while one thread keeps taking it.
//
// A stream is nearly always fed by one thread, and two atomic exchanges would be a quarter of the
// cost of its free and allocate. So after a streak of acquisitions the lock favours that thread,
// which then enters with plain stores: it marks its slot, and checks that it is still favoured.
// Any other thread withdraws the favour, runs a barrier on all threads, and waits for the slot to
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

#include "lib/base/checks.h"
#include "lib/base/system.h"

namespace usmm::internal {

class USMM_LOCKABLE BiasedLock {
  // One for each thread, never freed: a thread that lost the favour long ago may still write here.
  struct alignas(64) ThreadSlot {
    const void* thread = nullptr;
    std::atomic<const BiasedLock*> inside = nullptr;
    std::atomic<std::uint64_t> entries = 0;  // Biased ones, into any lock.
    ThreadSlot* next = nullptr;
  };

 public:
  // Holds the lock only if this thread is favoured. It makes no call, which keeps a fast path a
  // leaf.
  class BiasedGuard {
   public:
    explicit BiasedGuard(BiasedLock& lock) : slot_(lock.EnterBiased()) {}
    BiasedGuard(const BiasedGuard&) = delete;
    BiasedGuard& operator=(const BiasedGuard&) = delete;
    ~BiasedGuard() {
      if (slot_ != nullptr) slot_->inside.store(nullptr, std::memory_order_release);
    }

    explicit operator bool() const { return slot_ != nullptr; }

   private:
    ThreadSlot* slot_;
  };

  class USMM_SCOPED_LOCK Guard {
   public:
    explicit Guard(BiasedLock& lock) USMM_ACQUIRE(lock) USMM_UNCHECKED_LOCKING : lock_(lock),
                                                                                 favourite_(lock) {
      if (!favourite_) lock.lock();
    }
    ~Guard() USMM_RELEASE() USMM_UNCHECKED_LOCKING {
      if (!favourite_) lock_.unlock();
    }

   private:
    BiasedLock& lock_;
    const BiasedGuard favourite_;
  };

  ~BiasedLock();

  // The unbiased way in. A thread may hold many locks this way.
  void lock() USMM_ACQUIRE();
  void unlock() USMM_RELEASE() { held_.store(false, std::memory_order_release); }
  // For a BiasedGuard that has succeeded, which clang cannot follow.
  void AssumeHeld() const USMM_ASSERT_HELD() {}

 private:
  ThreadSlot* EnterBiased() {
    ThreadSlot* slot = favoured_.load(std::memory_order_acquire);
    if (slot->thread != system::ThisThread()) [[unlikely]] {
      return nullptr;
    }
    slot->inside.store(this, std::memory_order_release);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    slot->entries.store(slot->entries.load(std::memory_order_relaxed) + 1,
                        std::memory_order_relaxed);
    if (favoured_.load(std::memory_order_relaxed) == slot) [[likely]] {
      return slot;
    }
    slot->inside.store(nullptr, std::memory_order_release);
    return nullptr;
  }

  // A lock that has had a favourite. Never freed, as the list is read with no lock.
  struct Listing {
    std::atomic<BiasedLock*> lock;
    Listing* next;
  };

  void FavourThisThread();
  // Returns how often the favoured thread has entered a lock since the grant.
  std::uint32_t WithdrawFavour();
  static void WithdrawEveryFavour();
  static ThreadSlot* SlotOf(const void* thread);

  static ThreadSlot nobody_;
  static std::atomic<Listing*> listings_;
  static std::atomic<int> withdrawing_everywhere_;  // How many threads are.

  std::atomic<ThreadSlot*> favoured_ = &nobody_;
  std::atomic<bool> held_ = false;

  // Guarded by held_.
  bool listed_ = false;
  bool granted_ = false;  // Whether last_thread_ was favoured, and so may be inside.
  std::uint16_t streak_ = 0;
  std::uint16_t streak_needed_ = 64;
  std::uint32_t entries_at_grant_ = 0;  // The low bits of the favoured slot's count.
  const void* last_thread_ = nullptr;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_BASE_BIASED_LOCK_H_
