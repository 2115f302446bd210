// Applies a pool's release threshold for programs that never synchronise through usmm.
//
// A thread looks at the pool at the end of each period, and gives back what the requests of that
// period did not need. So a training loop keeps its memory, a program that goes quiet gives it up,
// and no request waits for a trim's streams. Giving slabs back takes a fence over the device, which
// would break a capture that usmm has not seen, so that part is left to the next request. While no
// thread can be started, all of it is.
#ifndef USMM_PYTHON_SRC_IDLE_TRIMMER_H_
#define USMM_PYTHON_SRC_IDLE_TRIMMER_H_

#include <atomic>
#include <chrono>
#include <cstddef>

#include "usmm/export.h"
#include "usmm/pool.h"

namespace usmm::python {

// Thread-safe. Once it has had a request, it must never be destroyed.
class USMM_API IdleTrimmer {
 public:
  explicit IdleTrimmer(const Pool& pool) : pool_(pool) {}

  // Call it before each request. The first one starts the thread.
  void NoteRequest(std::size_t bytes);
  // Call it after a request, by when usmm knows of any capture on its stream. It never throws.
  void FinishTrim();
  bool has_unfinished_trim() const { return left_to_keep_ != kUnlimited; }

 private:
  using Clock = std::chrono::steady_clock;

  void Start();
  void Run();
  // Ends a period, and returns how many bytes to keep, or kUnlimited if all were needed.
  std::size_t EndPeriod();
  // Ends a period, and returns how many bytes it gave back.
  std::size_t TrimUnneeded();
  void LeaveToARequest(std::size_t keep);

  const Pool pool_;
  std::atomic<bool> started_ = false;
  std::atomic<Clock::time_point> next_start_ = Clock::time_point::min();
  // A request's trim may wait, so after each that gave nothing back the next comes later.
  std::atomic<Clock::time_point> next_request_trim_ = Clock::time_point::min();
  std::atomic<std::chrono::milliseconds> request_trim_pause_ = std::chrono::milliseconds(0);
  std::atomic<std::size_t> left_to_keep_ = kUnlimited;  // The goal that the thread did not reach.
  std::atomic<std::size_t> finished_bytes_ = 0;  // What requests have given back in this period.
  // Live bytes in this period. Threads that race may lose an update, which costs at most a trim.
  std::atomic<std::size_t> most_live_ = 0;
  std::atomic<std::size_t> least_live_ = kUnlimited;
};

}  // namespace usmm::python

#endif  // USMM_PYTHON_SRC_IDLE_TRIMMER_H_
