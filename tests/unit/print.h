// How the unit tests show usmm's own types in a failure.
#ifndef USMM_TESTS_UNIT_PRINT_H_
#define USMM_TESTS_UNIT_PRINT_H_

#include <ostream>
#include <vector>

#include "lib/base/range.h"

namespace usmm::internal {

using Ranges = std::vector<Range>;

inline void PrintTo(const Range& range, std::ostream* out) {
  *out << std::hex << "[0x" << range.begin << ", 0x" << range.end << ")" << std::dec;
}

}  // namespace usmm::internal

#endif  // USMM_TESTS_UNIT_PRINT_H_
