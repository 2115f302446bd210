#include "lib/front/validation.h"

#include <string>

#include "lib/base/format.h"
#include "lib/base/host_heap.h"
#include "lib/base/try.h"
#include "usmm/text.h"

namespace usmm::internal {
namespace {

// The message opens with the code's name.
template <typename... Args>
Error Refusal(ErrorCode code, const absl::FormatSpec<Args...>& format, const Args&... args) {
  return {code, Format("%s: %s", ToString(code), Format(format, args...))};
}

Error AboveLimit(const DeviceInfo& device, Kind kind, const std::string& asked, std::size_t bytes) {
  const std::size_t limit = device.max_alloc_size[kind];
  Error error =
      Refusal(ErrorCode::kInvalidSize, "%s is above the MaxAllocSize of %s for %s memory on %s",
              asked, DescribeBytes(limit), ToString(kind), device.id);
  error.requested_bytes = bytes;
  error.limit_bytes = limit;
  return error;
}

Error NotLive(Address address, const char* action) {
  return Refusal(ErrorCode::kAlreadyFreed, "cannot %s %#x, which is in a pool but in no live block",
                 action, address);
}

Error NotAStart(ErrorCode fault, const Block& block, Address address, const char* action) {
  if (fault == ErrorCode::kAlreadyFreed) return NotLive(address, action);
  if (fault == ErrorCode::kForeignPointer) {
    return Refusal(fault, "cannot %s %#x, which no usmm pool allocated", action, address);
  }
  return Refusal(fault, "cannot %s %#x, which is at offset %d in the block of %s at %#x", action,
                 address, address - block.range.begin, DescribeBytes(block.range.size()),
                 block.range.begin);
}

}  // namespace

std::string DescribeBytes(std::size_t bytes) {
  if (bytes < kKiB) return Format("%d bytes", bytes);
  return Format("%d bytes (%s)", bytes, FormatSize(bytes));
}

Result<void> CheckKind(const DeviceInfo& device, Kind kind) {
  if (kind > Kind::kShared) {
    return Refusal(ErrorCode::kInvalidArgument, "%d is no kind of memory", static_cast<int>(kind));
  }
  if (device.max_alloc_size[kind] > 0) return {};
  return Refusal(ErrorCode::kUnsupportedKind, "%s has no %s memory", device.id, ToString(kind));
}

Result<void> CheckAlignment(std::size_t alignment) {
  if (IsPowerOfTwoOrZero(alignment) && alignment <= kMaxAlignment) return {};
  return Refusal(ErrorCode::kInvalidAlignment, "%d is not a power of two up to %s", alignment,
                 FormatSize(kMaxAlignment));
}

Result<void> CheckRequest(const DeviceInfo& device, Kind kind, std::size_t bytes,
                          std::size_t alignment) {
  if (bytes - 1 < device.max_alloc_size[kind]) [[likely]] {
    return CheckAlignment(alignment);
  }
  USMM_TRY(CheckKind(device, kind));
  if (bytes > 0) return AboveLimit(device, kind, DescribeBytes(bytes), bytes);
  Error error = Refusal(ErrorCode::kInvalidSize, "a block of %d bytes was requested", bytes);
  error.limit_bytes = device.max_alloc_size[kind];
  return error;
}

Result<std::size_t> CheckProduct(const DeviceInfo& device, Kind kind, std::size_t count,
                                 std::size_t size) {
  std::size_t bytes = 0;
  if (!__builtin_mul_overflow(count, size, &bytes)) return bytes;
  USMM_TRY(CheckKind(device, kind));
  return AboveLimit(device, kind, Format("%d x %d bytes overflows, and", count, size), SIZE_MAX);
}

Result<void> CheckBlockStart(const Block& block, Address address, const char* action) {
  if (block.owner != nullptr && address == block.range.begin) return {};
  ErrorCode fault =
      block.owner != nullptr ? ErrorCode::kInteriorPointer : ErrorCode::kForeignPointer;
  if (block.state == Block::State::kFreed) fault = ErrorCode::kAlreadyFreed;
  Result<void> refusal = TerseFailure(fault);
  IfHeapAllows([&] { refusal = NotAStart(fault, block, address, action); });
  return refusal;
}

Result<void> CheckBounds(const Block& block, Range range, const char* action) {
  if (block.state == Block::State::kFreed) return NotLive(range.begin, action);
  if (block.state == Block::State::kForeign || range.end <= block.range.end) return {};
  Error error =
      Refusal(ErrorCode::kOutOfBounds, "cannot %s %s at offset %d in the block of %s at %#x",
              action, DescribeBytes(range.size()), range.begin - block.range.begin,
              DescribeBytes(block.range.size()), block.range.begin);
  error.requested_bytes = range.size();
  error.limit_bytes = block.range.end - range.begin;
  return error;
}

Result<Range> CheckSpan(const void* address, std::size_t pitch, Extent2D extent,
                        const char* action) {
  if (address == nullptr) return Refusal(ErrorCode::kInvalidArgument, "cannot %s null", action);
  if (extent.width == 0 || extent.height == 0) {
    return Refusal(ErrorCode::kInvalidSize, "cannot %s 0 bytes", action);
  }
  if (pitch < extent.width) {
    return Refusal(ErrorCode::kInvalidSize, "the pitch of %d is below the width of %d", pitch,
                   extent.width);
  }
  std::size_t bytes = 0;
  if (__builtin_mul_overflow(pitch, extent.height, &bytes)) {
    return Refusal(ErrorCode::kInvalidSize, "%d rows of %d bytes overflow", extent.height, pitch);
  }
  Range span = {ToAddress(address), 0};
  if (__builtin_add_overflow(span.begin, bytes - (pitch - extent.width), &span.end)) {
    return Refusal(ErrorCode::kOutOfBounds, "cannot %s %s at %#x, past the last address", action,
                   DescribeBytes(bytes), span.begin);
  }
  return span;
}

}  // namespace usmm::internal
