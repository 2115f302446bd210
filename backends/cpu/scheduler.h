// The CPU's streams. Each runs its work in order on a thread, which it has only while it is in use.
#ifndef USMM_BACKENDS_CPU_SCHEDULER_H_
#define USMM_BACKENDS_CPU_SCHEDULER_H_

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "lib/base/mutex.h"
#include "usmm/backend.h"

namespace usmm::internal::cpu {

// There is one in a process, as there is one CPU. A forked child drops the work that was queued.
class Scheduler final : public Streams {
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
  Result<bool> QueryFence(NativeFence fence) override { return static_cast<Fence*>(fence)->done(); }
  Result<void> WaitForFence(NativeStream stream, NativeFence fence) override;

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
    std::deque<Work> work;  // The first may be running.
    std::atomic<Ticket> finished = 0;
    Ticket submitted = 0;
    bool has_thread = false;
    bool destroyed = false;
    std::condition_variable wake;
  };

  struct Fence {
    std::shared_ptr<Queue> queue;
    Ticket ticket = 0;

    bool done() const { return queue == nullptr || queue->finished >= ticket; }
  };

  Scheduler();

  // These need mutex_.
  Result<std::shared_ptr<Queue>> Find(NativeStream stream) const;
  Result<void> Submit(const std::shared_ptr<Queue>& queue, std::function<void()> work);
  Ticket FirstUnfinishedLocked() const;
  void DropWorkAfterFork();

  void Serve(const std::shared_ptr<Queue>& queue);
  void NotifyObserver() const;

  Mutex mutex_;
  std::condition_variable progress_;
  absl::flat_hash_map<NativeStream, std::shared_ptr<Queue>> queues_;
  absl::flat_hash_set<Queue*> served_;  // Those that have a thread.
  std::deque<std::deque<Work>> abandoned_;
  std::uint64_t last_id_ = 0;
  std::atomic<Ticket> last_ticket_ = 0;
  std::atomic<void (*)()> observer_ = nullptr;
};

}  // namespace usmm::internal::cpu

#endif  // USMM_BACKENDS_CPU_SCHEDULER_H_
