// The CPU's streams. Each runs its work in order on a thread, which it has only while it is in use.
#ifndef USMM_BACKENDS_CPU_SCHEDULER_H_
#define USMM_BACKENDS_CPU_SCHEDULER_H_

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <unordered_map>
#include <unordered_set>

#include "lib/base/mutex.h"
#include "usmm/backend.h"

namespace usmm::internal::cpu {

// There is one in a process, as there is one CPU. A forked child drops the work that was queued.
class Scheduler final : public Streams, public DeviceFences {
 public:
  // Numbers all work in the order of its submission, from 1.
  using Ticket = std::uint64_t;

  static Scheduler& Get();

  Result<NativeStream> Create() override;
  void Destroy(NativeStream stream) override;
  Result<StreamIdentity> Identify(NativeStream stream) override;
  Result<bool> Owns(NativeStream /*stream*/) override { return true; }

  Result<void> Enqueue(NativeStream stream, std::function<void()> work) override;
  Result<void> Synchronize(NativeStream stream) override;
  Result<void> SynchronizeAll() override;

  Result<NativeFence> CreateFence() override { return new Fence; }
  void DestroyFence(NativeFence fence) override { delete static_cast<Fence*>(fence); }
  Result<void> RecordFence(NativeFence fence, NativeStream stream) override;
  Result<bool> QueryFence(NativeFence fence) override;
  Result<void> WaitForFence(NativeStream stream, NativeFence fence) override;

  Result<void> Record(NativeFence fence, Scope scope) override;
  std::uint64_t CurrentWork() const override;

  // As Enqueue, for work so short that an idle stream may as well do it on the calling thread.
  Result<void> RunOrEnqueue(NativeStream stream, std::function<void()> work);

  Ticket last_ticket() const { return last_ticket_; }
  // All work with a lower ticket is done.
  Ticket FirstUnfinished();
  // Called, with no lock held, after each piece of work and before a wait returns.
  void SetObserver(void (*observer)()) { observer_ = observer; }

 private:
  struct Work {
    Ticket ticket;
    std::function<void()> run;
  };

  struct Queue {
    std::uint64_t id = 0;
    std::list<Work> work;  // The first may be running.
    std::atomic<Ticket> finished = 0;
    std::atomic<Ticket> submitted = 0;
    bool has_thread = false;
    bool destroyed = false;
    std::condition_variable wake;
  };

  // Finishes with the work up to `ticket`.
  struct Fence {
    std::shared_ptr<Queue> queue;  // Null for the work of every queue.
    Ticket ticket = 0;
    Ticket left_out = 0;               // One running piece of work that does not count.
    std::uint64_t left_out_queue = 0;  // The id of a queue that does not count, or 0.
  };

  Scheduler();

  // These need mutex_.
  Result<std::shared_ptr<Queue>> Find(NativeStream stream) const;
  // Leaves `work` with the caller on failure, since its destructor may call the scheduler.
  Result<void> Submit(const std::shared_ptr<Queue>& queue, std::function<void()>& work);
  Result<void> StartThread(const std::shared_ptr<Queue>& queue);
  Ticket FirstUnfinishedLocked(Ticket left_out = 0, std::uint64_t left_out_queue = 0) const;
  bool Finished(const Fence& fence) const;
  void DropWorkAfterFork();

  void Serve(const std::shared_ptr<Queue>& queue);
  void NotifyObserver() const;

  Mutex mutex_;
  std::condition_variable progress_;
  std::unordered_map<NativeStream, std::shared_ptr<Queue>> queues_;
  std::unordered_set<Queue*> served_;  // Those that have a thread.
  std::list<Work> abandoned_;
  std::uint64_t last_id_ = 0;
  std::atomic<Ticket> last_ticket_ = 0;
  std::atomic<void (*)()> observer_ = nullptr;
};

}  // namespace usmm::internal::cpu

#endif  // USMM_BACKENDS_CPU_SCHEDULER_H_
