// One stream's share of one arena: the extents that it has borrowed, and the blocks in them.
//
// What is free in a lane may be given to its stream at once. In an ordered lane that includes
// blocks freed on that stream, whose work may still be running. Any other free waits in the inbox.
//
// All state is under the lane's lock, and no driver call is made while that is held. A lane is
// recycled but never deleted, so a stale pointer is safe: calls that allocate say whose lane they
// expect, and calls about a block find it only if it is here.
#ifndef USMM_LIB_ARENA_LANE_H_
#define USMM_LIB_ARENA_LANE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "lib/arena/live_ledger.h"
#include "lib/base/biased_lock.h"
#include "lib/placement/blocks.h"
#include "lib/strategy/allocator.h"
#include "lib/streams/deferred.h"

namespace usmm::internal {

class alignas(64) Lane {
 public:
  struct Options {
    const Allocator* arena = nullptr;
    LiveLedger* ledger = nullptr;
    std::shared_ptr<StreamState> stream;  // Null for blocks that are usable anywhere.
    bool ordered = false;
    bool quick = false;  // Whether TryFree and TryFreeOn may succeed.
    Rounding rounding;
  };

  static Lane& Open(Options options);
  // For a lane with no blocks. What it still holds is forgotten. It never throws.
  void Recycle();

  // The hits. They call nothing, and do nothing unless the lane is the expected one, this thread is
  // its lock's favourite, and the case is plain.
  Address TryAllocate(const Allocator* arena, const StreamState* stream, std::size_t bytes);
  bool FreesQuicklyOn(const StreamState* stream) const { return quick_stream_ == stream; }
  bool TryFree(const StreamState* stream, Address block);
  // For any thread: a free that involves one stream, which records its own fences and is not
  // capturing. It too does nothing in other cases, and never throws.
  bool TryFreeOn(const StreamState& stream, Address block);
  void StopQuickFrees();

  bool Serves(const Allocator* arena, const StreamState* stream) const {
    return arena_ == arena && stream_ == stream;
  }
  // With the default alignment, in constant time.
  Address Allocate(const Allocator* arena, const StreamState* stream, std::size_t bytes);
  // 0 only if nothing fits, even after adding `loan`, which must be idle. If it throws, it has not
  // taken the loan.
  Address Allocate(const Allocator* arena, const Request& request, const Extent* loan = nullptr);
  // As in Allocator. `after` is all that the block waits for, and may be shortened.
  bool Free(Address block, Points& after, bool parked);
  bool Annotate(Address block, NotesChange change);
  bool Park(Address block);
  void List(Allocator::Listing which, std::vector<Block>& blocks);
  Block Locate(Address address);

  // Frees the blocks of the inbox whose work has finished, and says whether there were any.
  bool Collect();
  void ListAwaited(Points& awaited);
  // What the first batch of the inbox with at least `bytes` waits for.
  std::optional<Points> FindPending(std::size_t bytes);
  // Frees the blocks that wait for `after`, which the lane's stream has been made to wait for.
  void AcceptPending(const Points& after);

  // Adds memory that is safe in the order of the lane's stream as of now.
  void AddOrdered(const Extent& extent);
  // Moves one range of `bytes` into an empty batch if there is one, or with 0, every free granule.
  // They may still be in use until the batch's points have passed.
  void Recall(std::size_t bytes, Deferred<Range>::Batch& recalled);
  void DrainCacheFor(std::size_t bytes);
  Range tail();
  std::size_t LargestFree();

  // These take no lock.
  const Allocator* arena() const { return arena_; }
  const StreamState* stream() const { return stream_; }
  bool ordered() const { return ordered_; }
  std::size_t held_bytes() const { return held_bytes_; }
  std::size_t live_bytes() const { return account_.live(); }
  std::size_t pending_bytes() const { return inbox_.bytes() + parked_bytes_; }
  std::uint64_t allocations() const { return allocations_; }
  std::size_t live_blocks() const { return SaturatingSub(allocations_, frees_); }
  // Whether Recall might return something.
  bool changed_since_recall() const { return frees_ != frees_at_recall_; }

 private:
  using Guard = BiasedLock::Guard;
  static constexpr std::uint64_t kChanged = UINT64_MAX;

  void CountAllocation(std::size_t bytes) {
    allocations_ += 1;
    account_.Add(bytes);
  }
  void CountFree(std::size_t bytes) {
    frees_ += 1;
    account_.Subtract(bytes);
  }
  void NoteStreamWork() { last_free_ = timeline_->now(); }
  // The entry of the block that starts there, if it is live, or else if it is parked.
  Blocks::Entry* FindStart(Address block, bool parked);
  Block Describe(const Blocks::Entry& entry) const;
  void AddExtent(const Extent& extent);
  template <typename Predicate>
  bool ReleasePending(const Predicate& is_safe);

  friend class LaneStore;

  BiasedLock lock_;
  Relaxed<const Allocator*> arena_;
  Relaxed<const StreamState*> stream_;
  Relaxed<const StreamState*> quick_stream_;
  const Timeline* timeline_ = nullptr;
  Tick last_free_ = 0;  // In an ordered lane, free memory is idle once this has passed.
  Relaxed<std::uint64_t> allocations_;
  Relaxed<std::uint64_t> frees_;
  LiveLedger::Account account_;
  std::optional<Blocks> blocks_;

  bool quick_ = false;
  Relaxed<bool> ordered_;
  Relaxed<std::size_t> held_bytes_;
  Relaxed<std::uint64_t> frees_at_recall_;
  std::shared_ptr<StreamState> shared_stream_;
  Deferred<Address> inbox_;
  Relaxed<std::size_t> parked_bytes_;
  std::unordered_map<Address, SharedNotes> notes_;  // Of the blocks marked Blocks::kNoted.
};

inline Address Lane::TryAllocate(const Allocator* arena, const StreamState* stream,
                                 std::size_t bytes) {
  const BiasedLock::FavouriteGuard favoured(lock_);
  if (!favoured || !Serves(arena, stream) || !account_.CanAddQuietly(bytes) || !blocks_->prepared())
      [[unlikely]] {
    return 0;
  }
  const Address block = blocks_->AllocatePrepared(bytes);
  if (block != 0) [[likely]] {
    allocations_ += 1;
    account_.AddQuietly(bytes);
  }
  return block;
}

inline bool Lane::TryFree(const StreamState* stream, Address block) {
  const BiasedLock::FavouriteGuard favoured(lock_);
  if (!favoured || !FreesQuicklyOn(stream) || !account_.CanSubtractQuietly()) [[unlikely]] {
    return false;
  }
  Blocks::Entry* entry = blocks_->FindPlain(block);
  if (entry == nullptr) [[unlikely]] {
    return false;
  }
  NoteStreamWork();
  frees_ += 1;
  account_.SubtractQuietly(entry->bytes);
  blocks_->ReleasePlain(*entry);
  return true;
}

}  // namespace usmm::internal

#endif  // USMM_LIB_ARENA_LANE_H_
