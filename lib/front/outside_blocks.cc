#include "lib/front/outside_blocks.h"

#include <utility>

#include "lib/base/at_load.h"

namespace usmm::internal {

OutsideBlocks& OutsideBlocks::Get() {
  static OutsideBlocks& blocks = *new OutsideBlocks;
  return blocks;
}

bool OutsideBlocks::Add(OutsideBlock block) {
  const Lock lock(mutex_);
  ever_used_ = true;
  const auto next = by_end_.upper_bound(block.range.begin);
  if (next == by_end_.end() || next->second.range.begin >= block.range.end) {
    const Address end = block.range.end;
    by_end_.emplace(end, std::move(block));
    return true;
  }
  const bool same_import = block.kind == Kind::kDevice && next->second.kind == Kind::kDevice &&
                           next->second.range == block.range;
  if (same_import) ++next->second.references;
  return same_import;
}

std::optional<OutsideBlock> OutsideBlocks::Drop(Address address, Kind kind) {
  const Lock lock(mutex_);
  const auto found = by_end_.upper_bound(address);
  if (found == by_end_.end() || found->second.range.begin != address ||
      found->second.kind != kind) {
    return std::nullopt;
  }
  OutsideBlock block = found->second;
  if (--found->second.references == 0) by_end_.erase(found);
  return block;
}

std::optional<OutsideBlock> OutsideBlocks::Around(Address address) {
  if (!ever_used_) return std::nullopt;
  const Lock lock(mutex_);
  const auto found = by_end_.upper_bound(address);
  if (found == by_end_.end() || !found->second.range.Contains(address)) return std::nullopt;
  return found->second;
}

USMM_CREATE_AT_LOAD(OutsideBlocks::Get());

}  // namespace usmm::internal
