// Writes and checks the marks of guard mode, through the backend, on a stream of its own.
#ifndef USMM_LIB_DIAGNOSTICS_CANARIES_H_
#define USMM_LIB_DIAGNOSTICS_CANARIES_H_

#include <initializer_list>
#include <memory>
#include <optional>
#include <vector>

#include "lib/base/range.h"
#include "lib/streams/device_streams.h"

namespace usmm::internal {

// Not thread-safe. No other work may be using the ranges.
class Canaries {
 public:
  explicit Canaries(DeviceStreams& device) : device_(device) {}

  Result<void> Write(std::initializer_list<Range> ranges);
  // The first byte that has changed since Write.
  Result<std::optional<Address>> FindDamage(Range range);

 private:
  Result<NativeStream> Stream();
  Result<void> Finish();

  DeviceStreams& device_;
  DeviceStreams::Handle stream_;
  std::vector<std::vector<unsigned char>> unfinished_reads_;  // The driver may still write to them.
};

}  // namespace usmm::internal

#endif  // USMM_LIB_DIAGNOSTICS_CANARIES_H_
