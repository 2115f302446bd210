#include "lib/base/blocking_thread.h"

#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <string>
#include <system_error>
#include <thread>
#include <utility>

#include "lib/base/at_load.h"
#include "lib/base/host_heap.h"
#include "lib/base/process_flags.h"
#include "lib/base/thread_probe.h"
#include "lib/base/try.h"
#include "lib/base/weak_list.h"

namespace usmm::internal {

// The thread shares it, so that no destructor has to join a thread that is blocked in the driver.
class BlockingThread::Worker : public std::enable_shared_from_this<Worker> {
 public:
  bool busy() const { return phase_ != Phase::kIdle; }
  // Whether this is a copy in a forked child, which has no thread and may hold a locked mutex.
  bool inherited() const { return forks_ != ForksSoFar(); }

  Result<void> Start(Backend& backend, std::function<Result<void>()> call) {
    const std::lock_guard lock(mutex_);
    if (!has_thread_) {
      try {
        std::thread([self = shared_from_this(), &backend] { self->Serve(backend); }).detach();
      } catch (const std::system_error& error) {
        return Error(ErrorCode::kDriver, std::string("cannot start a thread: ") + error.what());
      }
      has_thread_ = true;
    }
    call_.swap(call);
    phase_ = Phase::kStarting;
    changed_.notify_all();
    return {};
  }

  void AwaitEndOrBlock() {
    using Clock = std::chrono::steady_clock;
    constexpr std::chrono::microseconds kUsualCall(100);
    while (phase_ == Phase::kStarting) std::this_thread::yield();
    for (const auto end = Clock::now() + kUsualCall; busy() && Clock::now() < end;) {
      std::this_thread::yield();
    }
    std::unique_lock lock(mutex_);
    const ThreadProbe thread = thread_;
    lock.unlock();
    thread.AwaitBlocked([this] { return !busy(); });
  }

  void AwaitEnd(std::chrono::steady_clock::duration limit) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, limit, [this] { return !busy(); });
  }

  Result<void> outcome() {
    const std::lock_guard lock(mutex_);
    return outcome_;
  }

 private:
  enum class Phase { kIdle, kStarting, kCalling };

  void Serve(Backend& backend) {
    constexpr std::chrono::milliseconds kIdleLifetime(200);
    // A driver sets a thread up at its first call, which could pass for being blocked.
    IfHeapAllows([&] {
      Streams& streams = backend.streams();
      if (const Result<NativeFence> fence = streams.CreateFence()) streams.DestroyFence(*fence);
    });
    std::unique_lock lock(mutex_);
    thread_ = ThreadProbe::OfThisThread();
    while (changed_.wait_for(lock, kIdleLifetime, [this] { return busy(); })) {
      std::function<Result<void>()> call;
      call.swap(call_);
      lock.unlock();
      phase_ = Phase::kCalling;
      // A backend allocates here only to report a failure.
      Result<void> outcome = TerseFailure(ErrorCode::kDriver);
      IfHeapAllows([&] { outcome = call(); });
      call = nullptr;
      lock.lock();
      outcome_ = std::move(outcome);
      phase_ = Phase::kIdle;
      changed_.notify_all();
    }
    has_thread_ = false;
  }

  const unsigned forks_ = ForksSoFar();
  std::atomic<Phase> phase_ = Phase::kIdle;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool has_thread_ = false;
  ThreadProbe thread_;
  std::function<Result<void>()> call_;  // On its way to the thread.
  Result<void> outcome_;
};

namespace {

WeakList<BlockingThread::Worker>& AllWorkers() {
  static auto& workers = *new WeakList<BlockingThread::Worker>;
  return workers;
}

// Registered after the driver's own exit handler, so it runs first, and lets a call that is just
// ending leave the driver.
void SettleAtExit() {
  IfHeapAllows([] {
    for (const auto& worker : AllWorkers().Living()) {
      if (!worker->inherited() && worker->busy()) worker->AwaitEndOrBlock();
    }
  });
}

}  // namespace

bool BlockingThread::has_worker() const { return worker_ != nullptr && !worker_->inherited(); }

Result<void> BlockingThread::Start(Backend& backend, std::function<Result<void>()> call) {
  if (!has_worker()) {
    static constinit std::atomic<bool> registered = false;
    if (!registered.exchange(true)) (void)std::atexit(SettleAtExit);
    auto worker = std::make_shared<Worker>();
    AllWorkers().Add(worker);
    worker_ = std::move(worker);
  }
  USMM_TRY(worker_->Start(backend, std::move(call)));
  worker_->AwaitEndOrBlock();
  return {};
}

bool BlockingThread::busy() const { return has_worker() && worker_->busy(); }

void BlockingThread::AwaitEndOrBlock() const {
  if (busy()) worker_->AwaitEndOrBlock();
}

void BlockingThread::AwaitEnd(std::chrono::steady_clock::duration limit) const {
  if (busy()) worker_->AwaitEnd(limit);
}

// A fork cuts a call off.
Result<void> BlockingThread::outcome() const {
  return has_worker() ? worker_->outcome() : TerseFailure(ErrorCode::kDriver);
}

USMM_CREATE_AT_LOAD(AllWorkers());

}  // namespace usmm::internal
