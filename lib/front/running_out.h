// What a pool does after its strategy has found no memory: the later steps of the ladder, and the
// error that explains a failure.
#ifndef USMM_LIB_FRONT_RUNNING_OUT_H_
#define USMM_LIB_FRONT_RUNNING_OUT_H_

#include "lib/front/pool_state.h"

namespace usmm::internal {

// `failure` is the strategy's kOutOfMemory. Called with no lock held.
Result<void*> RunOut(PoolState& pool, Request request, const Error& failure);

// The strategy's kOutOfMemory, with the cause and the pool's figures.
Error ExplainShortage(PoolState& pool, std::size_t bytes, const Error& failure);

}  // namespace usmm::internal

#endif  // USMM_LIB_FRONT_RUNNING_OUT_H_
