// Process-wide conditions that send every request down the general path. They share one word, so
// the fast path pays one branch for all of them.
#ifndef USMM_LIB_BASE_PROCESS_FLAGS_H_
#define USMM_LIB_BASE_PROCESS_FLAGS_H_

#include <atomic>
#include <string>

#include "usmm/backend.h"

namespace usmm::internal {

enum class ProcessFlag : unsigned {
  kTracing = 1,
  kForked = 2,   // This is the child of a process that had loaded a GPU driver.
  kExiting = 4,  // Exit handlers are running, and the driver's may be next.
};

inline constinit std::atomic<unsigned> g_process_flags{0};

// How many forks lie between the program's start and this process. Only a fork's child changes it.
inline constinit std::atomic<unsigned> g_forks{0};
inline unsigned ForksSoFar() { return g_forks.load(std::memory_order_relaxed); }

inline bool AnyProcessFlag() { return g_process_flags.load(std::memory_order_relaxed) != 0; }
inline bool IsSet(ProcessFlag flag) { return (g_process_flags & static_cast<unsigned>(flag)) != 0; }
inline void Set(ProcessFlag flag) { g_process_flags |= static_cast<unsigned>(flag); }
inline void Clear(ProcessFlag flag) { g_process_flags &= ~static_cast<unsigned>(flag); }

inline bool DriversGone() { return IsSet(ProcessFlag::kForked) || IsSet(ProcessFlag::kExiting); }

// Whether the backend must not be called any more. What it holds is then left to the system.
inline bool IsGone(const Backend& backend) {
  return DriversGone() && !backend.survives_fork_and_exit();
}

inline Error DriverGoneError(const std::string& device) {
  return {ErrorCode::kDriverGone,
          device + (IsSet(ProcessFlag::kForked)
                        ? " cannot be used after fork; start the child with exec"
                        : " cannot be used while the process exits")};
}

}  // namespace usmm::internal

#endif  // USMM_LIB_BASE_PROCESS_FLAGS_H_
