// Host memory that is ready to be pinned: in huge pages where the system has them, and resident.
#ifndef USMM_BACKENDS_COMMON_RESIDENT_MEMORY_H_
#define USMM_BACKENDS_COMMON_RESIDENT_MEMORY_H_

#include <cstddef>

#include "usmm/result.h"

namespace usmm::internal {

inline constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;

// Maps zeroed memory at a multiple of kHugePageBytes, and faults it in on several threads. A forked
// child does not inherit it. It is kOutOfMemory, with nothing touched, if the machine or a control
// group has too little left. system::Unmap gives it back.
Result<void*> MapResident(std::size_t bytes);

}  // namespace usmm::internal

#endif  // USMM_BACKENDS_COMMON_RESIDENT_MEMORY_H_
