// A process-wide map of blocks that lie wherever a driver put them, so that neighbours may belong
// to different pools and the arenas' map of granules cannot find them.
#ifndef USMM_LIB_STRATEGY_BLOCK_REGISTRY_H_
#define USMM_LIB_STRATEGY_BLOCK_REGISTRY_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "lib/base/biased_lock.h"
#include "lib/base/relaxed.h"
#include "lib/strategy/allocator.h"

namespace usmm::internal {

// Thread-safe. Its lock is a leaf, and is never taken with a lane's. Only Prepare, Annotate and
// List can fail for the host's heap.
class BlockRegistry {
 public:
  struct Tally;

  enum class State : std::uint8_t { kLive, kParked, kQuarantined };

  struct Record {
    Range block;       // As requested.
    Range allocation;  // What lies behind it, padding included.
    Tally* tally = nullptr;
    std::shared_ptr<StreamState> stream;  // The one that allocated it, if any.
    SharedNotes notes;
    State state = State::kLive;

    // The registry's own. A record is either in its ordered index or in its list of the rest.
    bool ordered = false;
    Record* prev = nullptr;
    Record* next = nullptr;
  };

  using Records = std::unordered_map<Address, Record>;
  // A record that has been taken out. It is to be restored or recycled, or may just be dropped.
  using Removed = Records::node_type;

  // The figures of one allocator, which the registry keeps under its own lock.
  struct Tally {
    Allocator* allocator = nullptr;
    bool quick = false;  // Whether RemoveQuickly may take its blocks.
    std::size_t live_bytes = 0;
    std::size_t peak_live_bytes = 0;
    std::size_t live_blocks = 0;
    std::uint64_t allocations = 0;
    Relaxed<std::size_t> parked_bytes;
    // Records to use again. Each still refers to its stream, which the next block likely has too.
    std::vector<Removed> spares;
  };

  static BlockRegistry& OfDriverStrategy();
  static BlockRegistry& OfGuardMode();

  bool ever_used() const { return ever_used_; }

  // The record for a block that is about to be allocated.
  Removed Prepare(Tally& tally);
  void Add(Removed prepared, Range block, Range allocation, StreamState* stream);
  // Empty unless a block in that state starts there.
  Removed Remove(Address block, State state);
  // The same for a live block that was allocated on `stream` and has no notes.
  Removed RemoveQuickly(Address block, const StreamState& stream);
  void StopQuickRemoval(Tally& tally);
  void RemoveAll(const Tally& tally);
  // Undoes a removal, with any change that was made to the record's state.
  void Restore(Removed removed);
  // Keeps what RemoveQuickly returned for a later Prepare.
  void Recycle(Removed removed);

  // As in Allocator.
  Result<void> Annotate(Address block, NotesChange change);
  bool Park(Address block);
  std::vector<Block> List(const Tally& tally, Allocator::Listing which);

  // An address in a block's padding counts as freed.
  Block Locate(Address address);
  Range AllocationOf(Address block);
  // Whether a block at this address is among the last that were removed.
  bool WasRemoved(Address block);

  // Adds the parked bytes to those pending.
  void CopyFigures(const Tally& tally, PoolStats& stats);
  void ResetPeak(Tally& tally);

 private:
  using Guard = BiasedLock::Guard;

  BlockRegistry();
  template <BlockRegistry& (*kRegistry)()>
  static BlockRegistry& Create();

  static Block Describe(const Record& record);
  Records::iterator Find(Address block, State state);
  Removed Extract(Records::iterator found);
  // Returns the record that was there. Only a device's reset frees memory behind usmm's back.
  Removed Insert(Removed removed);
  void Unlist(Record& record);
  // The record whose allocation holds `address`, or null.
  Record* Around(Address address);

  Relaxed<bool> ever_used_;
  BiasedLock lock_;
  Records by_block_;
  // Only an interior pointer needs the order, so a record is put in it only when one is looked up.
  std::map<Address, Record*> by_allocation_end_;
  Record* unordered_ = nullptr;
  std::array<Address, 1024> removed_ = {};
  std::size_t removals_ = 0;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_STRATEGY_BLOCK_REGISTRY_H_
