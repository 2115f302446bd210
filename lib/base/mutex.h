// A mutex that a forked child can use, and the fork handlers behind it.
#ifndef USMM_LIB_BASE_MUTEX_H_
#define USMM_LIB_BASE_MUTEX_H_

#include <mutex>

#include "lib/base/checks.h"

namespace usmm::internal {

// A fork copies one thread, so a child would inherit locks that no one will release, over data that
// is half changed. The forking thread therefore holds every Mutex that the child may need. Those of
// a GPU device are left out: the child never takes them, and their holder may be stuck in a driver.
class USMM_LOCKABLE Mutex {
 public:
  explicit Mutex(bool needed_after_fork = true);
  Mutex(const Mutex&) = delete;
  Mutex& operator=(const Mutex&) = delete;
  ~Mutex();

  void lock() USMM_ACQUIRE() { mutex_.lock(); }
  bool try_lock() USMM_TRY_ACQUIRE(true) { return mutex_.try_lock(); }
  void unlock() USMM_RELEASE() { mutex_.unlock(); }
  // Tells clang what it cannot see, such as that a lambda is called with the mutex held.
  void AssumeHeld() const USMM_ASSERT_HELD() {}
  // For a condition variable.
  std::mutex& native() { return mutex_; }

 private:
  friend class ForkHandlers;

  std::mutex mutex_;
  const bool listed_;
  Mutex* prev_ = nullptr;
  Mutex* next_ = nullptr;
};

// As std::lock_guard, which clang cannot check in every standard library.
class USMM_SCOPED_LOCK Lock {
 public:
  explicit Lock(Mutex& mutex) USMM_ACQUIRE(mutex) : mutex_(mutex) { mutex.lock(); }
  Lock(Mutex& mutex, std::adopt_lock_t) USMM_REQUIRES(mutex) : mutex_(mutex) {}
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  ~Lock() USMM_RELEASE() { mutex_.unlock(); }

 private:
  Mutex& mutex_;
};

// Each runs while every Mutex is held, and may be null.
struct ForkHooks {
  void (*before)() = nullptr;
  void (*in_parent)() = nullptr;
  void (*in_child)() = nullptr;
};
void AddForkHooks(const ForkHooks& hooks);

}  // namespace usmm::internal

#endif  // USMM_LIB_BASE_MUTEX_H_
