// A mutex that a forked child can use, and the fork handlers behind it.
#ifndef USMM_LIB_BASE_MUTEX_H_
#define USMM_LIB_BASE_MUTEX_H_

#include <mutex>

namespace usmm::internal {

// A fork copies one thread, so a child would inherit locks that no one will release, over data that
// is half changed. The forking thread therefore holds every Mutex that the child may need. Those of
// a GPU device are left out: the child never takes them, and their holder may be stuck in a driver.
class Mutex {
 public:
  explicit Mutex(bool needed_after_fork = true);
  Mutex(const Mutex&) = delete;
  Mutex& operator=(const Mutex&) = delete;
  ~Mutex();

  void lock() { mutex_.lock(); }
  bool try_lock() { return mutex_.try_lock(); }
  void unlock() { mutex_.unlock(); }
  // For a condition variable.
  std::mutex& native() { return mutex_; }

 private:
  friend class ForkHandlers;

  std::mutex mutex_;
  const bool listed_;
  Mutex* prev_ = nullptr;
  Mutex* next_ = nullptr;
};

using Lock = std::lock_guard<Mutex>;

// Each runs while every Mutex is held, and may be null.
struct ForkHooks {
  void (*before)() = nullptr;
  void (*in_parent)() = nullptr;
  void (*in_child)() = nullptr;
};
void AddForkHooks(const ForkHooks& hooks);

}  // namespace usmm::internal

#endif  // USMM_LIB_BASE_MUTEX_H_
