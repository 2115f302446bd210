#ifndef USMM_BACKENDS_CPU_ADDRESS_SANITIZER_H_
#define USMM_BACKENDS_CPU_ADDRESS_SANITIZER_H_

#include "usmm/backend.h"

namespace usmm::internal::cpu {

// Null unless the program runs under AddressSanitizer. usmm itself need not be built with it.
MemoryChecker* AddressSanitizer();

}  // namespace usmm::internal::cpu

#endif  // USMM_BACKENDS_CPU_ADDRESS_SANITIZER_H_
