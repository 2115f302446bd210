#include "lib/front/outside_blocks.h"

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "lib/base/at_load.h"
#include "lib/base/try.h"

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

OutsideBlocks::ByEnd::iterator OutsideBlocks::Find(Address address, Kind kind) {
  const auto found = by_end_.upper_bound(address);
  const bool matches =
      found != by_end_.end() && found->second.range.begin == address && found->second.kind == kind;
  return matches ? found : by_end_.end();
}

std::optional<OutsideBlock> OutsideBlocks::Drop(Address address, Kind kind) noexcept {
  const Lock lock(mutex_);
  const auto found = Find(address, kind);
  if (found == by_end_.end()) return std::nullopt;
  OutsideBlock block = found->second;
  if (--found->second.references == 0) by_end_.erase(found);
  return block;
}

void OutsideBlocks::DropImports(const std::string& device_id, const IpcHandle& handle) {
  ByEnd dropped;  // Their devices go after the lock.
  const Lock lock(mutex_);
  for (auto next = by_end_.begin(); next != by_end_.end();) {
    const OutsideBlock& block = next->second;
    const auto entry = next++;
    if (block.kind == Kind::kDevice && block.handle == handle &&
        block.device->info().id == device_id) {
      dropped.insert(by_end_.extract(entry));
    }
  }
}

Result<bool> OutsideBlocks::Unregister(
    Address address, absl::FunctionRef<Result<void>(const OutsideBlock&)> unregister) {
  ByEnd::node_type node;
  {
    const Lock lock(mutex_);
    const auto found = Find(address, Kind::kHost);
    if (found == by_end_.end()) return false;
    node = by_end_.extract(found);
  }
  absl::Cleanup put_back = [&] {
    const Lock lock(mutex_);
    by_end_.insert(std::move(node));
  };
  USMM_TRY(unregister(node.mapped()));
  std::move(put_back).Cancel();
  return true;
}

std::optional<OutsideBlock> OutsideBlocks::Around(Address address) noexcept {
  if (!ever_used_) return std::nullopt;
  const Lock lock(mutex_);
  const auto found = by_end_.upper_bound(address);
  if (found == by_end_.end() || !found->second.range.Contains(address)) return std::nullopt;
  return found->second;
}

USMM_CREATE_AT_LOAD(OutsideBlocks::Get());

}  // namespace usmm::internal
