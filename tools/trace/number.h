// Numbers as a spreadsheet or a person writes them into a cell.
#ifndef USMM_TOOLS_TRACE_NUMBER_H_
#define USMM_TOOLS_TRACE_NUMBER_H_

#include <cstdint>
#include <string_view>

#include "usmm/result.h"

namespace usmm::trace {

// `decimal_mark` is the one that the file most likely uses, '.' or ','. It only matters for a cell
// such as "1.024", which is refused where that mark could be either a decimal or a thousands mark.
// A message continues a sentence that begins with the cell.

// "1024", "0x400", "1,024", "1 024", "1024.00" or "1.024E+03".
Result<std::uint64_t> ParseWhole(std::string_view cell, char decimal_mark);

// The same forms, and fractions. Never negative, infinite or NaN.
Result<double> ParseReal(std::string_view cell, char decimal_mark);

}  // namespace usmm::trace

#endif  // USMM_TOOLS_TRACE_NUMBER_H_
