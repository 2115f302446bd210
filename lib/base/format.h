#ifndef USMM_LIB_BASE_FORMAT_H_
#define USMM_LIB_BASE_FORMAT_H_

#include <string>

#include "absl/strings/str_format.h"

namespace usmm::internal {

// In place of absl::StrFormat, which grows its string inside a destructor, and so ends the process
// if the heap fails.
template <typename... Args>
std::string Format(const absl::FormatSpec<Args...>& format, const Args&... args) {
  std::string text(absl::SNPrintF(nullptr, 0, format, args...), '\0');
  absl::SNPrintF(text.data(), text.size() + 1, format, args...);
  return text;
}

}  // namespace usmm::internal

#endif  // USMM_LIB_BASE_FORMAT_H_
