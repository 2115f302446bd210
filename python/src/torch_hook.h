// The functions that PyTorch's pluggable allocator calls. usmm/torch.py installs them. They have C
// names so that it can find them, but they report failure as PyTorch expects: by throwing.
// Some leave out the last of the arguments that PyTorch passes.
#ifndef USMM_PYTHON_SRC_TORCH_HOOK_H_
#define USMM_PYTHON_SRC_TORCH_HOOK_H_

#include <cstddef>

#include "python/src/private_pools.h"
#include "usmm/export.h"

extern "C" {

// Finds what the hook needs in the PyTorch that is loaded. Returns null, or why it cannot.
USMM_API const char* usmm_torch_bind() noexcept;
// Completes the pluggable allocator, once it is PyTorch's current one.
USMM_API void usmm_torch_complete_allocator() noexcept;

// From the default device pool of "cuda:`device`", aligned to 512. Null only for no bytes.
USMM_API void* usmm_torch_alloc(std::size_t bytes, int device, void* stream);
// Frees in the order of the stream that allocated. If that is refused, as it is in guard mode after
// an overrun, the next allocation throws the reason.
USMM_API void usmm_torch_free(void* block) noexcept;

// Promises that `stream` is never destroyed, as PyTorch's own streams are not. Returns null, or why
// it is refused.
USMM_API const char* usmm_torch_adopt_stream(int device, void* stream) noexcept;

// Private pools; see private_pools.h. PyTorch calls the first three.
USMM_API void usmm_torch_begin_pool(int device, usmm::python::PoolId pool,
                                    usmm::python::StreamFilter filter);
USMM_API void usmm_torch_end_pool(int device, usmm::python::PoolId pool) noexcept;
USMM_API void usmm_torch_release_pool(int device, usmm::python::PoolId pool) noexcept;
// Tells that the current stream has just begun a capture.
USMM_API void usmm_torch_capture_began() noexcept;
// Tells that an attempt to end the current stream's capture has just failed.
USMM_API void usmm_torch_capture_failed() noexcept;

USMM_API void usmm_torch_empty_cache();

}  // extern "C"

#endif  // USMM_PYTHON_SRC_TORCH_HOOK_H_
