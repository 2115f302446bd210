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

#include "absl/container/inlined_vector.h"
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
  std::optional<std::uint64_t> IdIfUndiverted(NativeStream stream) override;
  Result<bool> Owns(NativeStream /*stream*/) override { return true; }

  Result<void> Enqueue(NativeStream stream, std::function<void()> work) override;
  Result<void> Synchronize(NativeStream stream) override;
  Result<void> SynchronizeAll() override;

  Result<NativeFence> CreateFence() override { return new Fence; }
  void DestroyFence(NativeFence fence) override { delete static_cast<Fence*>(fence); }
  Result<void> RecordFence(NativeFence fence, NativeStream stream) override;
  Result<bool> QueryFence(NativeFence fence) override;
  Result<void> WaitForFence(NativeStream stream, NativeFence fence) override;

  Result<void> Record(NativeFence fence) override;
  Ticket CurrentWork() const override;
  Ticket LastWork() const override { return last_ticket_; }
  Ticket LastOwnWork() const override;
  Result<void> RecordInsideWork(NativeFence fence, Scope scope) override;

  // As Enqueue, for work so short that an idle stream may as well do it on the calling thread.
  Result<void> RunOrEnqueue(NativeStream stream, std::function<void()> work);

  // All work with a lower ticket is done.
  Ticket FirstUnfinished();
  // Called, with no lock held, after each piece of work and before a wait returns.
  void SetObserver(void (*observer)()) { observer_ = observer; }

 private:
  struct Work {
    Ticket ticket;
    std::function<void()> run;
    bool only_waits = false;  // For a fence, so it touches no memory.
  };

  struct Queue : std::enable_shared_from_this<Queue> {
    std::uint64_t id = 0;
    std::list<Work> work;  // The first may be running.
    std::atomic<Ticket> finished = 0;
    std::atomic<Ticket> submitted = 0;
    bool has_thread = false;
    bool destroyed = false;
    std::condition_variable wake;
  };

  // The end of one queue's work, as it was at some time.
  struct End {
    std::shared_ptr<Queue> queue;
    Ticket ticket = 0;
  };

  // Finishes with all of its ends, and with the work of every queue up to `all_until`.
  struct Fence {
    absl::InlinedVector<End, 1> ends;
    Ticket all_until = 0;
  };

  Scheduler();

  // These need mutex_.
  Result<std::shared_ptr<Queue>> Find(NativeStream stream) const;
  // Leaves `work` with the caller on failure, since its destructor may call the scheduler.
  Result<void> Submit(const std::shared_ptr<Queue>& queue, std::function<void()>& work);
  Result<void> StartThread(const std::shared_ptr<Queue>& queue);
  Ticket FirstUnfinishedLocked() const;
  // It needs mutex_ only for a fence with an `all_until`.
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
