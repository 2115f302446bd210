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

// Nearly every hit is on a Stream, in an arena, by the thread that the lane's lock favours. These
// two serve only that case, so that an entry point can inline them and keep the rest out of line.

inline void* TryAllocateBiased(const PoolState& pool, std::size_t bytes, std::size_t alignment,
                               StreamRef stream) {
  const StreamState& state = Access::Unwrap(stream);
  if (!state.used || !pool.MayHitAtOnce(bytes, alignment, state.watched) || state.MayBeDiverted())
      [[unlikely]] {
    return nullptr;
  }
  return pool.arena() != nullptr ? pool.arena()->TryAllocateBiased(state.key, bytes) : nullptr;
}

inline bool TryFreeBiased(Address block, StreamRef stream) {
  const StreamState& state = Access::Unwrap(stream);
  if (!state.used || AnyProcessFlag() || state.MayBeDiverted()) [[unlikely]] {
    return false;
  }
  return Arena::TryFreeBiased(state.key, block);
}

// Every hit. Null on a miss.
inline void* TryAllocate(const PoolState& pool, std::size_t bytes, std::size_t alignment,
                         StreamRef stream) {
  StreamState& state = Access::Unwrap(stream);
  if (!pool.MayHit(bytes, alignment, state.watched) || state.MayBeDiverted()) return nullptr;
  if (state.type != StreamState::Type::kBorrowed) return pool.TryAllocate(state.key, &state, bytes);
  const StreamKey key = state.device.KeyForHit(Access::HandleOf(stream));
  return key != kNoStream ? pool.TryAllocate(key, nullptr, bytes) : nullptr;
}

// A free does not name its pool, so each strategy is asked whether the block is its own.
inline bool TryFree(Address block, StreamRef stream) {
  StreamState& state = Access::Unwrap(stream);
  if (AnyProcessFlag()) return false;
  if (state.type == StreamState::Type::kBorrowed) {
    const NativeStream handle = Access::HandleOf(stream);
    const StreamKey key = state.device.KeyForHit(handle);
    return key != kNoStream && Arena::TryFreeBare(key, handle, block);
  }
  if (!state.used || state.MayBeDiverted()) return false;
  return Arena::TryFreeByAddress(state, block) || DriverAllocator::TryFree(state, block);
}

}  // namespace usmm::internal

#endif  // USMM_LIB_FRONT_HITS_H_
