// The one place that decides what a freed block has to wait for.
//
// The hits in hits.h stand for its simplest answer: with no notes and no capture, a block
// waits for the stream that frees it and the one that allocated it.
#ifndef USMM_LIB_FRONT_DISPOSAL_H_
#define USMM_LIB_FRONT_DISPOSAL_H_

#include <cstdint>
#include <memory>

#include "lib/strategy/allocator.h"

namespace usmm::internal {

enum class FreeForm : std::uint8_t {
  kOnStream,  // FreeAsync
  kPlain,     // Free
  kIdle,      // FreeIdle
  kParked,    // Any of them, finished later. Which it was is no longer known.
};

// Fills in an empty `disposal`. `block` is from a pool, and `stream` is set for kOnStream.
Result<void> DecideWaits(const Block& block, FreeForm form, const ResolvedStream* stream,
                         Disposal& disposal);

// Makes DecideWaits cover the work of `stream`, for RecordUse.
Result<void> NoteUse(const Block& block, const ResolvedStream& stream);

}  // namespace usmm::internal

#endif  // USMM_LIB_FRONT_DISPOSAL_H_
