// How much memory this process may use, with its control groups counted.
#ifndef USMM_LIB_BASE_HOST_MEMORY_H_
#define USMM_LIB_BASE_HOST_MEMORY_H_

#include <cstddef>
#include <string>

namespace usmm::internal {

struct HostMemory {
  std::size_t total = 0;      // Physical memory, or the tightest cgroup limit.
  std::size_t available = 0;  // How much of that is free or reclaimable now.
};

// `root` is put before /proc and /sys.
HostMemory QueryHostMemory(std::size_t physical, const std::string& root = "");

}  // namespace usmm::internal

#endif  // USMM_LIB_BASE_HOST_MEMORY_H_
