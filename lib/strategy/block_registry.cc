#include "lib/strategy/block_registry.h"

#include <algorithm>
#include <utility>

#include "lib/base/at_load.h"
#include "lib/base/host_heap.h"
#include "lib/base/mutex.h"

namespace usmm::internal {

// Below, whatever may hold the last reference to a stream is declared before the guard: dropping
// one calls the driver, and so has to wait until the lock is released.

template <BlockRegistry& (*kRegistry)()>
BlockRegistry& BlockRegistry::Create() {
  const auto unlock = []() USMM_UNCHECKED_LOCKING { kRegistry().lock_.unlock(); };
  const auto lock = []() USMM_UNCHECKED_LOCKING { kRegistry().lock_.lock(); };
  AddForkHooks({lock, unlock, unlock});
  return *new BlockRegistry;
}

BlockRegistry& BlockRegistry::OfDriverStrategy() {
  static BlockRegistry& registry = Create<OfDriverStrategy>();
  return registry;
}

BlockRegistry& BlockRegistry::OfGuardMode() {
  static BlockRegistry& registry = Create<OfGuardMode>();
  return registry;
}

// Prepare grows the table. It never grows by itself, so that no insertion can fail.
BlockRegistry::BlockRegistry() {
  by_block_.max_load_factor(1e6F);
  by_block_.rehash(64);
}

BlockRegistry::Record* BlockRegistry::Around(Address address) {
  if (const auto exact = by_block_.find(address); exact != by_block_.end()) return &exact->second;
  IfHeapAllows([&] {
    while (unordered_ != nullptr) {
      Record& record = *unordered_;
      by_allocation_end_[record.allocation.end] = &record;
      Unlist(record);
      record.ordered = true;
    }
  });
  for (Record* record = unordered_; record != nullptr; record = record->next) {
    if (record->allocation.Contains(address)) return record;
  }
  const auto next = by_allocation_end_.upper_bound(address);
  const bool inside =
      next != by_allocation_end_.end() && next->second->allocation.Contains(address);
  return inside ? next->second : nullptr;
}

void BlockRegistry::Unlist(Record& record) {
  (record.prev != nullptr ? record.prev->next : unordered_) = record.next;
  if (record.next != nullptr) record.next->prev = record.prev;
}

BlockRegistry::Records::iterator BlockRegistry::Find(Address block, State state) {
  const auto found = by_block_.find(block);
  return found != by_block_.end() && found->second.state == state ? found : by_block_.end();
}

BlockRegistry::Removed BlockRegistry::Insert(Removed removed) {
  Record& record = removed.mapped();
  removed.key() = record.block.begin;
  Removed displaced;
  if (auto inserted = by_block_.insert(std::move(removed)); !inserted.inserted) {
    displaced = Extract(inserted.position);
    by_block_.insert(std::move(inserted.node));
  }
  record.ordered = false;
  record.prev = nullptr;
  record.next = std::exchange(unordered_, &record);
  if (record.next != nullptr) record.next->prev = &record;

  Tally& tally = *record.tally;
  if (record.state == State::kParked) tally.parked_bytes += record.block.size();
  if (record.state == State::kLive) {
    tally.live_bytes += record.block.size();
    tally.live_blocks += 1;
    tally.peak_live_bytes = std::max(tally.peak_live_bytes, tally.live_bytes);
  }
  return displaced;
}

BlockRegistry::Removed BlockRegistry::Extract(Records::iterator found) {
  Record& record = found->second;
  record.ordered ? (void)by_allocation_end_.erase(record.allocation.end) : Unlist(record);
  if (record.state == State::kParked) record.tally->parked_bytes -= record.block.size();
  if (record.state == State::kLive) {
    record.tally->live_bytes -= record.block.size();
    record.tally->live_blocks -= 1;
  }
  removed_[removals_++ % removed_.size()] = record.block.begin;
  return by_block_.extract(found);
}

BlockRegistry::Removed BlockRegistry::Prepare(Tally& tally) {
  const Guard guard(lock_);
  if (2 * by_block_.size() >= by_block_.bucket_count()) by_block_.rehash(4 * by_block_.size());
  if (tally.spares.empty()) tally.spares.push_back(NewNode<Records>());
  Removed spare = std::move(tally.spares.back());
  tally.spares.pop_back();
  spare.mapped().tally = &tally;
  return spare;
}

void BlockRegistry::Add(Removed prepared, Range block, Range allocation, StreamState* stream) {
  Record& record = prepared.mapped();
  record.block = block;
  record.allocation = allocation;
  if (record.stream.get() != stream) {
    record.stream = stream != nullptr ? stream->shared_from_this() : nullptr;
  }
  Removed displaced;
  const Guard guard(lock_);
  ever_used_ = true;
  record.tally->allocations += 1;
  displaced = Insert(std::move(prepared));
}

BlockRegistry::Removed BlockRegistry::Remove(Address block, State state) {
  const Guard guard(lock_);
  const auto found = Find(block, state);
  return found != by_block_.end() ? Extract(found) : Removed();
}

BlockRegistry::Removed BlockRegistry::RemoveQuickly(Address block, const StreamState& stream) {
  const Guard guard(lock_);
  const auto found = Find(block, State::kLive);
  if (found == by_block_.end()) return {};
  const Record& record = found->second;
  const bool quick = record.tally->quick && record.stream.get() == &stream && !record.notes;
  return quick ? Extract(found) : Removed();
}

void BlockRegistry::StopQuickRemoval(Tally& tally) {
  const Guard guard(lock_);
  tally.quick = false;
}

void BlockRegistry::RemoveAll(const Tally& tally) {
  const auto is_its = [&](const auto& entry) { return entry.second.tally == &tally; };
  for (;;) {
    Removed removed;  // It goes after the lock.
    const Guard guard(lock_);
    const auto found = std::find_if(by_block_.begin(), by_block_.end(), is_its);
    if (found == by_block_.end()) return;
    removed = Extract(found);
  }
}

void BlockRegistry::Restore(Removed removed) {
  Removed displaced;
  const Guard guard(lock_);
  displaced = Insert(std::move(removed));
}

void BlockRegistry::Recycle(Removed removed) {
  constexpr std::size_t kMostSpares = 1024;
  const Guard guard(lock_);
  std::vector<Removed>& spares = removed.mapped().tally->spares;
  if (spares.size() < kMostSpares) IfHeapAllows([&] { spares.push_back(std::move(removed)); });
}

Result<void> BlockRegistry::Annotate(Address block, NotesChange change) {
  const Guard guard(lock_);
  const auto found = Find(block, State::kLive);
  if (found == by_block_.end()) return LostRace();
  found->second.notes = Changed(found->second.notes, change);
  return {};
}

bool BlockRegistry::Park(Address block) {
  const Guard guard(lock_);
  const auto found = Find(block, State::kLive);
  if (found == by_block_.end()) return false;
  Removed removed = Extract(found);
  removed.mapped().state = State::kParked;
  Insert(std::move(removed));
  return true;
}

Block BlockRegistry::Describe(const Record& record) {
  return {Block::State::kLive, record.block, record.tally->allocator->owner(), record.stream,
          record.notes};
}

std::vector<Block> BlockRegistry::List(const Tally& tally, Allocator::Listing which) {
  const State state = which == Allocator::Listing::kLive ? State::kLive : State::kParked;
  std::vector<Block> blocks;
  const Guard guard(lock_);
  for (const auto& [address, record] : by_block_) {
    if (record.tally == &tally && record.state == state) blocks.push_back(Describe(record));
  }
  return blocks;
}

Block BlockRegistry::Locate(Address address) {
  const Guard guard(lock_);
  const Record* record = Around(address);
  if (record == nullptr) return {};
  const bool live = record->state == State::kLive && record->block.Contains(address);
  return live ? Describe(*record) : Block{Block::State::kFreed};
}

Range BlockRegistry::AllocationOf(Address block) {
  const Guard guard(lock_);
  const Record* record = Around(block);
  return record != nullptr ? record->allocation : Range();
}

bool BlockRegistry::WasRemoved(Address block) {
  const Guard guard(lock_);
  return std::find(removed_.begin(), removed_.end(), block) != removed_.end();
}

void BlockRegistry::CopyFigures(const Tally& tally, PoolStats& stats) {
  const Guard guard(lock_);
  stats.live_bytes = tally.live_bytes;
  stats.peak_live_bytes = tally.peak_live_bytes;
  stats.live_blocks = tally.live_blocks;
  stats.allocations = tally.allocations;
  stats.pending_bytes += tally.parked_bytes;
}

void BlockRegistry::ResetPeak(Tally& tally) {
  const Guard guard(lock_);
  tally.peak_live_bytes = tally.live_bytes;
}

USMM_CREATE_AT_LOAD(BlockRegistry::OfDriverStrategy());
USMM_CREATE_AT_LOAD(BlockRegistry::OfGuardMode());

}  // namespace usmm::internal
