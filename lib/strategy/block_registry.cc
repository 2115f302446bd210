#include "lib/strategy/block_registry.h"

#include <algorithm>
#include <utility>

namespace usmm::internal {

BlockRegistry& BlockRegistry::OfDriverStrategy() {
  static BlockRegistry& registry = *new BlockRegistry;
  return registry;
}

BlockRegistry& BlockRegistry::OfGuardMode() {
  static BlockRegistry& registry = *new BlockRegistry;
  return registry;
}

BlockRegistry::Records::iterator BlockRegistry::Around(Address address) {
  const auto found = records_.upper_bound(address);
  const bool inside = found != records_.end() && found->second->allocation.Contains(address);
  return inside ? found : records_.end();
}

void BlockRegistry::Insert(std::unique_ptr<Record> record) {
  Tally& tally = *record->tally;
  const std::size_t bytes = record->block.size();
  const Address end = record->allocation.end;
  records_.emplace(end, std::move(record));
  tally.live_bytes += bytes;
  tally.live_blocks += 1;
  tally.peak_live_bytes = std::max(tally.peak_live_bytes, tally.live_bytes);
}

void BlockRegistry::Add(Range block, Range allocation, Tally& tally, StreamState* stream) {
  auto record = std::make_unique<Record>(Record{block, allocation, &tally, nullptr, {}});
  if (stream != nullptr) record->stream = stream->shared_from_this();
  const Lock lock(mutex_);
  ever_used_ = true;
  tally.allocations += 1;
  Insert(std::move(record));
}

void BlockRegistry::Restore(std::unique_ptr<Record> record) {
  const Lock lock(mutex_);
  Insert(std::move(record));
}

std::unique_ptr<BlockRegistry::Record> BlockRegistry::Remove(Address block) {
  const Lock lock(mutex_);
  const auto found = Around(block);
  if (found == records_.end() || found->second->block.begin != block) return nullptr;
  std::unique_ptr<Record> record = std::move(found->second);
  records_.erase(found);
  record->tally->live_bytes -= record->block.size();
  record->tally->live_blocks -= 1;
  removed_[removals_++ % removed_.size()] = block;
  return record;
}

void BlockRegistry::Bury(std::unique_ptr<Record> record) {
  const Range allocation = record->allocation;
  *record = {{}, allocation, nullptr, nullptr, {}};
  const Lock lock(mutex_);
  records_.emplace(allocation.end, std::move(record));
}

void BlockRegistry::Forget(Range allocation) {
  const Lock lock(mutex_);
  records_.erase(allocation.end);
}

Result<void> BlockRegistry::AddUse(Address block, std::shared_ptr<StreamState> stream) {
  const Lock lock(mutex_);
  const auto found = Around(block);
  if (found == records_.end()) return LostRace();
  AddOnce(found->second->uses, std::move(stream));
  return {};
}

Block BlockRegistry::Locate(Address address) {
  const Lock lock(mutex_);
  const auto found = Around(address);
  if (found == records_.end()) return {};
  const Record& record = *found->second;
  if (!record.block.Contains(address)) return {Block::State::kFreed, {}, nullptr, {}};
  return {Block::State::kLive, record.block, record.tally->allocator->pool(), record.uses};
}

Range BlockRegistry::AllocationOf(Address block) {
  const Lock lock(mutex_);
  const auto found = Around(block);
  return found != records_.end() ? found->second->allocation : Range();
}

bool BlockRegistry::WasRemoved(Address block) {
  const Lock lock(mutex_);
  return std::find(removed_.begin(), removed_.end(), block) != removed_.end();
}

void BlockRegistry::CopyFigures(const Tally& tally, PoolStats& stats) {
  const Lock lock(mutex_);
  stats.live_bytes = tally.live_bytes;
  stats.peak_live_bytes = tally.peak_live_bytes;
  stats.live_blocks = tally.live_blocks;
  stats.allocations = tally.allocations;
}

void BlockRegistry::ResetPeak(Tally& tally) {
  const Lock lock(mutex_);
  tally.peak_live_bytes = tally.live_bytes;
}

}  // namespace usmm::internal
