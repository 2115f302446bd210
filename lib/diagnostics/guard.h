// Guard mode: wraps either strategy, puts canaries around every block, and keeps freed blocks in
// quarantine, where a second free or a late write can still be told from a new block's use.
#ifndef USMM_LIB_DIAGNOSTICS_GUARD_H_
#define USMM_LIB_DIAGNOSTICS_GUARD_H_

#include <cstddef>
#include <deque>
#include <memory>
#include <vector>

#include "lib/base/mutex.h"
#include "lib/diagnostics/canaries.h"
#include "lib/strategy/allocator.h"
#include "lib/strategy/block_registry.h"
#include "lib/streams/deferred.h"

namespace usmm::internal {

// Damage is reported once, as kCorruption, by the first call after it is found. A Free that returns
// it has freed its block all the same.
class GuardAllocator final : public Allocator {
 public:
  GuardAllocator(DeviceStreams& device, std::unique_ptr<Allocator> inner);

  Result<void*> Allocate(const Request& request) override;
  Result<void> Free(Address block, Disposal& disposal) override;
  Result<void> Annotate(Address block, NotesChange change) override {
    return blocks_.Annotate(block, change);
  }
  bool Park(Address block) override { return blocks_.Park(block); }
  std::vector<Block> List(Listing which) override { return blocks_.List(tally_, which); }

  Points Awaited() override;
  void CollectPlainFrees() override { inner_->CollectPlainFrees(); }
  std::size_t stranded_bytes() const override { return inner_->stranded_bytes(); }
  Result<void> Reserve(std::size_t bytes, WaitBudget& budget) override {
    return inner_->Reserve(bytes, budget);
  }
  Result<std::size_t> Trim(std::size_t bytes_to_keep, bool may_wait) override;
  std::size_t trim_wanted() const override { return inner_->trim_wanted(); }
  ReleaseNeeds release_needs() override { return inner_->release_needs(); }
  void Close() override { inner_->Close(); }
  void Abandon() override {
    blocks_.RemoveAll(tally_);
    inner_->Abandon();
  }

  bool SetLimit(std::size_t bytes) override { return inner_->SetLimit(bytes); }
  Result<void> SetReleaseThreshold(std::size_t bytes) override {
    return inner_->SetReleaseThreshold(bytes);
  }
  Result<void> SetPeerAccess(const std::shared_ptr<Backend>& peer, bool allowed) override {
    return inner_->SetPeerAccess(peer, allowed);
  }

  PoolStats Stats() override;
  std::size_t RoughReservedBytes() const override { return inner_->RoughReservedBytes(); }
  std::size_t LargestFree() override { return inner_->LargestFree(); }
  Result<void> ResetPeaks() override;
  bool IsEmpty() override { return inner_->IsEmpty(); }

  NativePool native() const override { return inner_->native(); }
  Address DriverAllocationOf(Address block) override { return inner_->DriverAllocationOf(block); }
  void set_owner(const std::weak_ptr<void>& owner) override;

 private:
  struct Freed {
    Range block;
    Range allocation;
    bool poisoned = false;
  };

  // All of these need mutex_.
  void QuarantineFinished();
  // Releases the oldest blocks until no more than `blocks` and `bytes` remain.
  void Evict(std::size_t blocks, std::size_t bytes);
  void Inspect(const Freed& freed, Range marks);
  Result<void> TakeFinding();
  void GiveBack(Range allocation);

  const std::unique_ptr<Allocator> inner_;
  BlockRegistry& blocks_ = BlockRegistry::OfGuardMode();
  BlockRegistry::Tally tally_;

  Mutex mutex_;  // Before every lock of the inner strategy.
  Canaries canaries_;
  Deferred<Freed> unfinished_;
  std::deque<Freed> quarantine_;  // Oldest first.
  std::size_t quarantined_bytes_ = 0;
  std::deque<Error> findings_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_DIAGNOSTICS_GUARD_H_
