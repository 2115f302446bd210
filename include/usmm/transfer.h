// Copies, fills and hints, in stream order and checked against the bounds of their blocks.
//
//   const float one = 1;
//   usmm::Fill(block, count * sizeof one, &one, sizeof one, stream).value();
//   usmm::Copy(host.data(), block, count * sizeof one, stream).value();
//   stream.Synchronize().value();
//
// A range that runs past a live block is kOutOfBounds, and one that starts in a pool's free memory
// is kAlreadyFreed. Memory that usmm does not know is passed to the driver unchecked, and must stay
// valid until the stream has done the work. A size of 0 is kInvalidSize.
#ifndef USMM_TRANSFER_H_
#define USMM_TRANSFER_H_

#include <cstddef>

#include "usmm/export.h"
#include "usmm/result.h"
#include "usmm/stream.h"
#include "usmm/types.h"

namespace usmm {

// The bytes read and the bytes written must not overlap.
USMM_API Result<void> Copy(void* to, const void* from, std::size_t bytes, StreamRef stream);
USMM_API Result<void> Copy2D(void* to, std::size_t to_pitch, const void* from,
                             std::size_t from_pitch, Extent2D extent, StreamRef stream);

// Repeats a pattern of any length that divides the bytes filled. In 2D it runs on from row to row.
// The pattern is read before the call returns. Another device's memory needs peer access.
USMM_API Result<void> Fill(void* to, std::size_t bytes, const void* pattern,
                           std::size_t pattern_size, StreamRef stream);
USMM_API Result<void> Fill2D(void* to, std::size_t pitch, Extent2D extent, const void* pattern,
                             std::size_t pattern_size, StreamRef stream);

// Hints for shared blocks. They are ignored for other memory, and where the device lacks them.
// "Device" is the stream's device for Prefetch, and the block's for Advise. Advice applies to the
// pages that the block has to itself, and ends when it is freed.
USMM_API Result<void> Prefetch(const void* address, std::size_t bytes, Location to,
                               StreamRef stream);
USMM_API Result<void> Advise(const void* address, std::size_t bytes, Advice advice);

}  // namespace usmm

#endif  // USMM_TRANSFER_H_
