// The least that a device needs: plain allocation, in-order streams, and copies. This one's memory
// is the C heap, and each of its streams is a chain of threads that wait for each other.
//
// It has none of the optional abilities, so usmm carves slabs for it. All else comes from the front
// end: limits, checked frees, caps, statistics, stream-ordered reuse and traces.
#ifndef USMM_EXAMPLES_CUSTOM_BACKEND_HEAP_BACKEND_H_
#define USMM_EXAMPLES_CUSTOM_BACKEND_HEAP_BACKEND_H_

#include <memory>

#include "usmm/backend.h"

std::unique_ptr<usmm::Backend> NewHeapBackend();

#endif  // USMM_EXAMPLES_CUSTOM_BACKEND_HEAP_BACKEND_H_
