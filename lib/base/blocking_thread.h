// Makes the driver calls that wait for a whole device, so that the caller can keep a time limit.
#ifndef USMM_LIB_BASE_BLOCKING_THREAD_H_
#define USMM_LIB_BASE_BLOCKING_THREAD_H_

#include <chrono>
#include <functional>
#include <memory>

#include "usmm/backend.h"

namespace usmm::internal {

// One call at a time, on a thread that exists only while it is in use. Destroying this waits for
// nothing. Not thread-safe.
class BlockingThread {
 public:
  class Worker;

  // Only when it is not busy. Returns as AwaitEndOrBlock does. A driver looks for captures as such
  // a call begins, so from then on the caller may safely begin one. `backend` lasts as long as
  // `call`.
  Result<void> Start(Backend& backend, std::function<Result<void>()> call);

  bool busy() const;
  // Returns once the call has ended, or is blocked inside the driver.
  void AwaitEndOrBlock() const;
  void AwaitEnd(std::chrono::steady_clock::duration limit) const;
  // Of the last call, once it has ended.
  Result<void> outcome() const;

 private:
  bool has_worker() const;

  std::shared_ptr<Worker> worker_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_BASE_BLOCKING_THREAD_H_
