// How many threads of this process can run at once.
#ifndef USMM_BACKENDS_COMMON_PROCESSORS_H_
#define USMM_BACKENDS_COMMON_PROCESSORS_H_

#include <cstddef>
#include <string>

namespace usmm::internal {

// The processors that this thread may run on, or fewer if a control group's quota pays for fewer.
// At least 1. `root` is put before /proc and /sys.
std::size_t UsableProcessors(const std::string& root = "");

}  // namespace usmm::internal

#endif  // USMM_BACKENDS_COMMON_PROCESSORS_H_
