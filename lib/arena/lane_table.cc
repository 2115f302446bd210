#include "lib/arena/lane_table.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "lib/base/host_heap.h"

namespace usmm::internal {
namespace {

constinit std::atomic<std::size_t> g_tables = 0;

}  // namespace

LaneTable::LaneTable(Lane::Options prototype, bool needed_after_fork)
    : hint_slot_(g_tables++ % StreamState::kLaneHints),
      prototype_(std::move(prototype)),
      mutex_(needed_after_fork) {
  prototype_.ledger = &ledger_;
}

LaneTable::~LaneTable() {
  for (const Row& row : rows_) row.lane->Recycle();
}

Lane* LaneTable::Find(StreamState* stream) {
  if (Lane* hint = Hint(stream); hint != nullptr && hint->Serves(prototype_.arena, stream)) {
    return hint;
  }
  const Lock lock(mutex_);
  const auto found = row_of_.find(stream);
  if (found == row_of_.end()) return nullptr;
  SetHint(stream, rows_[found->second].lane);
  return rows_[found->second].lane;
}

void LaneTable::SetHint(StreamState* stream, Lane* lane) {
  (stream != nullptr ? stream->lane_hints[hint_slot_] : plain_hint_) = lane;
}

LaneTable::Row& LaneTable::Open(StreamState* stream) {
  if (const auto found = row_of_.find(stream); found != row_of_.end()) return rows_[found->second];
  Lane::Options options = prototype_;
  options.ordered &= stream != nullptr && stream->in_order();
  options.quick &= stream == nullptr || stream->stand_in == nullptr;
  if (stream != nullptr) options.stream = stream->shared_from_this();
  Lane& lane = Lane::Open(std::move(options));
  absl::Cleanup recycle = [&] { lane.Recycle(); };

  const Lock lock(mutex_);
  ReserveFor(rows_, rows_.size() + 1);
  row_of_[stream] = rows_.size();
  std::move(recycle).Cancel();
  SetHint(stream, &lane);
  return rows_.emplace_back(Row{&lane});
}

void LaneTable::RemoveIf(absl::FunctionRef<bool(const Lane&)> is_spent) {
  std::vector<Lane*> spent;
  spent.reserve(rows_.size());
  {
    const Lock lock(mutex_);
    std::erase_if(rows_, [&](const Row& row) {
      if (!is_spent(*row.lane)) return false;
      past_allocations_ += row.lane->allocations();
      row_of_.erase(row.lane->stream());
      spent.push_back(row.lane);
      return true;
    });
    if (spent.empty()) return;
    for (std::size_t i = 0; i < rows_.size(); ++i) row_of_[rows_[i].lane->stream()] = i;
  }
  for (Lane* lane : spent) lane->Recycle();
}

PoolStats LaneTable::Stats() {
  PoolStats stats;
  const Lock lock(mutex_);
  stats.allocations = past_allocations_;
  for (const Row& row : rows_) {
    stats.live_bytes += row.lane->live_bytes();
    stats.pending_bytes += row.lane->pending_bytes();
    stats.live_blocks += row.lane->live_blocks();
    stats.allocations += row.lane->allocations();
  }
  stats.peak_live_bytes = std::max(ledger_.peak(), stats.live_bytes);
  return stats;
}

void LaneTable::ResetPeak() {
  const Lock lock(mutex_);
  ledger_.ResetPeak();
}

}  // namespace usmm::internal
