// ROCm's hipStreamDestroy waits for the stream's work. So a busy stream is retired to a list, and
// destroyed by a later call that finds it idle.
#ifndef USMM_BACKENDS_HIP_RETIRED_STREAMS_H_
#define USMM_BACKENDS_HIP_RETIRED_STREAMS_H_

#include <cstddef>

#include "backends/common/gpu.h"
#include "backends/hip/api.h"
#include "backends/hip/context.h"

namespace usmm::internal::hip {

// The list is the process's, since a stream's work may outlast its backend. All of these are
// thread-safe.

// Creates a stream, and makes room for it on the list, so that retiring it needs no memory.
Result<hipStream_t> CreateRetirableStream(Gpu<Api>& gpu);
// Destroys such a stream now or later, without waiting.
void RetireStream(Gpu<Api>& gpu, hipStream_t stream);
// Looks at up to `limit` streams on the list, in turn, and destroys this device's idle ones.
void DestroyIdleStreams(Gpu<Api>& gpu, std::size_t limit);

}  // namespace usmm::internal::hip

#endif  // USMM_BACKENDS_HIP_RETIRED_STREAMS_H_
