#include "backends/cpu/scheduler.h"

#include <algorithm>
#include <chrono>
#include <iterator>
#include <new>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "lib/base/at_load.h"
#include "lib/base/try.h"

namespace usmm::internal::cpu {
namespace {

constexpr std::chrono::milliseconds kIdleThreadLifetime(200);

// The queue whose work this thread is running, if any.
thread_local const void* t_serving = nullptr;
// The ticket of that work.
thread_local Scheduler::Ticket t_running = 0;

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
  queues_[nullptr]->id = ++last_id_;
  AddForkHooks({.in_child = [] { Get().DropWorkAfterFork(); }});
}

// The threads are gone, and some were waiting on these condition variables. The work is not
// destroyed, since its destructors might wait for those threads too.
void Scheduler::DropWorkAfterFork() {
  new (&progress_) std::condition_variable;
  for (Queue* queue : served_) {
    new (&queue->wake) std::condition_variable;
    abandoned_.splice(abandoned_.end(), queue->work);
    queue->finished = queue->submitted.load();
    queue->has_thread = false;
  }
  served_.clear();
  t_serving = nullptr;
  t_running = 0;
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

std::optional<std::uint64_t> Scheduler::IdIfUndiverted(NativeStream stream) {
  const Lock lock(mutex_);
  const auto found = queues_.find(stream);
  if (stream == nullptr || found == queues_.end()) return std::nullopt;
  return found->second->id;
}

Result<void> Scheduler::Enqueue(NativeStream stream, std::function<void()> work) {
  const Lock lock(mutex_);
  USMM_ASSIGN(const auto queue, Find(stream));
  return Submit(queue, work);
}

Result<void> Scheduler::RunOrEnqueue(NativeStream stream, std::function<void()> work) {
  const Lock lock(mutex_);
  USMM_ASSIGN(const auto queue, Find(stream));
  if (!queue->work.empty()) return Submit(queue, work);
  work();
  return {};
}

Result<void> Scheduler::Submit(const std::shared_ptr<Queue>& queue, std::function<void()>& work) {
  if (!queue->has_thread) USMM_TRY(StartThread(queue));
  queue->work.emplace_back().run.swap(work);
  queue->work.back().ticket = queue->submitted = ++last_ticket_;
  queue->wake.notify_one();
  return {};
}

Result<void> Scheduler::StartThread(const std::shared_ptr<Queue>& queue) {
  served_.insert(queue.get());
  absl::Cleanup undo = [&] { served_.erase(queue.get()); };
  try {
    std::thread([this, queue] { Serve(queue); }).detach();
  } catch (const std::system_error& error) {
    return Error(ErrorCode::kDriver, std::string("cannot start a thread: ") + error.what());
  }
  std::move(undo).Cancel();
  queue->has_thread = true;
  return {};
}

void Scheduler::Serve(const std::shared_ptr<Queue>& queue) {
  t_serving = queue.get();
  std::unique_lock lock(mutex_.native());
  const auto awake = [&] { return !queue->work.empty() || queue->destroyed; };
  while (queue->wake.wait_for(lock, kIdleThreadLifetime, awake) && !queue->work.empty()) {
    std::function<void()> run = std::exchange(queue->work.front().run, nullptr);
    t_running = queue->work.front().ticket;
    lock.unlock();
    std::exchange(run, nullptr)();
    if (t_serving == nullptr) return;  // The work forked, and this is the child.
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
  // The destructors of thread-locals may still call usmm.
  t_serving = nullptr;
  t_running = 0;
}

Result<void> Scheduler::Synchronize(NativeStream stream) {
  std::unique_lock lock(mutex_.native());
  USMM_ASSIGN(const auto queue, Find(stream));
  if (t_serving == queue.get()) return WouldDeadlock();
  progress_.wait(lock, [&, last = queue->submitted.load()] { return queue->finished >= last; });
  lock.unlock();
  NotifyObserver();
  return {};
}

Result<void> Scheduler::SynchronizeAll() {
  if (t_serving != nullptr) return WouldDeadlock();
  std::unique_lock lock(mutex_.native());
  progress_.wait(lock, [this, last = LastWork()] { return FirstUnfinishedLocked() > last; });
  lock.unlock();
  NotifyObserver();
  return {};
}

Result<void> Scheduler::RecordFence(NativeFence fence, NativeStream stream) {
  const Lock lock(mutex_);
  USMM_ASSIGN(const auto queue, Find(stream));
  *static_cast<Fence*>(fence) = {{{queue, queue->submitted}}, 0};
  return {};
}

Result<void> Scheduler::Record(NativeFence fence) {
  *static_cast<Fence*>(fence) = {{}, last_ticket_};
  return {};
}

Scheduler::Ticket Scheduler::CurrentWork() const { return t_running; }

Scheduler::Ticket Scheduler::LastOwnWork() const {
  return t_serving != nullptr ? static_cast<const Queue*>(t_serving)->submitted.load() : 0;
}

Result<void> Scheduler::RecordInsideWork(NativeFence fence, Scope scope) {
  Fence recorded;
  const Lock lock(mutex_);
  for (Queue* queue : served_) {
    if (queue->work.empty() || (queue == t_serving && scope != Scope::kOtherWork)) continue;
    // A wait may be one for the caller, so the fence ends before any that come last.
    auto last = scope == Scope::kRunning ? std::prev(queue->work.rend()) : queue->work.rbegin();
    while (last != queue->work.rend() && last->only_waits) ++last;
    if (last != queue->work.rend() && last->ticket != t_running) {
      recorded.ends.push_back({queue->shared_from_this(), last->ticket});
    }
  }
  *static_cast<Fence*>(fence) = std::move(recorded);
  return {};
}

Result<bool> Scheduler::QueryFence(NativeFence fence) {
  const Fence& point = *static_cast<Fence*>(fence);
  if (point.all_until == 0) return Finished(point);
  const Lock lock(mutex_);
  return Finished(point);
}

bool Scheduler::Finished(const Fence& fence) const {
  const auto reached = [](const End& end) { return end.queue->finished >= end.ticket; };
  return std::all_of(fence.ends.begin(), fence.ends.end(), reached) &&
         (fence.all_until == 0 || FirstUnfinishedLocked() > fence.all_until);
}

Result<void> Scheduler::WaitForFence(NativeStream stream, NativeFence fence) {
  if (*QueryFence(fence)) return {};
  std::function<void()> wait = [this, point = *static_cast<Fence*>(fence)] {
    std::unique_lock lock(mutex_.native());
    progress_.wait(lock, [&] { return Finished(point); });
  };
  const Lock lock(mutex_);
  USMM_ASSIGN(const auto queue, Find(stream));
  USMM_TRY(Submit(queue, wait));
  queue->work.back().only_waits = true;
  return {};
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
