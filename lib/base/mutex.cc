#include "lib/base/mutex.h"

#include <pthread.h>

#include <chrono>
#include <thread>
#include <vector>

#include "lib/base/at_load.h"

namespace usmm::internal {

class ForkHandlers {
 public:
  static ForkHandlers& Get() {
    static ForkHandlers& handlers = *new ForkHandlers;
    return handlers;
  }

  void Add(Mutex* mutex) {
    const std::lock_guard lock(list_mutex_);
    Link(mutex);
  }
  void Remove(Mutex* mutex) {
    const std::lock_guard lock(list_mutex_);
    Unlink(mutex);
  }
  void Add(const ForkHooks& hooks) {
    const std::lock_guard lock(list_mutex_);
    hooks_.push_back(hooks);
  }

 private:
  ForkHandlers() {
    pthread_atfork([] { Get().Before(); }, [] { Get().After(&ForkHooks::in_parent); },
                   [] { Get().After(&ForkHooks::in_child); });
  }

  // The list is in no lock order. If a holder does not let go, it may be waiting for a mutex taken
  // here: so give them all back, and take the stubborn one first in the next round.
  void Before() {
    for (;;) {
      list_mutex_.lock();
      Mutex* stubborn = first_;
      while (stubborn != nullptr && TryForAMoment(stubborn->mutex_)) stubborn = stubborn->next_;
      if (stubborn == nullptr) return Run(&ForkHooks::before);
      UnlockUpTo(stubborn);
      Unlink(stubborn);
      Link(stubborn);
      list_mutex_.unlock();
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }

  void After(void (*ForkHooks::*hook)()) {
    Run(hook);
    UnlockUpTo(nullptr);
    list_mutex_.unlock();
  }

  static bool TryForAMoment(std::mutex& mutex) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(2);
    while (!mutex.try_lock()) {
      if (std::chrono::steady_clock::now() > deadline) return false;
      std::this_thread::yield();
    }
    return true;
  }

  void UnlockUpTo(const Mutex* end) USMM_UNCHECKED_LOCKING {
    for (Mutex* mutex = first_; mutex != end; mutex = mutex->next_) mutex->unlock();
  }

  void Run(void (*ForkHooks::*hook)()) {
    for (const ForkHooks& hooks : hooks_) {
      if (hooks.*hook != nullptr) (hooks.*hook)();
    }
  }

  void Link(Mutex* mutex) {
    mutex->prev_ = nullptr;
    mutex->next_ = first_;
    if (first_ != nullptr) first_->prev_ = mutex;
    first_ = mutex;
  }

  void Unlink(Mutex* mutex) {
    (mutex->prev_ != nullptr ? mutex->prev_->next_ : first_) = mutex->next_;
    if (mutex->next_ != nullptr) mutex->next_->prev_ = mutex->prev_;
  }

  std::mutex list_mutex_;
  Mutex* first_ = nullptr;
  std::vector<ForkHooks> hooks_;
};

Mutex::Mutex(bool needed_after_fork) : listed_(needed_after_fork) {
  if (listed_) ForkHandlers::Get().Add(this);
}

Mutex::~Mutex() {
  if (listed_) ForkHandlers::Get().Remove(this);
}

void AddForkHooks(const ForkHooks& hooks) { ForkHandlers::Get().Add(hooks); }

USMM_CREATE_AT_LOAD(ForkHandlers::Get());

}  // namespace usmm::internal
