// How usmm reports failure: every call that can fail returns a Result.
//
//   usmm::Result<void*> block = pool.Allocate(bytes);
//   if (!block) {
//     std::cerr << block.error().message << '\n';
//     return;
//   }
//   Use(*block);
//
// Code that prefers exceptions takes the value unchecked: `*`, `->` and value() throw
// usmm::Exception on a failed Result. The library itself throws only std::bad_alloc, when the
// host's heap fails. The call has then changed nothing. Frees and destructors never throw.
#ifndef USMM_RESULT_H_
#define USMM_RESULT_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include "usmm/export.h"

namespace usmm {

enum class ErrorCode {
  kOk = 0,
  kInvalidSize,       // Zero, above MaxAllocSize, or a product that overflows.
  kInvalidAlignment,  // Not a power of two, or above kMaxAlignment.
  kInvalidArgument,
  kInvalidSetting,   // A USMM_ environment variable is malformed or unknown.
  kForeignPointer,   // Not memory of any usmm pool.
  kInteriorPointer,  // Inside a live block, but not its start.
  kAlreadyFreed,     // In a pool's memory, but in no live block.
  kOutOfBounds,      // A copy, fill or hint runs past its block.
  kOutOfMemory,
  kOutOfLocalMemory,  // A kernel needs more local memory than the device allows.
  kWrongDevice,       // The stream belongs to another device.
  kUnsupportedKind,   // The device has no memory of this kind.
  kUnsupported,       // The device or its driver lacks the feature.
  kUnavailable,       // No such device, or its driver cannot be loaded.
  kDriver,            // The driver failed; see Error::driver_code.
  kDriverGone,        // The process has forked or is exiting, so the driver cannot be called.
  kCorruption,        // Guard mode found a write outside a live block.
  kIo,                // A file cannot be read or written.
};

// Why a request ran out of memory.
enum class Shortage {
  kNone = 0,
  kCap,            // The pool's max_size leaves no room.
  kDeviceFull,     // The driver has no more to give.
  kFragmentation,  // Enough bytes are free in the pool, but they cannot be brought together.
};

struct Error {
  Error() = default;
  Error(ErrorCode error_code, std::string text) : code(error_code), message(std::move(text)) {}

  ErrorCode code = ErrorCode::kOk;
  std::string message;  // For people. It repeats the figures below that apply.

  // Set when a driver call is the cause, such as 2 and "CUDA_ERROR_OUT_OF_MEMORY".
  int driver_code = 0;
  std::string driver_name;

  // Set when a size is refused: what was asked, and the limit or cap that it met.
  std::size_t requested_bytes = 0;
  std::size_t limit_bytes = 0;

  // Set for kOutOfMemory. The figures are the pool's, as in PoolStats.
  Shortage shortage = Shortage::kNone;
  std::size_t live_bytes = 0;
  std::size_t cached_bytes = 0;
  std::size_t pending_bytes = 0;
  std::size_t largest_free_bytes = 0;
};

// Lower-case words for people, such as "invalid size".
USMM_API const char* ToString(ErrorCode code);

// Thrown when the value of a failed Result is taken.
class USMM_API Exception : public std::runtime_error {
 public:
  explicit Exception(std::shared_ptr<const Error> error)
      : std::runtime_error(error->message), error_(std::move(error)) {}

  const Error& error() const { return *error_; }

 private:
  std::shared_ptr<const Error> error_;
};

namespace internal {

[[noreturn]] USMM_API void Throw(const std::shared_ptr<const Error>& error);
USMM_API const Error& NoError();

// The part of a Result that does not depend on its value.
class Outcome {
 public:
  bool ok() const { return error_ == nullptr; }
  explicit operator bool() const { return ok(); }

  // On success, kOk and an Error that holds it.
  ErrorCode code() const { return ok() ? ErrorCode::kOk : error_->code; }
  const Error& error() const { return ok() ? NoError() : *error_; }

 protected:
  Outcome() = default;
  explicit Outcome(Error error) : error_(std::make_shared<const Error>(std::move(error))) {}
  explicit Outcome(std::shared_ptr<const Error> error) : error_(std::move(error)) {}

  void ThrowIfFailed() const {
    if (!ok()) Throw(error_);
  }

 private:
  std::shared_ptr<const Error> error_;
};

}  // namespace internal

// A T, or the Error that prevented it.
template <typename T>
class [[nodiscard]] Result : public internal::Outcome {
 public:
  template <typename U = T,
            typename = std::enable_if_t<std::is_convertible_v<U, T> &&
                                        !std::is_base_of_v<Outcome, std::decay_t<U>>>>
  Result(U&& value) : value_(std::in_place, std::forward<U>(value)) {}
  Result(Error error) : Outcome(std::move(error)) {}

  T& value() & { return ThrowIfFailed(), *value_; }
  const T& value() const& { return ThrowIfFailed(), *value_; }
  T value() && { return ThrowIfFailed(), *std::move(value_); }

  T& operator*() & { return value(); }
  const T& operator*() const& { return value(); }
  T operator*() && { return std::move(*this).value(); }
  T* operator->() { return &value(); }
  const T* operator->() const { return &value(); }

 private:
  std::optional<T> value_;
};

template <>
class [[nodiscard]] Result<void> : public internal::Outcome {
 public:
  Result() = default;
  Result(Error error) : Outcome(std::move(error)) {}
  // Shares an error that exists, and so allocates nothing.
  explicit Result(std::shared_ptr<const Error> error) : Outcome(std::move(error)) {}

  void value() const { ThrowIfFailed(); }
};

}  // namespace usmm

#endif  // USMM_RESULT_H_
