// The rules that every request meets, whatever its backend, kind, strategy or interface.
#ifndef USMM_LIB_FRONT_VALIDATION_H_
#define USMM_LIB_FRONT_VALIDATION_H_

#include <cstddef>
#include <string>

#include "lib/strategy/allocator.h"
#include "usmm/result.h"
#include "usmm/types.h"

namespace usmm::internal {

constexpr bool IsPowerOfTwoOrZero(std::size_t value) { return (value & (value - 1)) == 0; }

Result<void> CheckKind(const DeviceInfo& device, Kind kind);
Result<void> CheckAlignment(std::size_t alignment);
// The size is checked as asked, before any rounding.
Result<void> CheckRequest(const DeviceInfo& device, Kind kind, std::size_t bytes,
                          std::size_t alignment);
// count x size, or kInvalidSize if that overflows.
Result<std::size_t> CheckProduct(const DeviceInfo& device, Kind kind, std::size_t count,
                                 std::size_t size);

// Whether `address` is the start of the live block that was found for it. `action` is "free" or
// the like. It never throws.
Result<void> CheckBlockStart(const Block& block, Address address, const char* action);
// Whether `range` lies inside the block that was found for its start, if any was.
Result<void> CheckBounds(const Block& block, Range range, const char* action);
// The addresses from the first row's start to the last row's end.
Result<Range> CheckSpan(const void* address, std::size_t pitch, Extent2D extent,
                        const char* action);

// "2147483648 bytes (2 GiB)"
std::string DescribeBytes(std::size_t bytes);

}  // namespace usmm::internal

#endif  // USMM_LIB_FRONT_VALIDATION_H_
