// A process-wide map of blocks that lie wherever a driver put them, so that neighbours may belong
// to different pools and the arenas' map of granules cannot find them.
#ifndef USMM_LIB_STRATEGY_BLOCK_REGISTRY_H_
#define USMM_LIB_STRATEGY_BLOCK_REGISTRY_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_map.h"
#include "lib/base/biased_lock.h"
#include "lib/base/relaxed.h"
#include "lib/strategy/allocator.h"

namespace usmm::internal {

// Thread-safe. Its lock is a leaf, and is never taken with a lane's.
class BlockRegistry {
 public:
  struct Record;

  // The figures of one allocator, which the registry keeps under its own lock.
  struct Tally {
    Allocator* allocator = nullptr;
    bool quick = false;  // Whether RemoveQuickly may take its blocks.
    std::size_t live_bytes = 0;
    std::size_t peak_live_bytes = 0;
    std::size_t live_blocks = 0;
    std::uint64_t allocations = 0;
    // Records to use again. Each still refers to its stream, which the next block likely has too.
    std::vector<std::unique_ptr<Record>> spares;
  };

  struct Record {
    Range block;       // As requested.
    Range allocation;  // What lies behind it, padding included.
    Tally* tally = nullptr;
    std::shared_ptr<StreamState> stream;  // The one that allocated it, if any.
    Uses uses;
    std::size_t position = 0;  // The registry's own.
  };

  struct Removed {
    Range block;
    Range allocation;
    Tally* tally = nullptr;  // Null if nothing was removed.
  };

  static BlockRegistry& OfDriverStrategy();
  static BlockRegistry& OfGuardMode();

  bool ever_used() const { return ever_used_; }

  void Add(Range block, Range allocation, Tally& tally, StreamState* stream);
  // Null if no block starts there.
  std::unique_ptr<Record> Remove(Address block);
  // The same, if the block was allocated on `stream` and has no other use.
  Removed RemoveQuickly(Address block, const StreamState& stream);
  void StopQuickRemoval(Tally& tally);
  // Undoes a removal.
  void Restore(std::unique_ptr<Record> record);
  // Puts a removed record back as freed memory, until Forget.
  void Bury(std::unique_ptr<Record> record);
  void Forget(Range allocation);
  Result<void> AddUse(Address block, std::shared_ptr<StreamState> stream);

  // An address in a block's padding counts as freed.
  Block Locate(Address address);
  Range AllocationOf(Address block);
  // Whether a block at this address is among the last that were removed.
  bool WasRemoved(Address block);

  void CopyFigures(const Tally& tally, PoolStats& stats);
  void ResetPeak(Tally& tally);

 private:
  using Guard = BiasedLock::Guard;
  static constexpr std::size_t kOrdered = SIZE_MAX;

  BlockRegistry() = default;
  template <BlockRegistry& (*kRegistry)()>
  static BlockRegistry& Create();

  using ByBlock = absl::flat_hash_map<Address, std::unique_ptr<Record>>;

  std::unique_ptr<Record> Extract(ByBlock::iterator found);
  void Insert(std::unique_ptr<Record> record);
  // The record whose allocation holds `address`, or null.
  Record* Around(Address address);

  Relaxed<bool> ever_used_;
  BiasedLock lock_;
  ByBlock by_block_;
  // Only an interior pointer needs the order, so a record is put in it only when one is looked up.
  absl::btree_map<Address, Record*> by_allocation_end_;
  std::vector<Record*> unordered_;
  absl::flat_hash_map<Address, std::unique_ptr<Record>> buried_;  // By the end of the allocation.
  std::array<Address, 1024> removed_ = {};
  std::size_t removals_ = 0;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_STRATEGY_BLOCK_REGISTRY_H_
