#include "usmm/result.h"

#include "lib/base/at_load.h"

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

USMM_CREATE_AT_LOAD(NoError());

}  // namespace internal
}  // namespace usmm
