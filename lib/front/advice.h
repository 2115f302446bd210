// Keeps advice on shared memory to its own block, and ends it with the block.
//
// Drivers keep advice for whole pages, and for as long as the pool holds them. So only pages that
// lie wholly inside the block are advised, and its free takes the advice off again.
#ifndef USMM_LIB_FRONT_ADVICE_H_
#define USMM_LIB_FRONT_ADVICE_H_

#include "lib/strategy/allocator.h"

namespace usmm::internal {

// `block` is a shared block of a pool, and `range` lies in it.
Result<void> GiveAdvice(const Block& block, Range range, Advice advice);
Result<void> ClearAdvice(const Block& block);

}  // namespace usmm::internal

#endif  // USMM_LIB_FRONT_ADVICE_H_
