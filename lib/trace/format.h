// What the writer and the reader of traces agree on. docs/traces.md describes the format.
#ifndef USMM_LIB_TRACE_FORMAT_H_
#define USMM_LIB_TRACE_FORMAT_H_

#include <string_view>

namespace usmm::trace {

// Raised only when a reader of the previous version would misread a file. New columns are not such
// a change, because readers skip the columns that they do not know.
inline constexpr int kFormatVersion = 1;

// A spreadsheet runs a cell that starts with one of these as a formula, so such text is written
// behind an apostrophe. So is text that starts with an apostrophe, which makes the rule reversible.
inline bool NeedsApostrophe(std::string_view text) {
  return !text.empty() && std::string_view("=+-@\t\r'").find(text[0]) != std::string_view::npos;
}

}  // namespace usmm::trace

#endif  // USMM_LIB_TRACE_FORMAT_H_
