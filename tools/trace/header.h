// Finds a trace's header: its line, its separator, and which column is where.
#ifndef USMM_TOOLS_TRACE_HEADER_H_
#define USMM_TOOLS_TRACE_HEADER_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "usmm/result.h"

namespace usmm::trace {

// The columns that are read. Those up to kStream are required.
enum Column {
  kOp,
  kId,
  kBytes,
  kStream,
  kKind,
  kAlignment,
  kTime,
  kTag,
  kPool,
  kAddress,
  kReserved,
  kNote,
  kColumnCount,
};

inline constexpr std::array<const char*, kColumnCount> kColumnNames = {
    "op",   "id",  "bytes", "stream",  "kind",     "alignment",
    "time", "tag", "pool",  "address", "reserved", "note"};

struct Header {
  static constexpr std::size_t kAbsent = SIZE_MAX;

  std::array<std::size_t, kColumnCount> positions{};
  std::size_t width = 0;  // Up to the last column that has a name, known or not.
  char separator = ',';
  std::uint32_t line = 1;
  std::size_t end = 0;  // The offset of the next line.
};

// `text` is the start of the file. Titles and notes above the header are skipped.
Result<Header> FindHeader(std::string_view text);

}  // namespace usmm::trace

#endif  // USMM_TOOLS_TRACE_HEADER_H_
