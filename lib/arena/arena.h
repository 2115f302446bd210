// The arena strategy: one heap, and a lane for each stream that borrows from it.
//
// A hit stays inside the lane. A miss takes these steps, which wait for the driver's own calls
// and for new fences, and never for queued work:
//   refill.cc   the lane's own pending frees, and the heap's idle memory
//   reclaim.cc  if the waste rule allows no growth, the memory of other lanes
//   grow.cc     growth, with page moves or freed slabs to pay for what the rule does not allow
//
// Lock order: the heap's supply mutex, the arena's mutex, the mutex of the idle memory or of the
// lane table, one lane's lock, and the leaves in Lane::Commons. Timelines are polled under the
// first two or under none.
#ifndef USMM_LIB_ARENA_ARENA_H_
#define USMM_LIB_ARENA_ARENA_H_

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <memory>
#include <vector>

#include "lib/arena/annotations.h"
#include "lib/arena/lane_table.h"
#include "lib/arena/waste_rule.h"
#include "lib/backing/heap.h"
#include "lib/base/mutex.h"
#include "lib/strategy/allocator.h"
#include "lib/streams/deferred.h"
#include "lib/streams/device_streams.h"

namespace usmm::internal {

class Arena final : public Allocator {
 public:
  struct Options {
    Heap::Options heap;
    std::size_t limit = 0;  // On reserved bytes.
    std::size_t release_threshold = kUnlimited;
    Rounding rounding;
    MemoryChecker* checker = nullptr;
    bool allows_hits = true;
  };

  Arena(DeviceStreams& device, const Options& options);

  // These three look in every arena of the process. The first two are the hits of a free, on a
  // Stream and on a bare handle that are not capturing. If they return false, they did nothing.
  static bool TryFreeBiased(StreamKey stream, Address block) {
    Lane* lane = FreeHint(stream).load(std::memory_order_acquire);
    return lane != nullptr && lane->TryFreeBiased(stream, block);
  }
  static bool TryFreeByAddress(const StreamState& stream, Address block);
  static bool TryFreeBare(StreamKey stream, NativeStream handle, Address block);
  static Block Locate(Address address);

  void* TryAllocateBiased(StreamKey key, std::size_t bytes) {
    Lane* lane = lanes_.Hint(key);
    return lane != nullptr ? ToPointer(lane->AllocateBiased(this, key, bytes)) : nullptr;
  }
  void* TryAllocate(StreamKey key, StreamState* /*stream*/, std::size_t bytes) override {
    Lane* lane = lanes_.Hint(key);
    if (lane == nullptr) [[unlikely]] {
      return nullptr;
    }
    return ToPointer(lane->TryAllocate(this, key, bytes));
  }
  Result<void*> Allocate(const Request& request) override;
  void* AllocateWithoutGrowing(const Request& request) override;
  void* AllocateBehindPending(const Request& request) override;
  Result<void> Free(Address block, Disposal& disposal) override;
  Result<void> Annotate(Address block, NotesChange change) override;
  bool Park(Address block) override;
  std::vector<Block> List(Listing which) override;

  Points Awaited() override;
  void CollectPlainFrees() override;
  Result<void> Reserve(std::size_t bytes, WaitBudget& budget) override;
  Result<std::size_t> Trim(std::size_t bytes_to_keep, bool may_wait) override;
  std::size_t trim_wanted() const override { return trim_wanted_; }
  ReleaseNeeds release_needs() override;
  void Close() override;
  void Abandon() override;

  bool SetLimit(std::size_t bytes) override;
  Result<void> SetReleaseThreshold(std::size_t bytes) override;
  Result<void> SetPeerAccess(const std::shared_ptr<Backend>& peer, bool allowed) override;

  PoolStats Stats() override;
  std::size_t RoughReservedBytes() const override { return heap_.reserved_bytes(); }
  std::size_t LargestFree() override;
  Result<void> ResetPeaks() override;
  bool IsEmpty() override { return heap_.reserved_bytes() == 0; }
  Address DriverAllocationOf(Address block) override { return heap_.SlabAround(block).begin; }

 private:
  // Where the stream last freed a block of its own. Trying that lane spares the address's look-up.
  static std::atomic<Lane*>& FreeHint(StreamKey stream) {
    static constinit std::array<std::atomic<Lane*>, 4096> hints = {};
    return hints[stream % hints.size()];
  }

  // Whether there is a block, or an error that more memory would not cure.
  static bool IsSettled(const Result<Address>& block) {
    return block ? *block != 0 : block.code() != ErrorCode::kOutOfMemory;
  }
  // A lane borrows a share of what it holds, so that a run of small requests makes few misses.
  static std::size_t LoanFor(const Lane& lane, Zone zone) {
    return std::min(lane.held_bytes(zone) / 8, 16 * kMiB);
  }
  Need NeedOf(const Request& request) const {
    return {rounding_.Footprint(request.bytes), request.alignment, rounding_.ZoneOf(request.bytes)};
  }
  void NoteReservedBytes() USMM_REQUIRES(heap_.supply_mutex);
  void Disown(Range memory);
  void* Announce(Address block, const Request& request);

  // From here on, an address of 0 means that nothing fits.

  // refill.cc
  Result<Address> Place(const Request& request);
  Address PlaceInLane(const Request& request);
  Result<Address> Refill(const Request& request);
  Result<Address> Borrow(Lane& lane, const Request& request, bool from_any_zone)
      USMM_REQUIRES(mutex_);
  // Hands the lane the recalled memory that its own stream may use at once.
  void GiveBack(Lane& lane) USMM_REQUIRES(mutex_);
  // For Deferred::Drain: adds a recalled range that is safe as of the lane's `tick`.
  std::size_t GiveRecalled(Lane& lane, Range range, const Points& after, Tick tick);
  Result<void> AddToLane(Lane& lane, Range range, Tick tick);

  // reclaim.cc
  Result<Address> Reclaim(const Request& request, bool from_any_zone = false);
  void TakeSurplus(Lane& donor, Points& awaited) USMM_REQUIRES(mutex_);
  // Says whether there was anything.
  bool Recall(Lane& lane, Zone zone) USMM_REQUIRES(mutex_);
  void RecallAllOf(Lane& lane) USMM_REQUIRES(mutex_);
  void RecallAll(const Lane* except) USMM_REQUIRES(mutex_);
  void CollectRecalled(Reach reach) USMM_REQUIRES(mutex_);
  bool IsFarTooLarge() const;
  // Waits for fences that may only be new, and not for work.
  void LetFencesFinish(Points points) const;
  Address PlaceAsGuest(Lane& lane, const Request& request) USMM_REQUIRES(mutex_);
  Address PlaceInAnyHole(Lane& lane, const Request& request) USMM_REQUIRES(mutex_);
  void RetireSpentLanes() USMM_REQUIRES(heap_.supply_mutex, mutex_);

  // grow.cc
  Result<Address> Replenish(const Request& request) USMM_REQUIRES(heap_.supply_mutex);
  std::size_t Headroom(const Request& request) USMM_REQUIRES(heap_.supply_mutex);
  std::size_t Tolerated() const USMM_REQUIRES(heap_.supply_mutex);
  void PayWithSlabs(Lane& lane, const Request& request, Allowance& allowance)
      USMM_REQUIRES(heap_.supply_mutex);
  Result<Address> GrowAndPlace(Lane& lane, const Request& request, Zone zone, Allowance allowance)
      USMM_REQUIRES(heap_.supply_mutex);
  Result<void> GrowOnce(Lane& lane, const Need& need, const Allowance& allowance)
      USMM_REQUIRES(heap_.supply_mutex);
  void KeepBackRest(const Lane& lane, const Need& need, std::vector<Range>& gained);
  Result<Address> PlaceWhenFull(Lane& lane, const Request& request, const Error& failure)
      USMM_REQUIRES(heap_.supply_mutex);

  LaneTable lanes_;
  DeviceStreams& device_;
  Backend& backend_;
  const Kind kind_;
  Annotations annotations_;
  const Rounding rounding_;
  Heap heap_;

  Mutex mutex_;
  Deferred<Range> recalled_;  // Out of their lanes, and not yet idle. Only its counts need no lock.
  Points busy_holes_ USMM_GUARDED_BY(mutex_);  // What the last request that ran out could wait for.
  std::size_t next_host_ USMM_GUARDED_BY(mutex_) = 0;

  std::size_t limit_ USMM_GUARDED_BY(heap_.supply_mutex);
  Strain strain_ USMM_GUARDED_BY(heap_.supply_mutex);
  // The number of lanes at which spent ones are next looked for.
  Relaxed<std::size_t> retire_at_;
  // The peak of live bytes when a trim was last wanted.
  std::size_t peak_at_last_trim_ USMM_GUARDED_BY(heap_.supply_mutex) = 0;
  Relaxed<std::size_t> trim_wanted_ = kUnlimited;
  Relaxed<std::size_t> initial_bytes_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_ARENA_ARENA_H_
