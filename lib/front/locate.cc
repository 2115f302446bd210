#include "lib/front/locate.h"

#include "lib/arena/arena.h"
#include "lib/front/outside_blocks.h"
#include "lib/front/pool_state.h"
#include "lib/strategy/block_registry.h"

namespace usmm::internal {
namespace {

// A guarded block lies inside a block of its pool's strategy, so those are asked first.
Block LocateInPools(Address address) {
  if (BlockRegistry& guarded = BlockRegistry::OfGuardMode(); guarded.ever_used()) {
    if (Block block = guarded.Locate(address); block.state != Block::State::kForeign) return block;
  }
  if (Block block = Arena::Locate(address); block.state != Block::State::kForeign) return block;
  BlockRegistry& driver = BlockRegistry::OfDriverStrategy();
  return driver.ever_used() ? driver.Locate(address) : Block();
}

}  // namespace

Located Locate(Address address) {
  Located found = {LocateInPools(address)};
  if (found.owner != nullptr) {
    found.pool = &PoolOf(found);
    found.kind = found.pool->kind();
    found.device = &found.pool->device();
  } else if (found.state == Block::State::kForeign) {
    if (const std::optional<OutsideBlock> outside = OutsideBlocks::Get().Around(address)) {
      found = {
          {Block::State::kLive, outside->range}, nullptr, outside->kind, outside->device.get()};
    }
  }
  return found;
}

Located LocateExpectingBlock(Address address) {
  Located found = Locate(address);
  if (found.state == Block::State::kForeign &&
      (BlockRegistry::OfDriverStrategy().WasRemoved(address) ||
       BlockRegistry::OfGuardMode().WasRemoved(address))) {
    found.state = Block::State::kFreed;
  }
  return found;
}

}  // namespace usmm::internal
