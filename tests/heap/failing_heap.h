// Replaces operator new in every form, so that a test can make it fail. The simulated driver's own
// allocations never fail.
#ifndef USMM_TESTS_HEAP_FAILING_HEAP_H_
#define USMM_TESTS_HEAP_FAILING_HEAP_H_

#include <cstdint>

namespace usmm::heap {

enum class Outage : std::uint8_t {
  kOnce,        // One allocation fails.
  kThread,      // So do this thread's later ones, until the FailingHeap is destroyed.
  kAllThreads,  // And those of every other thread.
};

// A failure to come. It may be spread over many calls, each under a FailingHeap.
struct Countdown {
  std::uint64_t left = 0;  // The allocation that takes it to 0 fails. At 0 none does.
  Outage outage = Outage::kOnce;
};

// While it lives, this thread's allocations count down. The innermost one holds.
class FailingHeap {
 public:
  explicit FailingHeap(Countdown& countdown);
  FailingHeap(const FailingHeap&) = delete;
  FailingHeap& operator=(const FailingHeap&) = delete;
  ~FailingHeap();

  bool failed() const { return failed_; }
  // For operator new: whether this thread's next allocation has to fail.
  static bool Refuses();

 private:
  Countdown& countdown_;
  FailingHeap* const outer_;
  bool failed_ = false;
};

// For a test's own code that usmm calls back.
class WorkingHeap {
 private:
  Countdown none_;
  const FailingHeap inner_{none_};
};

// How many countdowns have ended.
std::uint64_t Failures();

// Prints the stack of the allocation that last ended a countdown on this thread, for addr2line. A
// signal handler may call it.
void PrintLastFailure();

}  // namespace usmm::heap

#endif  // USMM_TESTS_HEAP_FAILING_HEAP_H_
