// Stands in for fences over the whole device where the driver has none, as before CUDA 12.5 and on
// HIP. Those drivers can only block until the device is idle, so a thread of usmm's does that, and
// its return is the fence's end. Callers poll as for any fence, and keep their time limits.
#ifndef USMM_LIB_STREAMS_THREAD_FENCES_H_
#define USMM_LIB_STREAMS_THREAD_FENCES_H_

#include <memory>

#include "lib/streams/fences.h"

namespace usmm::internal {

std::unique_ptr<Fences> ThreadFences(std::shared_ptr<Backend> backend);

}  // namespace usmm::internal

#endif  // USMM_LIB_STREAMS_THREAD_FENCES_H_
