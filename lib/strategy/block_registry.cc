#include "lib/strategy/block_registry.h"

#include <algorithm>
#include <utility>

#include "lib/base/at_load.h"
#include "lib/base/mutex.h"

namespace usmm::internal {

template <BlockRegistry& (*kRegistry)()>
BlockRegistry& BlockRegistry::Create() {
  const auto unlock = [] { kRegistry().lock_.unlock(); };
  AddForkHooks({[] { kRegistry().lock_.lock(); }, unlock, unlock});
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

BlockRegistry::Record* BlockRegistry::Around(Address address) {
  if (const auto exact = by_block_.find(address); exact != by_block_.end())
    return exact->second.get();
  for (; !unordered_.empty(); unordered_.pop_back()) {
    by_allocation_end_[unordered_.back()->allocation.end] = unordered_.back();
    unordered_.back()->position = kOrdered;
  }
  const auto next = by_allocation_end_.upper_bound(address);
  const bool inside =
      next != by_allocation_end_.end() && next->second->allocation.Contains(address);
  return inside ? next->second : nullptr;
}

void BlockRegistry::Insert(std::unique_ptr<Record> record) {
  Tally& tally = *record->tally;
  const Range block = record->block;
  record->position = unordered_.size();
  unordered_.push_back(record.get());
  by_block_.emplace(block.begin, std::move(record));
  tally.live_bytes += block.size();
  tally.live_blocks += 1;
  tally.peak_live_bytes = std::max(tally.peak_live_bytes, tally.live_bytes);
}

void BlockRegistry::Add(Range block, Range allocation, Tally& tally, StreamState* stream) {
  std::shared_ptr<StreamState>
      earlier_stream;  // Dropping it may call the driver, so it outlives the guard.
  const Guard guard(lock_);
  if (tally.spares.empty()) tally.spares.push_back(std::make_unique<Record>());
  std::unique_ptr<Record> record = std::move(tally.spares.back());
  tally.spares.pop_back();
  record->block = block;
  record->allocation = allocation;
  record->tally = &tally;
  if (record->stream.get() != stream) {
    earlier_stream =
        std::exchange(record->stream, stream != nullptr ? stream->shared_from_this() : nullptr);
  }
  ever_used_ = true;
  tally.allocations += 1;
  Insert(std::move(record));
}

void BlockRegistry::Restore(std::unique_ptr<Record> record) {
  const Guard guard(lock_);
  Insert(std::move(record));
}

std::unique_ptr<BlockRegistry::Record> BlockRegistry::Remove(Address block) {
  const Guard guard(lock_);
  const auto found = by_block_.find(block);
  return found != by_block_.end() ? Extract(found) : nullptr;
}

BlockRegistry::Removed BlockRegistry::RemoveQuickly(Address block, const StreamState& stream) {
  constexpr std::size_t kMostSpares = 1024;
  const Guard guard(lock_);
  const auto found = by_block_.find(block);
  if (found == by_block_.end()) return {};
  const Record& record = *found->second;
  if (!record.tally->quick || record.stream.get() != &stream || !record.uses.empty()) return {};
  const Removed removed = {record.block, record.allocation, record.tally};
  std::unique_ptr<Record> spare = Extract(found);
  if (removed.tally->spares.size() < kMostSpares) removed.tally->spares.push_back(std::move(spare));
  return removed;
}

void BlockRegistry::StopQuickRemoval(Tally& tally) {
  const Guard guard(lock_);
  tally.quick = false;
}

std::unique_ptr<BlockRegistry::Record> BlockRegistry::Extract(ByBlock::iterator found) {
  std::unique_ptr<Record> record = std::move(found->second);
  by_block_.erase(found);
  if (record->position == kOrdered) {
    by_allocation_end_.erase(record->allocation.end);
  } else {
    unordered_.back()->position = record->position;
    unordered_[record->position] = unordered_.back();
    unordered_.pop_back();
  }
  record->tally->live_bytes -= record->block.size();
  record->tally->live_blocks -= 1;
  removed_[removals_++ % removed_.size()] = record->block.begin;
  return record;
}

void BlockRegistry::Bury(std::unique_ptr<Record> record) {
  const Range allocation = record->allocation;
  *record = {{}, allocation, nullptr, nullptr, {}};
  const Guard guard(lock_);
  by_allocation_end_[allocation.end] = record.get();
  buried_[allocation.end] = std::move(record);
}

void BlockRegistry::Forget(Range allocation) {
  const Guard guard(lock_);
  by_allocation_end_.erase(allocation.end);
  buried_.erase(allocation.end);
}

Result<void> BlockRegistry::AddUse(Address block, std::shared_ptr<StreamState> stream) {
  const Guard guard(lock_);
  const auto found = by_block_.find(block);
  if (found == by_block_.end()) return LostRace();
  AddOnce(found->second->uses, std::move(stream));
  return {};
}

Block BlockRegistry::Locate(Address address) {
  const Guard guard(lock_);
  const Record* record = Around(address);
  if (record == nullptr) return {};
  if (!record->block.Contains(address)) return {Block::State::kFreed, {}, nullptr, {}};
  return {Block::State::kLive, record->block, record->tally->allocator->pool(), record->uses,
          record->stream != nullptr ? record->stream->capture : 0};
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
}

void BlockRegistry::ResetPeak(Tally& tally) {
  const Guard guard(lock_);
  tally.peak_live_bytes = tally.live_bytes;
}

USMM_CREATE_AT_LOAD(BlockRegistry::OfDriverStrategy());
USMM_CREATE_AT_LOAD(BlockRegistry::OfGuardMode());

}  // namespace usmm::internal
