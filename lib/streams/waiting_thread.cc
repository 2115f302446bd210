#include "lib/streams/waiting_thread.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#include "lib/base/at_load.h"
#include "lib/base/detours.h"
#include "lib/base/host_heap.h"
#include "lib/base/thread_probe.h"
#include "lib/base/weak_list.h"

namespace usmm::internal {
namespace {

constexpr std::chrono::milliseconds kIdleThreadLifetime(200);

// Makes one wait at a time. The thread shares it, so that no destructor has to join a thread that
// is blocked in the driver.
class Waiter : public std::enable_shared_from_this<Waiter> {
 public:
  bool busy() const { return phase_ != Phase::kIdle; }
  // Whether this is a copy in a forked child, which has no thread and may hold a locked mutex.
  bool inherited() const { return forks_ != ForksSoFar(); }

  // Only when it is not busy.
  Result<void> Start(std::shared_ptr<Backend> backend, Fences::Fence number) {
    const std::lock_guard lock(mutex_);
    if (!has_thread_) {
      try {
        std::thread([self = shared_from_this()] { self->Serve(); }).detach();
      } catch (const std::system_error& error) {
        return Error(ErrorCode::kDriver, std::string("cannot start a thread: ") + error.what());
      }
      has_thread_ = true;
    }
    backend_ = std::move(backend);
    started_ = number;
    phase_ = Phase::kStarting;
    wake_.notify_one();
    return {};
  }

  // Returns once the wait has ended, or is blocked inside the driver. A driver looks for captures
  // as the wait begins, so from here on the caller may safely begin one.
  void AwaitEndOrBlock() {
    constexpr std::chrono::microseconds kUsualWait(100);
    while (phase_ == Phase::kStarting) std::this_thread::yield();
    for (const auto end = Clock::now() + kUsualWait; busy() && Clock::now() < end;) {
      std::this_thread::yield();
    }
    std::unique_lock lock(mutex_);
    const ThreadProbe thread = thread_;
    lock.unlock();
    thread.AwaitBlocked([this] { return !busy(); });
  }

  // A wait that succeeds proves the earlier fences too.
  Result<bool> IsDone(Fences::Fence number) {
    const std::lock_guard lock(mutex_);
    if (number <= succeeded_ || busy()) return number <= succeeded_;
    return failure_ ? Error(ErrorCode::kDriver, "a wait for the device failed") : failure_.error();
  }

 private:
  enum class Phase { kIdle, kStarting, kWaiting };

  void Serve() {
    std::unique_lock lock(mutex_);
    thread_ = ThreadProbe::OfThisThread();
    bool warm = false;
    while (wake_.wait_for(lock, kIdleThreadLifetime, [this] { return busy(); })) {
      std::shared_ptr<Backend> backend = std::move(backend_);
      lock.unlock();
      Result<void> waited;
      const bool answered = IfHeapAllows([&] {
        if (!std::exchange(warm, true)) WarmUp(backend->streams());
        phase_ = Phase::kWaiting;
        waited = backend->streams().SynchronizeAll();
      });
      backend.reset();
      lock.lock();
      if (answered && waited) succeeded_ = started_;
      failure_ = std::move(waited);
      phase_ = Phase::kIdle;
    }
    has_thread_ = false;
  }

  // A driver sets a thread up at its first call, which could pass for being blocked in the wait.
  static void WarmUp(Streams& streams) {
    if (const Result<NativeFence> fence = streams.CreateFence()) streams.DestroyFence(*fence);
  }

  const unsigned forks_ = ForksSoFar();
  std::atomic<Phase> phase_ = Phase::kIdle;

  std::mutex mutex_;
  std::condition_variable wake_;
  bool has_thread_ = false;
  ThreadProbe thread_;
  std::shared_ptr<Backend> backend_;  // On its way to the thread.
  Fences::Fence started_ = 0;
  Fences::Fence succeeded_ = 0;
  Result<void> failure_;
};

WeakList<Waiter>& AllWaiters() {
  static auto& waiters = *new WeakList<Waiter>;
  return waiters;
}

// Registered after the driver's own exit handler, so it runs first, and lets a wait that is just
// ending leave the driver.
void SettleAtExit() {
  IfHeapAllows([] {
    for (const std::shared_ptr<Waiter>& waiter : AllWaiters().Living()) {
      if (!waiter->inherited() && waiter->busy()) waiter->AwaitEndOrBlock();
    }
  });
}

class ThreadFences final : public Fences {
 public:
  explicit ThreadFences(std::shared_ptr<Backend> backend) : backend_(std::move(backend)) {}

  Timeline::Source source() const override { return Timeline::Source::kDevice; }

  bool CanRecord() override { return !HasWaiter() || !waiter_->busy(); }

  Result<Fence> Record(NativeStream, std::optional<Fence>) override {
    if (!HasWaiter()) {
      static constinit std::atomic<bool> registered = false;
      if (!registered.exchange(true)) (void)std::atexit(SettleAtExit);
      auto waiter = std::make_shared<Waiter>();
      AllWaiters().Add(waiter);
      waiter_ = std::move(waiter);
    }
    USMM_TRY(waiter_->Start(backend_, ++recorded_));
    waiter_->AwaitEndOrBlock();
    return recorded_;
  }

  Result<bool> IsDone(Fence fence) override {
    if (HasWaiter()) return waiter_->IsDone(fence);
    return Error(ErrorCode::kDriver, "a fork has cut off a wait for the device");
  }

  void Release(Fence) override {}

  void OnDeviceIdle() override {
    if (!CanRecord()) waiter_->AwaitEndOrBlock();
  }

 private:
  bool HasWaiter() const { return waiter_ != nullptr && !waiter_->inherited(); }

  const std::shared_ptr<Backend> backend_;
  std::shared_ptr<Waiter> waiter_;
  Fence recorded_ = 0;
};

}  // namespace

std::unique_ptr<Fences> WaitingThreadFences(std::shared_ptr<Backend> backend) {
  return std::make_unique<ThreadFences>(std::move(backend));
}

USMM_CREATE_AT_LOAD(AllWaiters());

}  // namespace usmm::internal
