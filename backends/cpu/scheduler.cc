#include "backends/cpu/scheduler.h"

#include <algorithm>
#include <chrono>
#include <new>
#include <system_error>
#include <thread>
#include <utility>

#include "lib/base/at_load.h"
#include "lib/base/try.h"

namespace usmm::internal::cpu {
namespace {

constexpr std::chrono::milliseconds kIdleThreadLifetime(200);

// The queue whose work this thread is running, if any.
thread_local const void* t_serving = nullptr;

Error WouldDeadlock() {
  return {ErrorCode::kInvalidArgument, "work on a stream cannot wait for that stream"};
}

}  // namespace

Scheduler& Scheduler::Get() {
  static Scheduler& scheduler = *new Scheduler;
  return scheduler;
}

Scheduler::Scheduler() {
  queues_[nullptr] = std::make_shared<Queue>();
  AddForkHooks({.in_child = [] { Get().DropWorkAfterFork(); }});
}

// The threads are gone, and some were waiting on these condition variables. The work is not
// destroyed, since its destructors might wait for those threads too.
void Scheduler::DropWorkAfterFork() {
  new (&progress_) std::condition_variable;
  for (Queue* queue : std::exchange(served_, {})) {
    new (&queue->wake) std::condition_variable;
    abandoned_.emplace_back().swap(queue->work);
    queue->finished = queue->submitted;
    queue->has_thread = false;
  }
}

Result<std::shared_ptr<Scheduler::Queue>> Scheduler::Find(NativeStream stream) const {
  const auto found = queues_.find(stream);
  if (found != queues_.end()) return found->second;
  return Error(ErrorCode::kInvalidArgument, "the handle is not a live stream of the CPU");
}

Result<NativeStream> Scheduler::Create() {
  auto queue = std::make_shared<Queue>();
  const Lock lock(mutex_);
  queue->id = ++last_id_;
  queues_[queue.get()] = queue;
  return queue.get();
}

void Scheduler::Destroy(NativeStream stream) {
  const Lock lock(mutex_);
  const std::shared_ptr<Queue> queue = std::move(queues_.extract(stream).mapped());
  queue->destroyed = true;
  queue->wake.notify_one();
}

Result<StreamIdentity> Scheduler::Identify(NativeStream stream) {
  const Lock lock(mutex_);
  USMM_ASSIGN(const auto queue, Find(stream));
  using Role = StreamIdentity::Role;
  return StreamIdentity{stream == nullptr ? Role::kDefault : Role::kOrdinary, queue->id};
}

Result<void> Scheduler::Enqueue(NativeStream stream, std::function<void()> work) {
  const Lock lock(mutex_);
  USMM_ASSIGN(const auto queue, Find(stream));
  return Submit(queue, std::move(work));
}

Result<void> Scheduler::RunOrEnqueue(NativeStream stream, std::function<void()> work) {
  const Lock lock(mutex_);
  USMM_ASSIGN(const auto queue, Find(stream));
  if (!queue->work.empty()) return Submit(queue, std::move(work));
  work();
  return {};
}

Result<void> Scheduler::Submit(const std::shared_ptr<Queue>& queue, std::function<void()> work) {
  if (!queue->has_thread) {
    try {
      std::thread([this, queue] { Serve(queue); }).detach();
    } catch (const std::system_error& error) {
      return Error(ErrorCode::kDriver, std::string("cannot start a thread: ") + error.what());
    }
    queue->has_thread = true;
    served_.insert(queue.get());
  }
  queue->work.push_back({last_ticket_ + 1, std::move(work)});
  queue->submitted = ++last_ticket_;
  queue->wake.notify_one();
  return {};
}

void Scheduler::Serve(const std::shared_ptr<Queue>& queue) {
  t_serving = queue.get();
  std::unique_lock lock(mutex_.native());
  const auto awake = [&] { return !queue->work.empty() || queue->destroyed; };
  while (queue->wake.wait_for(lock, kIdleThreadLifetime, awake) && !queue->work.empty()) {
    std::function<void()> run = std::exchange(queue->work.front().run, nullptr);
    lock.unlock();
    std::exchange(run, nullptr)();
    lock.lock();
    queue->finished = queue->work.front().ticket;
    queue->work.pop_front();
    progress_.notify_all();
    if (observer_ == nullptr) continue;
    lock.unlock();
    NotifyObserver();
    lock.lock();
  }
  queue->has_thread = false;
  served_.erase(queue.get());
}

Result<void> Scheduler::Synchronize(NativeStream stream) {
  std::unique_lock lock(mutex_.native());
  USMM_ASSIGN(const auto queue, Find(stream));
  if (t_serving == queue.get()) return WouldDeadlock();
  progress_.wait(lock, [fence = Fence{queue, queue->submitted}] { return fence.done(); });
  lock.unlock();
  NotifyObserver();
  return {};
}

Result<void> Scheduler::SynchronizeAll() {
  if (t_serving != nullptr) return WouldDeadlock();
  std::unique_lock lock(mutex_.native());
  progress_.wait(lock, [this, last = last_ticket()] { return FirstUnfinishedLocked() > last; });
  lock.unlock();
  NotifyObserver();
  return {};
}

Result<void> Scheduler::RecordFence(NativeFence fence, NativeStream stream) {
  const Lock lock(mutex_);
  USMM_ASSIGN(const auto queue, Find(stream));
  *static_cast<Fence*>(fence) = {queue, queue->submitted};
  return {};
}

Result<void> Scheduler::WaitForFence(NativeStream stream, NativeFence fence) {
  const Fence point = *static_cast<Fence*>(fence);
  if (point.done()) return {};
  return Enqueue(stream, [this, point] {
    std::unique_lock lock(mutex_.native());
    progress_.wait(lock, [&] { return point.done(); });
  });
}

Scheduler::Ticket Scheduler::FirstUnfinished() {
  const Lock lock(mutex_);
  return FirstUnfinishedLocked();
}

Scheduler::Ticket Scheduler::FirstUnfinishedLocked() const {
  Ticket first = last_ticket_ + 1;
  for (const Queue* queue : served_) {
    if (!queue->work.empty()) first = std::min(first, queue->work.front().ticket);
  }
  return first;
}

void Scheduler::NotifyObserver() const {
  if (void (*observer)() = observer_) observer();
}

USMM_CREATE_AT_LOAD(Scheduler::Get());

}  // namespace usmm::internal::cpu
