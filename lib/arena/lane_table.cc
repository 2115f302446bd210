#include "lib/arena/lane_table.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "lib/base/host_heap.h"

namespace usmm::internal {

LaneTable::LaneTable(const Options& options)
    : ordered_(options.ordered),
      allows_hits_(options.allows_hits),
      mutex_(options.needed_after_fork) {
  commons_.arena = options.arena;
  commons_.rounding = options.rounding;
  const Lock lock(mutex_);
  MakeRoomForHint(kNoStream);
}

LaneTable::~LaneTable() {
  for (Lane* lane : lanes_) lane->Recycle();
}

void LaneTable::MakeRoomForHint(StreamKey stream) {
  constexpr std::size_t kFewestHints = 32;
  const std::size_t slot = stream % (StreamKey{1} << kStreamSlotBits);
  if (!hint_tables_.empty() && slot <= hint_mask_) return;
  Hints& hints = hint_tables_.emplace_back(std::max(kFewestHints, std::bit_ceil(slot + 1)));
  for (Lane* lane : lanes_) hints[lane->key() % hints.size()] = lane;
  hints_ = hints.data();
  hint_mask_ = hints.size() - 1;
}

void LaneTable::SetHint(Lane& lane) { hint_tables_.back()[lane.key() & hint_mask_] = &lane; }

Lane* LaneTable::Find(StreamKey stream) {
  if (Lane* hint = Hint(stream); hint != nullptr && hint->Serves(commons_.arena, stream))
    return hint;
  const Lock lock(mutex_);
  const auto found = by_key_.find(stream);
  if (found == by_key_.end()) return nullptr;
  SetHint(*found->second);
  return found->second;
}

Lane& LaneTable::Open(StreamState* stream) {
  if (Lane* known = Find(KeyOf(stream))) return *known;
  Lane::Options options;
  options.ordered = ordered_ && stream != nullptr && stream->in_order();
  options.allows_hits = allows_hits_ && (stream == nullptr || stream->stand_in == nullptr);
  if (stream != nullptr) options.stream = stream->shared_from_this();
  Lane& lane = Lane::Open(commons_, std::move(options));
  absl::Cleanup recycle = [&] { lane.Recycle(); };

  const Lock lock(mutex_);
  ReserveFor(lanes_, lanes_.size() + 1);
  MakeRoomForHint(lane.key());
  by_key_[lane.key()] = &lane;
  std::move(recycle).Cancel();
  SetHint(lane);
  size_ += 1;
  return *lanes_.emplace_back(&lane);
}

void LaneTable::RemoveIf(absl::FunctionRef<bool(const Lane&)> is_spent) {
  std::vector<Lane*> spent;
  spent.reserve(lanes_.size());
  {
    const Lock lock(mutex_);
    std::erase_if(lanes_, [&](Lane* lane) {
      if (!is_spent(*lane)) return false;
      spent.push_back(lane);
      return true;
    });
    for (const Lane* lane : spent) {
      past_allocations_ += lane->allocations();
      by_key_.erase(lane->key());
      size_ -= 1;
    }
  }
  for (Lane* lane : spent) lane->Recycle();
}

PoolStats LaneTable::Stats() {
  PoolStats stats;
  const Lock lock(mutex_);
  stats.allocations = past_allocations_;
  for (const Lane* lane : lanes_) {
    stats.live_bytes += lane->live_bytes();
    stats.pending_bytes += lane->pending_bytes();
    stats.graph_bytes += lane->graph_bytes();
    stats.live_blocks += lane->live_blocks();
    stats.allocations += lane->allocations();
  }
  stats.peak_live_bytes = std::max(commons_.ledger.peak(), stats.live_bytes);
  return stats;
}

}  // namespace usmm::internal
