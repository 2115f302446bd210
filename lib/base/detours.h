// Process-wide conditions that send every request down the general path. They share one word, so
// the fast path pays one branch for all of them.
#ifndef USMM_LIB_BASE_DETOURS_H_
#define USMM_LIB_BASE_DETOURS_H_

#include <atomic>
#include <string>

#include "usmm/backend.h"

namespace usmm::internal {

enum class Detour : unsigned {
  kTracing = 1,
  kForked = 2,   // This is the child of a process that had loaded a GPU driver.
  kExiting = 4,  // Exit handlers are running, and the driver's may be next.
};

inline constinit std::atomic<unsigned> g_detours{0};

// How many forks lie between the program's start and this process. Only a fork's child changes it.
inline constinit std::atomic<unsigned> g_forks{0};
inline unsigned ForksSoFar() { return g_forks.load(std::memory_order_relaxed); }

inline bool AnyDetour() { return g_detours.load(std::memory_order_relaxed) != 0; }
inline bool IsSet(Detour detour) { return (g_detours & static_cast<unsigned>(detour)) != 0; }
inline void Set(Detour detour) { g_detours |= static_cast<unsigned>(detour); }
inline void Clear(Detour detour) { g_detours &= ~static_cast<unsigned>(detour); }

inline bool DriversGone() { return IsSet(Detour::kForked) || IsSet(Detour::kExiting); }

// Whether the backend must not be called any more. What it holds is then left to the system.
inline bool IsGone(const Backend& backend) {
  return DriversGone() && !backend.survives_fork_and_exit();
}

inline Error DriverGoneError(const std::string& device) {
  return {ErrorCode::kDriverGone,
          device + (IsSet(Detour::kForked) ? " cannot be used after fork; start the child with exec"
                                           : " cannot be used while the process exits")};
}

}  // namespace usmm::internal

#endif  // USMM_LIB_BASE_DETOURS_H_
