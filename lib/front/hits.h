// The first of the two paths: a request that its stream's own memory serves, with no wait to decide
// and no observer to tell. Whatever a hit declines goes to the general path in PoolState, which is
// also the one that explains errors.
#ifndef USMM_LIB_FRONT_HITS_H_
#define USMM_LIB_FRONT_HITS_H_

#include <cstddef>

#include "lib/arena/arena.h"
#include "lib/base/process_flags.h"
#include "lib/driver/driver_allocator.h"
#include "lib/front/access.h"
#include "lib/front/pool_state.h"

namespace usmm::internal {

// Null on a miss.
inline void* TryAllocate(const PoolState& pool, std::size_t bytes, std::size_t alignment,
                         StreamRef stream) {
  StreamState& state = Access::Unwrap(stream);
  if (!pool.MayHit(bytes, alignment, state.watched)) return nullptr;
  if (state.type != StreamState::Type::kBorrowed) [[likely]] {
    return state.MayBeDiverted() ? nullptr : pool.allocator().TryAllocate(state.key, &state, bytes);
  }
  const StreamKey key = state.device.KeyForHit(Access::HandleOf(stream));
  return key != kNoStream ? pool.allocator().TryAllocate(key, nullptr, bytes) : nullptr;
}

// A free does not name its pool, so each strategy is asked whether the block is its own.
inline bool TryFree(Address block, StreamRef stream) {
  StreamState& state = Access::Unwrap(stream);
  if (AnyProcessFlag()) return false;
  // The stand-in for bare handles is never marked as used.
  if (state.used) [[likely]] {
    return !state.MayBeDiverted() &&
           (Arena::TryFree(state, block) || DriverAllocator::TryFree(state, block));
  }
  if (state.type != StreamState::Type::kBorrowed) return false;
  const NativeStream handle = Access::HandleOf(stream);
  const StreamKey key = state.device.KeyForHit(handle);
  return key != kNoStream && Arena::TryFreeBare(key, handle, block);
}

}  // namespace usmm::internal

#endif  // USMM_LIB_FRONT_HITS_H_
