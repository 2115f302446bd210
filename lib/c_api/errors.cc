#include <exception>
#include <memory>
#include <new>

#include "absl/strings/str_cat.h"
#include "lib/base/at_load.h"
#include "lib/base/per_thread.h"
#include "lib/c_api/boundary.h"

namespace usmm::c_api {
namespace {

static_assert(USMM_ERROR_IO == static_cast<int>(ErrorCode::kIo));
static_assert(USMM_SHORTAGE_FRAGMENTATION == static_cast<int>(Shortage::kFragmentation));

constexpr usmm_error_t Plain(usmm_result_t code, const char* message) {
  usmm_error_t error{};
  error.code = code;
  error.message = message;
  error.driver_name = "";
  return error;
}

constexpr usmm_error_t kNoError = Plain(USMM_SUCCESS, "");
constexpr usmm_error_t kOutOfHeap = Plain(USMM_ERROR_OUT_OF_HEAP, "the C++ heap is exhausted");

thread_local constinit const usmm_error_t* last_error = &kNoError;
// Stands in for an error whose details there is no heap to keep.
thread_local constinit usmm_error_t brief_error = kNoError;

struct Kept {
  explicit Kept(Error kept) : error(std::move(kept)), view(ToC(error)) {}
  ~Kept() {
    if (last_error == &view) last_error = &kNoError;
  }

  const Error error;
  const usmm_error_t view;
};

using LastKept = internal::PerThread<Kept>;

USMM_CREATE_AT_LOAD(LastKept::Key());

template <typename MakeError>
usmm_result_t Keep(usmm_result_t code, const MakeError& make_error) noexcept {
  brief_error = Plain(code, usmm_result_string(code));
  last_error = &brief_error;
  try {
    Error error = make_error();
    error.code = static_cast<ErrorCode>(code);
    LastKept::Replace(std::make_unique<Kept>(std::move(error)));
    last_error = &LastKept::Find()->view;
    return code;
  } catch (const std::bad_alloc&) {
    return code;
  }
}

}  // namespace

usmm_error_t ToC(const Error& error) {
  return {.code = static_cast<usmm_result_t>(error.code),
          .message = error.message.c_str(),
          .driver_code = error.driver_code,
          .driver_name = error.driver_name.c_str(),
          .requested_bytes = error.requested_bytes,
          .limit_bytes = error.limit_bytes,
          .shortage = static_cast<usmm_shortage_t>(error.shortage),
          .live_bytes = error.live_bytes,
          .cached_bytes = error.cached_bytes,
          .pending_bytes = error.pending_bytes,
          .largest_free_bytes = error.largest_free_bytes};
}

usmm_result_t Fail(const Error& error) noexcept {
  return Keep(static_cast<usmm_result_t>(error.code), [&] { return error; });
}

usmm_result_t FailArgument(usmm_result_t code, const char* function, const char* name,
                           const char* problem) noexcept {
  return Keep(code, [&] { return Error({}, absl::StrCat(function, ": ", name, " ", problem)); });
}

usmm_result_t FailWithCurrentException() noexcept {
  try {
    throw;
  } catch (const std::bad_alloc&) {
    last_error = &kOutOfHeap;
    return USMM_ERROR_OUT_OF_HEAP;
  } catch (const std::exception& exception) {
    return Keep(USMM_ERROR_EXCEPTION, [&] { return Error({}, exception.what()); });
  } catch (...) {
    return Keep(USMM_ERROR_EXCEPTION, [] { return Error({}, "a callback threw an exception"); });
  }
}

}  // namespace usmm::c_api

const usmm_error_t* usmm_last_error() { return usmm::c_api::last_error; }

const char* usmm_result_string(usmm_result_t result) {
  switch (result) {
    case USMM_ERROR_NULL_HANDLE:
      return "null handle";
    case USMM_ERROR_NULL_POINTER:
      return "null pointer";
    case USMM_ERROR_INVALID_ENUM:
      return "invalid enumeration";
    case USMM_ERROR_OUT_OF_HEAP:
      return "out of heap";
    case USMM_ERROR_EXCEPTION:
      return "exception";
    default:
      return usmm::ToString(static_cast<usmm::ErrorCode>(result));
  }
}
