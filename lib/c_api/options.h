// Reads an options struct of any version of the C header.
#ifndef USMM_LIB_C_API_OPTIONS_H_
#define USMM_LIB_C_API_OPTIONS_H_

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "lib/c_api/boundary.h"

namespace usmm::c_api {

// Copies what the caller's struct has over the defaults in `options`. `given` may be null.
template <typename Options>
usmm_result_t ReadOptions(const char* function, const Options* given, Options& options) {
  if (given == nullptr) return USMM_SUCCESS;
  constexpr std::size_t kLargestEver = 512;
  std::size_t size = 0;
  std::memcpy(&size, given, sizeof size);
  // Zeros would be a poor default for several options, so a struct never set up is refused.
  // Every version's size is a multiple of the alignment, and so never ends inside a field.
  if (size == 0 || size > kLargestEver || size % alignof(Options) != 0) {
    return FailArgument(USMM_ERROR_INVALID_ARGUMENT, function, "options",
                        "did not start from its _OPTIONS_INIT macro");
  }
  const std::size_t known = std::min(size, sizeof options);
  const auto* bytes = reinterpret_cast<const unsigned char*>(given);
  if (std::any_of(bytes + known, bytes + size, [](unsigned char byte) { return byte != 0; })) {
    return FailArgument(USMM_ERROR_UNSUPPORTED, function, "options",
                        "sets a field that is newer than this library");
  }
  std::memcpy(&options, given, known);
  return USMM_SUCCESS;
}

}  // namespace usmm::c_api

#endif  // USMM_LIB_C_API_OPTIONS_H_
