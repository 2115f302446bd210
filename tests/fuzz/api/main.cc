// Fuzzes the whole interface on a simulated driver. docs/testing.md says how to run it.
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <thread>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "tests/fuzz/api/actor.h"
#include "tests/fuzz/api/world.h"

ABSL_FLAG(std::uint64_t, seed, 1, "The first episode's seed. Each further one adds 1.");
ABSL_FLAG(std::uint64_t, episodes, 100, "How many episodes to run, of 6,000 operations each.");
ABSL_FLAG(unsigned, seconds_until_hung, 120, "How long an episode may take.");
ABSL_FLAG(bool, verbose, false, "Print every operation, and stop at the one that causes a fault.");
ABSL_FLAG(bool, drop_waits, false, "Make the driver ignore usmm's waits, so that the run fails.");
ABSL_FLAG(bool, hide_blocks, false,
          "Hide live blocks from the waste check, so that they look like waste and the run fails.");
ABSL_FLAG(
    bool, immortal_graphs, false,
    "Capture also where the driver cannot report the end of a graph. Leaks then go unchecked.");
ABSL_FLAG(bool, heap_failures, true, "Make the host's heap fail in some episodes.");
ABSL_FLAG(bool, stalls, true, "Stall streams in some episodes, and check that no call waits.");
ABSL_FLAG(bool, kernel_faults, true, "End some episodes with a kernel that kills its context.");

namespace usmm::fuzz {

namespace {

constexpr std::uint64_t kOperationsPerEpisode = 6000;

void Act(World& world, std::uint64_t seed) {
  Actor actor(world, seed, absl::GetFlag(FLAGS_verbose));
  try {
    actor.Run(kOperationsPerEpisode / world.plan().threads);
  } catch (const std::exception& error) {
    Found(error.what());
  }
}

void RunEpisode(std::uint64_t seed) {
  alarm(absl::GetFlag(FLAGS_seconds_until_hung));
  World world(seed, {absl::GetFlag(FLAGS_drop_waits), absl::GetFlag(FLAGS_hide_blocks),
                     absl::GetFlag(FLAGS_immortal_graphs), absl::GetFlag(FLAGS_heap_failures),
                     absl::GetFlag(FLAGS_stalls), absl::GetFlag(FLAGS_kernel_faults)});
  std::vector<std::jthread> others;
  for (int i = 1; i < world.plan().threads; ++i) {
    others.emplace_back(Act, std::ref(world), ~seed * 4 + i);
  }
  Act(world, ~seed * 4);
}

void PrintReach() {
  // A page that cannot be mapped twice moves by a release and a creation, which this leaves out.
  const std::uint64_t maps = sim::Calls(sim::Call::kMap);
  const std::uint64_t moves = maps - std::min(maps, sim::Calls(sim::Call::kCreatePage));
  std::printf(
      "%ju growths checked, %ju of them beyond the tolerance and excused; %ju page moves, %ju "
      "captures in graph pools, %ju blocks passed between them, %ju runs on bare handles, %ju "
      "guests\n",
      std::uintmax_t{g_tally.growths}, std::uintmax_t{g_tally.growths_to_excuse},
      std::uintmax_t{moves}, std::uintmax_t{g_tally.joins},
      std::uintmax_t{g_tally.inherited_blocks}, std::uintmax_t{g_tally.bare_runs},
      std::uintmax_t{g_tally.guests});
}

}  // namespace
}  // namespace usmm::fuzz

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  static_cast<void>(usmm::ListDevices());
  if (sim::LoadedDriver().vendor == sim::Driver::Vendor::kNone) {
    std::fputs("Put a simulated driver's folder on LD_LIBRARY_PATH; see docs/testing.md.\n",
               stderr);
    return 2;
  }
  // The process ends here, so it is no matter what the handler interrupts.
  std::signal(SIGALRM, [](int) {
    using usmm::fuzz::g_tally;
    usmm::fuzz::Found(g_tally.context_dead      ? "a call waits for a dead context"
                      : g_tally.stalls_held > 0 ? "a call waits for stalled work"
                                                : "an episode hangs");
  });  // NOLINT(bugprone-signal-handler)
  const std::uint64_t episodes = absl::GetFlag(FLAGS_episodes);
  for (std::uint64_t i = 0; i < episodes; ++i)
    usmm::fuzz::RunEpisode(absl::GetFlag(FLAGS_seed) + i);
  usmm::fuzz::PrintReach();
  std::printf(
      "%ju operations, %ju driver calls, %ju of them failed, %ju heap failures, %ju stalls, %ju "
      "kernel faults: no fault\n",
      std::uintmax_t{episodes * usmm::fuzz::kOperationsPerEpisode}, std::uintmax_t{sim::Calls()},
      std::uintmax_t{sim::Totals().injected_failures}, std::uintmax_t{usmm::heap::Failures()},
      std::uintmax_t{usmm::fuzz::g_tally.stalls},
      std::uintmax_t{usmm::fuzz::g_tally.kernel_faults});
  return 0;
}
