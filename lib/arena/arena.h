// The arena strategy: one heap, and a lane for each stream that borrows from it.
//
// A hit stays inside the lane. A miss goes to refill.cc, and takes the steps that do not block, in
// order: the lane's own pending frees, the heap's idle memory, other lanes' surplus, growth, and at
// last every lane's free memory with idle pages moved to where the request needs them.
//
// Lock order: supply mutex, heap mutex, lane table's mutex, one lane's lock, ledger's mutex.
// Timelines are polled under the heap mutex or under none. Memory comes from the driver and goes
// back under the supply mutex alone, so a thread that is stuck there holds up no miss that the
// pool's own memory can serve.
#ifndef USMM_LIB_ARENA_ARENA_H_
#define USMM_LIB_ARENA_ARENA_H_

#include <cstddef>
#include <memory>
#include <vector>

#include "lib/arena/annotations.h"
#include "lib/arena/lane_table.h"
#include "lib/backing/heap.h"
#include "lib/base/mutex.h"
#include "lib/strategy/allocator.h"
#include "lib/streams/deferred.h"

namespace usmm::internal {

class Arena final : public Allocator {
 public:
  struct Options {
    Heap::Options heap;
    std::size_t limit = 0;  // On reserved bytes.
    Rounding rounding;
    MemoryChecker* checker = nullptr;
    bool quick = true;  // Whether frees may take the fast path, unseen by the front end.
  };

  Arena(Backend& backend, const Options& options);

  // The fast path, for the default alignment and a stream that is not capturing. 0 on a miss.
  Address TryAllocate(const StreamState* stream, std::size_t bytes) {
    Lane* lane = lanes_.Hint(stream);
    return lane != nullptr ? lane->TryAllocate(this, stream, bytes) : 0;
  }

  // Looks in every arena of the process.
  static Block Locate(Address address);

  Result<void*> Allocate(const Request& request) override;
  Result<void*> AllocateQuickly(StreamState* stream, std::size_t bytes) override;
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
  ReleaseNeeds release_needs() override;
  void Close() override;
  void Abandon() override;

  bool SetLimit(std::size_t bytes) override;
  Result<void> SetPeerAccess(const std::shared_ptr<Backend>& peer, bool allowed) override;

  PoolStats Stats() override;
  std::size_t RoughReservedBytes() const override { return heap_.reserved_bytes(); }
  std::size_t LargestFree() override;
  Result<void> ResetPeaks() override;
  bool IsEmpty() override { return heap_.reserved_bytes() == 0; }
  Address PlainAllocationOf(Address block) override;

 private:
  using Row = LaneTable::Row;

  Result<Address> Place(const Request& request);
  // These two return 0 if nothing fits.
  Address PlaceInLane(const Request& request);
  Result<Address> PlaceWithoutGrowing(const Request& request);
  void Disown(Range memory);
  void* Announce(Address block, const Request& request);

  // All of these need heap_mutex_. Those that return an address return 0 if nothing fits.
  Result<Address> Refill(Row& row, const Request& request);
  // Needs supply_mutex_ too, as does all that grows the heap, shrinks it or retires lanes.
  Result<Address> RefillOrGrow(Row& row, const Request& request);
  Result<Address> Borrow(Lane& lane, const Request& request);
  Result<Address> BorrowSurplus(Lane& lane, const Request& request);
  Result<Address> GrowAndBorrow(Lane& lane, const Request& request, bool tight);
  void ShedWaste(std::size_t growth);
  Result<Address> MovePagesAndBorrow(Lane& lane, const Request& request);
  Need NeedOf(Lane& lane, const Request& request) const;

  // As Lane::Recall. Says whether there was anything.
  bool Recall(Row& row, std::size_t bytes = 0);
  void RecallAll();
  void CollectRecalled();
  template <typename Predicate>
  void GiveRecalledTo(Lane& lane, const Predicate& is_safe);
  void RetireSpentLanes();

  LaneTable lanes_;
  Backend& backend_;
  Annotations annotations_;
  const Rounding rounding_;

  Mutex supply_mutex_;
  Mutex heap_mutex_;
  Heap heap_;
  std::size_t limit_;
  Deferred<Range> recalled_;    // Out of their lanes, and not yet idle.
  std::size_t next_donor_ = 0;  // Where the search for a surplus goes on.
  std::size_t retire_at_ = 0;   // The number of lanes at which spent ones are next looked for.
};

}  // namespace usmm::internal

#endif  // USMM_LIB_ARENA_ARENA_H_
