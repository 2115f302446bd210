// Writes and checks the marks of guard mode, through the backend, on a stream of its own.
#ifndef USMM_LIB_DIAGNOSTICS_CANARIES_H_
#define USMM_LIB_DIAGNOSTICS_CANARIES_H_

#include <array>
#include <cstddef>
#include <initializer_list>
#include <memory>
#include <optional>

#include "lib/base/range.h"
#include "lib/streams/device_streams.h"

namespace usmm::internal {

// Not thread-safe. No other work may be using the ranges.
class Canaries {
 public:
  static constexpr std::size_t kLongestRange = 4 * kKiB;

  explicit Canaries(DeviceStreams& device) : device_(device) {}

  Result<void> Write(std::initializer_list<Range> ranges);
  // The first byte that has changed since Write.
  Result<std::optional<Address>> FindDamage(Range range);

 private:
  Result<NativeStream> Stream();
  Result<void> Finish() noexcept;

  DeviceStreams& device_;
  DeviceStreams::Handle stream_;
  // A member, because the driver may still write to it after a wait that failed.
  std::array<unsigned char, kLongestRange> seen_ = {};
};

}  // namespace usmm::internal

#endif  // USMM_LIB_DIAGNOSTICS_CANARIES_H_
