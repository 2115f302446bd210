// What run.py asks of a worker process, and what it gets back. workers.py is the other end.
#ifndef USMM_BENCHMARKS_HARNESS_JOB_H_
#define USMM_BENCHMARKS_HARNESS_JOB_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace usmm::bench {

// The fields are those of Workload in plan.py, which describes them.
struct Job {
  std::string allocator;
  std::string device;
  std::string kind;

  std::string trace;
  double cap_factor = 0;
  std::size_t cap_extra = 0;
  int passes = 0;

  std::string pattern;
  std::uint32_t live = 0;
  std::size_t min_bytes = 0;
  std::size_t max_bytes = 0;
  std::uint32_t threads = 1;
  std::uint32_t streams = 1;
  std::size_t steps = 0;

  bool touch = false;
  double seconds = 0;
};

// A figure that does not apply stays 0.
struct Figures {
  std::vector<double> ns_per_pair;  // One for each round.
  double p999_ns = 0;               // Of single calls, with one reading of the clock in each.
  double first_pass_ms = 0;
  std::vector<double> pin_ms;  // One for each round.
  std::size_t peak_live_bytes = 0;
  std::size_t peak_reserved_bytes = 0;
  double host_bytes_per_block = 0;
};

Figures MeasureChurn(const Job& job);
Figures MeasurePinning(const Job& job);
Figures MeasureTrace(const Job& job);

}  // namespace usmm::bench

#endif  // USMM_BENCHMARKS_HARNESS_JOB_H_
