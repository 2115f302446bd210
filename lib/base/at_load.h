#ifndef USMM_LIB_BASE_AT_LOAD_H_
#define USMM_LIB_BASE_AT_LOAD_H_

#include "lib/base/try.h"

// Calls a function with a local static as the library loads. If a thread were still initialising
// that static when another forks, the child would wait for it for ever.
#define USMM_CREATE_AT_LOAD(call) \
  [[maybe_unused]] static const bool USMM_JOIN(kCreated, __LINE__) = (static_cast<void>(call), true)

#endif  // USMM_LIB_BASE_AT_LOAD_H_
