#include "usmm/result.h"

#include <array>
#include <cstddef>

#include "lib/base/at_load.h"
#include "lib/base/try.h"

namespace usmm {

const char* ToString(ErrorCode code) {
  switch (code) {
    case ErrorCode::kOk:
      return "ok";
    case ErrorCode::kInvalidSize:
      return "invalid size";
    case ErrorCode::kInvalidAlignment:
      return "invalid alignment";
    case ErrorCode::kInvalidArgument:
      return "invalid argument";
    case ErrorCode::kInvalidSetting:
      return "invalid setting";
    case ErrorCode::kForeignPointer:
      return "foreign pointer";
    case ErrorCode::kInteriorPointer:
      return "interior pointer";
    case ErrorCode::kAlreadyFreed:
      return "already freed";
    case ErrorCode::kOutOfBounds:
      return "out of bounds";
    case ErrorCode::kOutOfMemory:
      return "out of memory";
    case ErrorCode::kOutOfLocalMemory:
      return "out of local memory";
    case ErrorCode::kWrongDevice:
      return "wrong device";
    case ErrorCode::kUnsupportedKind:
      return "unsupported kind";
    case ErrorCode::kUnsupported:
      return "unsupported";
    case ErrorCode::kUnavailable:
      return "unavailable";
    case ErrorCode::kDriver:
      return "driver error";
    case ErrorCode::kDriverGone:
      return "driver gone";
    case ErrorCode::kCorruption:
      return "corruption";
    case ErrorCode::kIo:
      return "file error";
  }
  return "unknown error";
}

namespace internal {

void Throw(const std::shared_ptr<const Error>& error) { throw Exception(error); }

const Error& NoError() {
  static const Error& none = *new Error();
  return none;
}

Result<void> TerseFailure(ErrorCode code) {
  using Errors = std::array<std::shared_ptr<const Error>, static_cast<int>(ErrorCode::kIo) + 1>;
  static const Errors& errors = *[] {
    auto* made = new Errors;
    for (std::size_t i = 0; i < made->size(); ++i) {
      const auto each = static_cast<ErrorCode>(i);
      (*made)[i] = std::make_shared<const Error>(each, ToString(each));
    }
    return made;
  }();
  return Result<void>(errors[static_cast<std::size_t>(code)]);
}

USMM_CREATE_AT_LOAD(NoError());
USMM_CREATE_AT_LOAD(TerseFailure(ErrorCode::kIo));

}  // namespace internal
}  // namespace usmm
