// Fills with a pattern of any length, from a backend's two primitives: set and copy.
#ifndef USMM_LIB_FRONT_FILL_H_
#define USMM_LIB_FRONT_FILL_H_

#include <cstddef>
#include <span>

#include "lib/base/range.h"
#include "lib/streams/device_streams.h"

namespace usmm::internal {

struct FillTarget {
  Address to = 0;
  std::size_t pitch = 0;
  Extent2D extent;
};

// The arguments are valid: the pattern's length divides the bytes to fill.
Result<void> FillPattern(DeviceStreams& device, NativeStream stream, FillTarget target,
                         std::span<const unsigned char> pattern);

// Frees the host's copies of patterns that no stream would take, once the whole device has been
// seen to finish the work that reads them.
void DropFinishedTiles();

}  // namespace usmm::internal

#endif  // USMM_LIB_FRONT_FILL_H_
