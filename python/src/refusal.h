// How the frameworks see a refused request.
#ifndef USMM_PYTHON_SRC_REFUSAL_H_
#define USMM_PYTHON_SRC_REFUSAL_H_

#include "usmm/result.h"

namespace usmm::python {

// Both call a request larger than the device "out of memory", and programs that search for a batch
// size rely on that.
inline bool CountsAsOutOfMemory(const Error& error) {
  return error.code == ErrorCode::kOutOfMemory || error.code == ErrorCode::kInvalidSize;
}

}  // namespace usmm::python

#endif  // USMM_PYTHON_SRC_REFUSAL_H_
