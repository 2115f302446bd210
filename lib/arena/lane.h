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
#include "lib/arena/unfenced_ranges.h"
#include "lib/base/biased_lock.h"
#include "lib/base/intrusive_queue.h"
#include "lib/placement/blocks.h"
#include "lib/strategy/allocator.h"
#include "lib/streams/deferred.h"

namespace usmm::internal {

class alignas(64) Lane {
 public:
  using Queue = IntrusiveQueue<Lane>;

  // What the lanes of one arena share.
  struct Commons {
    const Allocator* arena = nullptr;
    Rounding rounding;
    // With either, memory has to be able to change hands unasked, so every bare free is fenced.
    Relaxed<bool> has_release_threshold;
    Relaxed<bool> near_limit;
    // The rest is written by many threads, so it lies away from what hits read.
    alignas(64) LiveLedger ledger;
    Queue donors;   // Lanes that have gained free memory since the arena last looked at them.
    Queue waiters;  // Lanes that still had pending frees then.
    Queue hosts;    // Lanes whose holes may suit a guest.
  };

  struct Options {
    std::shared_ptr<StreamState> stream;  // Null for blocks that are usable anywhere.
    bool ordered = false;
    bool allows_hits = false;  // Whether the TryFree calls may succeed.
  };

  static Lane& Open(Commons& commons, Options options);
  // For a lane with no blocks. What it still holds is forgotten. It never throws.
  void Recycle();

  // Hits. They do nothing, and return 0 or false, unless the lane is the expected one and can serve
  // the call by itself. The frees never throw.

  // For the default alignment.
  Address TryAllocate(const Allocator* arena, StreamKey stream, std::size_t bytes);
  // The same, only for the thread that the lock favours.
  Address AllocateBiased(const Allocator* arena, StreamKey stream, std::size_t bytes);
  // A free on the lane's own Stream, by the thread that its lock is biased to.
  bool TryFreeBiased(StreamKey stream, Address block);
  // A free on any Stream that is not capturing.
  bool TryFreeOn(const StreamState& stream, Address block);
  // A free on the lane's own bare handle. It sets `to_fence` if the free should be given a fence.
  bool TryFreeBare(StreamKey stream, Address block, std::shared_ptr<Timeline>& to_fence);
  bool FreesInOrderOn(StreamKey stream) const { return in_order_key_ == stream; }
  void StopHits();

  // Blocks.

  bool Serves(const Allocator* arena, StreamKey stream) const {
    return arena_ == arena && key_ == stream;
  }
  // 0 only if nothing in the zone fits, even after adding `loan`, which must be idle. If it throws,
  // it has not taken the loan.
  Address Allocate(const Allocator* arena, const Request& request, Zone zone,
                   const Extent* loan = nullptr);
  // Places another stream's block, a guest, in an idle hole of any zone. 0 if there is none; if a
  // hole that is not idle yet might serve, `busy` then gains what it waits for.
  Address AllocateGuest(const Request& request, Points& busy);
  // As in Allocator. `after` is all that the block waits for. It is left with the points that the
  // lane's own order does not cover. Returns the block's size, or 0 if it is not there.
  std::size_t Free(Address block, Points& after, bool parked);
  bool Annotate(Address block, NotesChange change);
  bool Park(Address block);
  void List(Allocator::Listing which, std::vector<Block>& blocks);
  Block Locate(Address address);

  // The inbox.

  // Frees the blocks whose work has finished, and says whether there were any.
  bool Collect(Reach reach = Reach::kAll);
  void ListAwaited(Points& awaited, Reach reach = Reach::kAll);
  // What some batch with at least `bytes` waits for.
  std::optional<Points> FindPending(std::size_t bytes);
  // Frees the blocks for whose points `is_safe` holds: the lane's stream is ordered after them, as
  // of its `tick`. Says whether there were any.
  bool AcceptPending(absl::FunctionRef<bool(const Points&)> is_safe, Tick tick,
                     Reach reach = Reach::kAll);

  // Memory.

  // Adds memory that is idle once the lane's stream has passed `tick`.
  void Add(const Extent& extent, Zone zone, Tick tick);
  // Moves a zone's whole free granules into an empty batch. They may
  // still be in use until the batch's points have passed.
  void Recall(Zone zone, Deferred<Range>::Batch& recalled);
  // The same for only those that a fence covers already. It does nothing if all are.
  void RecallFenced(Zone zone, Deferred<Range>::Batch& recalled);
  // Gives up exactly these granules if they are free, and with `only_idle`, idle. Returns what they
  // wait for.
  std::optional<Points> Surrender(Range granules, Zone zone, bool only_idle);
  // What all of its free memory waits for.
  Points LastFree();
  std::vector<Range> FreeRanges(Zone zone, std::size_t at_least);
  Range Tail(Zone zone);
  std::size_t LargestFree();
  void DrainCacheFor(std::size_t bytes);
  void ShrinkTables();

  // These take no lock.

  const Allocator* arena() const { return arena_; }
  StreamKey key() const { return key_; }
  const StreamState* stream() const { return stream_; }
  bool in_graph() const {
    const StreamState* stream = stream_;
    return stream != nullptr && stream->type == StreamState::Type::kCapture;
  }
  bool ordered() const { return ordered_; }
  std::size_t held_bytes(Zone zone) const { return held_bytes_[zone]; }
  std::size_t held_bytes() const;
  std::size_t live_bytes() const { return account_.live(); }
  std::size_t pending_bytes() const { return inbox_.bytes() + parked_bytes_; }
  std::size_t free_bytes() const {
    return SaturatingSub(held_bytes(), live_bytes() + pending_bytes());
  }
  std::size_t graph_bytes() const;
  std::uint64_t allocations() const { return allocations_; }
  std::size_t live_blocks() const { return SaturatingSub(allocations_, frees_); }

  void OfferAsDonor() { commons_->donors.Push(donor_link_); }
  void NoteAsWaiter() { commons_->waiters.Push(waiter_link_); }
  void OfferAsHost() { commons_->hosts.Push(host_link_); }

  // How many of its stream's blocks have been guests of other lanes. The arena keeps this.
  Relaxed<std::size_t> blocks_sent_away;

 private:
  using Guard = BiasedLock::Guard;
  static constexpr StreamKey kNoHits = UINT64_MAX;

  Address AllocateUnbiased(const Allocator* arena, StreamKey stream, std::size_t bytes);
  void CountAllocation(std::size_t bytes) USMM_REQUIRES(lock_) {
    allocations_ += 1;
    account_.Add(bytes);
  }
  void CountFree(std::size_t bytes) USMM_REQUIRES(lock_) {
    frees_ += 1;
    account_.Subtract(bytes);
    OfferAsDonor();
  }
  void NoteUse(Zone zone, Tick tick) USMM_REQUIRES(lock_) {
    last_use_[zone] = std::max(last_use_[zone], tick);
  }
  // As NoteUse, for memory that may be freed with no fence.
  void NoteUse(Range range, Zone zone, Tick tick) USMM_REQUIRES(lock_);
  bool HasUnfencedFrees() const USMM_REQUIRES(lock_);
  Points PointsAt(Tick tick) const USMM_REQUIRES(lock_);
  void Recount() USMM_REQUIRES(lock_);
  // The entry of the block that starts there, if it is live, or else if it is parked.
  Blocks::Entry* FindStart(Address block, bool parked) USMM_REQUIRES(lock_);
  Block Describe(const Blocks::Entry& entry) const USMM_REQUIRES(lock_);

  friend class LaneStore;

  // What a hit reads comes first.
  BiasedLock lock_;
  Relaxed<const Allocator*> arena_;
  Relaxed<StreamKey> key_;
  Relaxed<StreamKey> in_order_key_ = kNoHits;  // The same, if it is ordered and allows hits.
  Timeline* timeline_ USMM_GUARDED_BY(lock_) = nullptr;
  // In an ordered lane, a zone's free memory is idle once this tick has passed.
  PerZone<Tick> last_use_ USMM_GUARDED_BY(lock_) = {};
  Relaxed<std::uint64_t> allocations_;
  Relaxed<std::uint64_t> frees_;
  LiveLedger::Account account_;
  Queue::Link donor_link_{this};
  std::optional<Blocks> blocks_ USMM_GUARDED_BY(lock_);

  Commons* commons_ = nullptr;
  Queue::Link waiter_link_{this};
  Queue::Link host_link_{this};
  bool allows_hits_ USMM_GUARDED_BY(lock_) = false;
  Relaxed<bool> ordered_;
  PerZone<Relaxed<std::size_t>> held_bytes_;
  Relaxed<const StreamState*> stream_;
  std::shared_ptr<StreamState> shared_stream_ USMM_GUARDED_BY(lock_);
  Deferred<Address> inbox_;  // Only its counts of bytes are read without the lock.
  Relaxed<std::size_t> parked_bytes_;
  UnfencedRanges unfenced_ USMM_GUARDED_BY(lock_);  // Stale unless HasUnfencedFrees.
  // Of the blocks marked Blocks::kNoted.
  std::unordered_map<Address, SharedNotes> notes_ USMM_GUARDED_BY(lock_);
};

// The biased paths make no call, which spares them a stack frame.

inline Address Lane::TryAllocate(const Allocator* arena, StreamKey stream, std::size_t bytes) {
  const Address block = AllocateBiased(arena, stream, bytes);
  if (block != 0) [[likely]] {
    return block;
  }
  return AllocateUnbiased(arena, stream, bytes);
}

inline Address Lane::AllocateBiased(const Allocator* arena, StreamKey stream, std::size_t bytes) {
  const BiasedLock::BiasedGuard biased(lock_);
  if (!biased || !Serves(arena, stream) || !account_.CanAddQuietly(bytes)) [[unlikely]] {
    return 0;
  }
  lock_.AssumeHeld();
  const Address block = blocks_->TryAllocate(bytes);
  if (block != 0) [[likely]] {
    allocations_ += 1;
    account_.AddQuietly(bytes);
  }
  return block;
}

inline bool Lane::TryFreeBiased(StreamKey stream, Address block) {
  const BiasedLock::BiasedGuard biased(lock_);
  if (!biased || !FreesInOrderOn(stream) || !account_.CanSubtractQuietly() || !donor_link_.queued())
      [[unlikely]] {
    return false;
  }
  lock_.AssumeHeld();
  Blocks::Entry* entry = blocks_->FindUnflagged(block);
  if (entry == nullptr) [[unlikely]] {
    return false;
  }
  last_use_[Blocks::ZoneOf(*entry)] = timeline_->now();
  frees_ += 1;
  account_.SubtractQuietly(entry->bytes);
  blocks_->ReleaseUnder4GiB(*entry);
  return true;
}

}  // namespace usmm::internal

#endif  // USMM_LIB_ARENA_LANE_H_
