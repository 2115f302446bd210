// Tells a thread that is blocked from one that has merely not been given a processor.
#ifndef USMM_LIB_BASE_THREAD_PROBE_H_
#define USMM_LIB_BASE_THREAD_PROBE_H_

#include <chrono>
#include <ctime>

#include "absl/functional/function_ref.h"

namespace usmm::internal {

// Allocates nothing.
class ThreadProbe {
 public:
  static ThreadProbe OfThisThread();

  // Returns when `cancelled` holds, or when the thread stays asleep or has spun for a while, which
  // are the two ways in which drivers block.
  void AwaitBlocked(absl::FunctionRef<bool()> cancelled) const;

 private:
  enum class State { kUnknown, kRunnable, kAsleep };

  State QueryState() const;
  std::chrono::nanoseconds ProcessorTime() const;

  int id_ = 0;
  clockid_t clock_ = 0;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_BASE_THREAD_PROBE_H_
