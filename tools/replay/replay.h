// Runs a trace through fresh pools of a device.
#ifndef USMM_TOOLS_REPLAY_REPLAY_H_
#define USMM_TOOLS_REPLAY_REPLAY_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tools/trace/reader.h"
#include "usmm/device.h"

namespace usmm::replay {

// A trace with more streams than this has them folded: on the CPU, each is a thread.
inline constexpr std::uint32_t kMostStreams = 1024;

struct Options {
  // What is unset follows the USMM_ settings. The cap applies to each kind's pool.
  std::optional<Strategy> strategy;
  std::optional<Backing> backing;
  std::optional<std::size_t> max_size;

  std::uint32_t spread = 0;  // Deals the blocks round-robin to this many streams, if not 0.
  bool plain = false;        // Allocate and Free, with no stream.
  int passes = 1;
  bool verify = false;

  trace::Layout* layout = nullptr;                   // Receives that of the last pass.
  std::function<void(double fraction)> on_progress;  // May be empty.
};

struct Outcome {
  struct PoolUse {
    Kind kind;
    Strategy strategy;
    PoolStats stats;
  };

  std::string device;
  std::size_t streams = 0;
  std::vector<PoolUse> pools;  // One for each kind in the trace.

  // In the last pass, as far as it got.
  std::size_t allocations = 0;
  std::size_t left_live = 0;
  std::size_t peak_live_bytes = 0;
  // Over all passes. The sum of the pools' peaks.
  std::size_t peak_reserved_bytes = 0;
  // For each pass: the time inside usmm's calls, divided by half their number.
  std::vector<double> ns_per_pair;

  bool verified = false;
  // The refusal or failed check that ended the replay. Its message names the line.
  std::optional<Error> failure;
};

// Fails if the pools or streams cannot be made. What goes wrong later is in Outcome::failure.
Result<Outcome> Run(const trace::Trace& trace, const Device& device, const Options& options);

}  // namespace usmm::replay

#endif  // USMM_TOOLS_REPLAY_REPLAY_H_
