// A worker process: answers each line of JSON on its input, a Job, with one of Figures.
//
//   usmm_bench_WORKER DEVICE
#include <cstdlib>
#include <exception>
#include <iostream>
#include <nlohmann/json.hpp>
#include <string>

#include "benchmarks/harness/job.h"
#include "benchmarks/harness/player.h"

namespace usmm::bench {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Job, allocator, device, kind, trace, cap_factor, cap_extra,
                                   passes, pattern, live, min_bytes, max_bytes, threads, streams,
                                   steps, touch, seconds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Figures, ns_per_pair, p999_ns, first_pass_ms, pin_ms,
                                   peak_live_bytes, peak_reserved_bytes, host_bytes_per_block)

namespace {

Figures Measure(const Job& job) {
  if (!job.trace.empty()) return MeasureTrace(job);
  return job.pattern == "pin" ? MeasurePinning(job) : MeasureChurn(job);
}

void Reply(const nlohmann::json& answer) { std::cout << answer << '\n' << std::flush; }

// Nothing catches an exception. A script that stops half way leaves blocks that no one can free, so
// the next job needs a new process anyway.
[[noreturn]] void ReportFailureAndExit() {
  try {
    if (const std::exception_ptr failure = std::current_exception())
      std::rethrow_exception(failure);
  } catch (const std::exception& failure) {
    Reply({{"error", failure.what()}});
  }
  std::_Exit(1);
}

}  // namespace
}  // namespace usmm::bench

int main(int argc, char** argv) {
  using usmm::bench::Reply;
  if (argc != 2) {
    std::cerr << "This is a part of benchmarks/run.py, which starts it.\n";
    return 2;
  }
  std::set_terminate(usmm::bench::ReportFailureAndExit);
  Reply({{"about", usmm::bench::DescribeWorker(argv[1])}});
  for (std::string line; std::getline(std::cin, line);) {
    const auto job = nlohmann::json::parse(line).get<usmm::bench::Job>();
    Reply(usmm::bench::Measure(job));
  }
}
