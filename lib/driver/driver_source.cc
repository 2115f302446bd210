#include "lib/driver/driver_source.h"

#include <algorithm>
#include <atomic>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "lib/backing/driver_memory.h"
#include "lib/base/host_heap.h"
#include "lib/base/mutex.h"
#include "lib/base/relaxed.h"
#include "lib/base/try.h"

namespace usmm::internal {
namespace {

using ReleaseNeeds = Allocator::ReleaseNeeds;

// Requests without a usable stream go to a stream of its own, which carries no other work. The
// vendor's pool may still hold that up, by serving it a pending free of a busy stream. Idle blocks
// are freed on a second one, which therefore never waits.
class Pooled final : public DriverSource {
 public:
  Pooled(DeviceStreams& device, std::unique_ptr<DriverPool> pool, DeviceStreams::Handle requests,
         DeviceStreams::Handle frees)
      : device_(device),
        pool_(std::move(pool)),
        frees_(std::move(frees)),
        mutex_(device.backend().survives_fork_and_exit()),
        requests_(std::move(requests)) {
    refused_.reserve(kRoomForRefusals);
  }

  DriverPool* pool() const override { return pool_.get(); }

  Result<Range> Allocate(std::size_t bytes, WaitBudget& budget) override {
    USMM_ASSIGN(const DeviceStreams::Handle stream, StreamForRequests());
    USMM_ASSIGN(void* base, pool_->Allocate(bytes, stream->native));
    const Range allocation = {ToAddress(base), ToAddress(base) + bytes};
    absl::Cleanup give_back = [&] { FreeOn(stream, allocation); };
    USMM_ASSIGN(const bool ready,
                AwaitAll({Now(stream->timeline)},
                         std::max(budget.Deadline(), Clock::now() + kShortestWait)));
    if (!ready) {
      held_up_ = true;
      return Error(ErrorCode::kOutOfMemory, "its pool has only memory that work is still using");
    }
    std::move(give_back).Cancel();
    return allocation;
  }

  void Recycle(Range allocation) override { FreeOn(frees_, allocation); }

  Result<void> Trim(std::size_t bytes_to_keep, bool /*may_wait*/) override {
    for (const Lock lock(mutex_); !refused_.empty(); refused_.pop_back()) {
      const auto& [stream, allocation] = refused_.back();
      USMM_TRY(pool_->Free(ToPointer(allocation.begin), stream->native));
      kept_bytes_ -= allocation.size();
    }
    // The driver trims only the frees that it has seen finish, and a fence's query does not count.
    USMM_TRY(device_.backend().streams().Synchronize(frees_->native));
    return pool_->Trim(bytes_to_keep);
  }

  std::size_t kept_bytes() const override { return kept_bytes_; }
  ReleaseNeeds release_needs() const override { return ReleaseNeeds::kKnownWorkDone; }
  Result<DriverPool::Usage> Usage() override { return pool_->GetUsage(); }
  Result<void> ResetPeak() override {
    const Result<void> reset = pool_->ResetPeak();
    return reset.code() == ErrorCode::kUnsupported ? Result<void>() : reset;
  }

 private:
  // For when the driver and the heap fail together. Past that, a block stays in the vendor's pool.
  static constexpr std::size_t kRoomForRefusals = 16;
  // Whatever the wait limit, the stream gets the time that the pool takes to map new memory.
  static constexpr std::chrono::milliseconds kShortestWait{20};

  // A stream that is held up would hold up every later request, so another takes its place.
  Result<DeviceStreams::Handle> StreamForRequests() {
    DeviceStreams::Handle other;
    if (held_up_) {
      USMM_ASSIGN(other, device_.Create());
      held_up_ = false;
    }
    const Lock lock(mutex_);
    if (other != nullptr) requests_.swap(other);
    return requests_;
  }

  void FreeOn(const DeviceStreams::Handle& stream, Range allocation) {
    if (Succeeds([&] { return pool_->Free(ToPointer(allocation.begin), stream->native); })) return;
    const Lock lock(mutex_);
    if (IfHeapAllows([&] { refused_.emplace_back(stream, allocation); })) {
      kept_bytes_ += allocation.size();
    }
  }

  DeviceStreams& device_;
  const std::unique_ptr<DriverPool> pool_;
  const DeviceStreams::Handle frees_;
  std::atomic<bool> held_up_ = false;

  Mutex mutex_;
  DeviceStreams::Handle requests_;
  // Frees that failed, to be tried again.
  std::vector<std::pair<DeviceStreams::Handle, Range>> refused_;
  Relaxed<std::size_t> kept_bytes_;
};

// A GPU driver's free waits for the whole device, and breaks any capture. So idle allocations are
// kept until a moment when that is harmless, and serve requests of about their size meanwhile.
class Plain final : public DriverSource {
 public:
  Plain(Backend& backend, Kind kind, bool shareable)
      : memory_(backend, kind, shareable), mutex_(backend.survives_fork_and_exit()) {}

  Result<Range> Allocate(std::size_t bytes, WaitBudget&) override {
    if (const std::optional<Range> kept = TakeKept(bytes)) return *kept;
    BySize::node_type node = NewNode<BySize>();
    USMM_ASSIGN(void* base, memory_.Allocate(bytes));
    const Lock lock(mutex_);
    spare_nodes_.insert(spare_nodes_.end(), std::move(node));
    usage_.reserved_bytes += bytes;
    usage_.peak_reserved_bytes = std::max(usage_.peak_reserved_bytes, usage_.reserved_bytes);
    return Range{ToAddress(base), ToAddress(base) + bytes};
  }

  void Recycle(Range allocation) override {
    if (memory_.free_waits()) return Keep(allocation);
    IfHeapAllows([&] { (void)FreeOrKeep(allocation); });
  }

  // One free may fail until another has succeeded, as when the system is out of mappings. So each
  // kept allocation is tried, and tried again while others succeed.
  Result<void> Trim(std::size_t bytes_to_keep, bool may_wait) override {
    memory_.NoteFinishedFree();
    if (!may_wait && memory_.free_waits()) return {};
    USMM_TRY(memory_.FinishLeaving());
    for (std::size_t failures_in_a_row = 0;;) {
      std::unique_lock lock(mutex_);
      if (usage_.reserved_bytes <= bytes_to_keep || kept_.empty()) return {};
      const std::size_t candidates = kept_.size();
      const auto next = kept_.upper_bound(last_tried_);
      const Range allocation = Take(next != kept_.end() ? next : kept_.begin());
      last_tried_ = {allocation.size(), allocation.begin};
      lock.unlock();
      const Result<bool> freed = FreeOrKeep(allocation);
      if (freed && !*freed) return {};
      failures_in_a_row = freed ? 0 : failures_in_a_row + 1;
      if (failures_in_a_row >= candidates) return freed.error();
    }
  }

  bool HasKept(std::size_t bytes) override {
    const Lock lock(mutex_);
    return FindKept(bytes) != kept_.end();
  }
  std::size_t kept_bytes() const override { return kept_bytes_ + memory_.leaving_bytes(); }
  ReleaseNeeds release_needs() const override {
    const bool waits = memory_.free_waits() && kept_bytes() > 0;
    return waits ? ReleaseNeeds::kIdleDevice : ReleaseNeeds::kNothing;
  }

  Result<DriverPool::Usage> Usage() override {
    const Lock lock(mutex_);
    return DriverPool::Usage{usage_.reserved_bytes + memory_.leaving_bytes(),
                             usage_.peak_reserved_bytes};
  }

  Result<void> ResetPeak() override {
    const Lock lock(mutex_);
    usage_.peak_reserved_bytes = usage_.reserved_bytes;
    return {};
  }

 private:
  using BySize = std::multiset<std::pair<std::size_t, Address>>;

  void Keep(Range allocation) {
    const Lock lock(mutex_);
    BySize::node_type node = spare_nodes_.extract(spare_nodes_.begin());
    node.value() = {allocation.size(), allocation.begin};
    kept_.insert(std::move(node));
    kept_bytes_ += allocation.size();
  }

  // Needs mutex_.
  Range Take(BySize::iterator kept) {
    const auto [size, begin] = *kept;
    spare_nodes_.insert(kept_.extract(kept));
    kept_bytes_ -= size;
    return {begin, begin + size};
  }

  // Needs mutex_.
  BySize::iterator FindKept(std::size_t bytes) {
    const auto found = kept_.lower_bound({bytes, 0});
    return found != kept_.end() && found->first <= bytes + bytes / 4 ? found : kept_.end();
  }

  std::optional<Range> TakeKept(std::size_t bytes) {
    const Lock lock(mutex_);
    const auto found = FindKept(bytes);
    return found != kept_.end() ? std::optional(Take(found)) : std::nullopt;
  }

  Result<bool> FreeOrKeep(Range allocation) {
    absl::Cleanup keep = [&] { Keep(allocation); };
    USMM_ASSIGN(const bool freed, memory_.Free(allocation));
    if (!freed) return false;
    std::move(keep).Cancel();
    const Lock lock(mutex_);
    spare_nodes_.erase(spare_nodes_.begin());
    usage_.reserved_bytes -= allocation.size();
    return true;
  }

  DriverMemory memory_;
  Mutex mutex_;  // A leaf.
  BySize kept_;
  BySize spare_nodes_;  // One for each allocation that is not kept, so that keeping it cannot fail.
  BySize::value_type last_tried_;
  Relaxed<std::size_t> kept_bytes_;
  DriverPool::Usage usage_;
};

}  // namespace

Result<std::unique_ptr<DriverSource>> PooledSource(DeviceStreams& device,
                                                   std::unique_ptr<DriverPool> pool) {
  USMM_ASSIGN(DeviceStreams::Handle requests, device.Create());
  USMM_ASSIGN(DeviceStreams::Handle frees, device.Create());
  return std::make_unique<Pooled>(device, std::move(pool), std::move(requests), std::move(frees));
}

std::unique_ptr<DriverSource> DirectSource(Backend& backend, Kind kind, bool shareable) {
  return std::make_unique<Plain>(backend, kind, shareable);
}

}  // namespace usmm::internal
