// The driver strategy: each request goes to the driver, behind usmm's checks, cap and statistics.
//
// A vendor's pool orders a free on the stream that allocated. Every other free waits here until its
// work is done, so that it stalls no stream and stays out of every capture.
#ifndef USMM_LIB_DRIVER_DRIVER_ALLOCATOR_H_
#define USMM_LIB_DRIVER_DRIVER_ALLOCATOR_H_

#include <atomic>
#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "lib/base/mutex.h"
#include "lib/driver/driver_source.h"
#include "lib/strategy/allocator.h"
#include "lib/strategy/block_registry.h"
#include "lib/streams/deferred.h"
#include "lib/streams/device_streams.h"

namespace usmm::internal {

class DriverAllocator final : public Allocator {
 public:
  struct Options {
    Kind kind = Kind::kDevice;
    std::size_t limit = 0;      // On live bytes.
    std::size_t alignment = 0;  // What the driver gives unasked.
    bool allows_hits = true;
  };

  DriverAllocator(DeviceStreams& device, std::unique_ptr<DriverSource> source,
                  const Options& options);

  // The hit, for every such pool of the process: frees a block on the stream that allocated it,
  // which is not capturing. False if the block needs Free, which then meets any failure. It never
  // throws.
  static bool TryFree(StreamState& stream, Address block);

  void* TryAllocate(StreamKey key, StreamState* stream, std::size_t bytes) override;
  Result<void*> Allocate(const Request& request) override;
  void* AllocateWithoutGrowing(const Request& request) override;
  Result<void> Free(Address block, Disposal& disposal) override;
  Result<void> Annotate(Address block, NotesChange change) override {
    return blocks_.Annotate(block, change);
  }
  bool Park(Address block) override;
  std::vector<Block> List(Listing which) override { return blocks_.List(tally_, which); }

  Points Awaited() override;
  void CollectPlainFrees() override { Collect(); }
  std::size_t stranded_bytes() const override {
    return source_->release_needs() == ReleaseNeeds::kIdleDevice ? source_->kept_bytes() : 0;
  }
  Result<void> Reserve(std::size_t bytes, WaitBudget& budget) override;
  Result<std::size_t> Trim(std::size_t bytes_to_keep, bool may_wait) override;
  ReleaseNeeds release_needs() override { return source_->release_needs(); }

  void Close() override { blocks_.StopQuickRemoval(tally_); }
  void Abandon() override { blocks_.RemoveAll(tally_); }

  bool SetLimit(std::size_t bytes) override;
  Result<void> SetReleaseThreshold(std::size_t bytes) override;
  Result<void> SetPeerAccess(const std::shared_ptr<Backend>& peer, bool allowed) override;

  PoolStats Stats() override;
  std::size_t RoughReservedBytes() const override { return charged_ + deferred_.bytes(); }
  Result<void> ResetPeaks() override;
  bool IsEmpty() override;

  NativePool native() const override { return pool_ != nullptr ? pool_->native() : nullptr; }
  bool allocates_on_stream() const override { return pool_ != nullptr; }
  Address DriverAllocationOf(Address block) override { return blocks_.AllocationOf(block).begin; }

 private:
  using Record = BlockRegistry::Record;

  struct Freed {
    Range allocation;
    bool within_capture = false;  // One stream of a capture allocated and freed it.
  };

  bool IsOwnNativeStream(const StreamState& stream) const;
  bool Charge(std::size_t bytes);
  void NoteAllocation();
  Result<Range> Obtain(std::size_t bytes, const Request& request);
  // Whether the vendor's pool can take a request on this stream itself.
  bool PoolOrders(const ResolvedStream* stream) const;
  Result<void> Dispose(const Record& record, Disposal& disposal);
  std::optional<Range> ReuseInCapture(std::size_t bytes, const StreamState& capture);
  void Collect();

  DeviceStreams& device_;
  const std::unique_ptr<DriverSource> source_;
  DriverPool* const pool_;
  const Options options_;
  BlockRegistry& blocks_ = BlockRegistry::OfDriverStrategy();
  BlockRegistry::Tally tally_;
  std::atomic<std::size_t> limit_;
  std::atomic<std::size_t> charged_ = 0;  // Live bytes, with requests under way.
  // Stands in for the reserved bytes of a vendor's pool that keeps no count, as in CUDA 11.2.
  Relaxed<std::size_t> most_since_trim_;

  Mutex mutex_;  // Not held across driver calls.
  Deferred<Freed> deferred_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_DRIVER_DRIVER_ALLOCATOR_H_
