// A process-wide map of blocks that lie wherever a driver put them, so that neighbours may belong
// to different pools and the arenas' map of granules cannot find them.
#ifndef USMM_LIB_STRATEGY_BLOCK_REGISTRY_H_
#define USMM_LIB_STRATEGY_BLOCK_REGISTRY_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/container/btree_map.h"
#include "lib/base/mutex.h"
#include "lib/base/relaxed.h"
#include "lib/strategy/allocator.h"

namespace usmm::internal {

// Thread-safe. Its mutex is a leaf.
class BlockRegistry {
 public:
  // The figures of one allocator, which the registry keeps under its own lock.
  struct Tally {
    const Allocator* allocator = nullptr;
    std::size_t live_bytes = 0;
    std::size_t peak_live_bytes = 0;
    std::size_t live_blocks = 0;
    std::uint64_t allocations = 0;
  };

  struct Record {
    Range block;       // As requested.
    Range allocation;  // What lies behind it, padding included.
    Tally* tally = nullptr;
    std::shared_ptr<StreamState> stream;  // The one that allocated it, if any.
    Uses uses;
  };

  static BlockRegistry& OfDriverStrategy();
  static BlockRegistry& OfGuardMode();

  bool ever_used() const { return ever_used_; }

  void Add(Range block, Range allocation, Tally& tally, StreamState* stream);
  // Null if no block starts there.
  std::unique_ptr<Record> Remove(Address block);
  // Undoes Remove.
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
  using Records = absl::btree_map<Address, std::unique_ptr<Record>>;

  void Insert(std::unique_ptr<Record> record);
  // The record whose allocation holds `address`, or the end.
  Records::iterator Around(Address address);

  Relaxed<bool> ever_used_;
  Mutex mutex_;
  Records records_;  // By the end of the allocation.
  std::array<Address, 1024> removed_ = {};
  std::size_t removals_ = 0;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_STRATEGY_BLOCK_REGISTRY_H_
