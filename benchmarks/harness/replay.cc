// Replays a trace on a fresh pool: once with growth, once warm, and once more timing each call.
// For the memory that it needs, a trace is played several times with no timing.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <vector>

#include "benchmarks/harness/common.h"
#include "benchmarks/harness/job.h"
#include "benchmarks/harness/player.h"
#include "tools/trace/reader.h"

namespace usmm::bench {
namespace {

struct Replay {
  Script script;
  Script leftovers;  // Frees the blocks that are live at the end.
  std::uint32_t slots = 0;
};

// Slots are reused, so that the harness's array is as small as the set of live blocks. With
// `dealt_to` above 1, blocks take turns on that many streams, and each is freed on its own.
Replay ToReplay(const trace::Trace& trace, std::uint32_t dealt_to) {
  if (trace.blocks.empty() || trace.stream_count > UINT16_MAX) {
    throw std::runtime_error("the trace has no allocation, or more than 65535 streams");
  }
  Replay replay;
  std::vector<std::uint32_t> slot_of(trace.blocks.size());
  std::vector<std::uint32_t> vacant;
  for (const trace::Event& event : trace.events) {
    const trace::Block& block = trace.blocks[event.block];
    const std::size_t recorded = event.stream == trace::kNoStream ? 0 : event.stream;
    const auto on = static_cast<std::uint16_t>(dealt_to > 1 ? event.block % dealt_to : recorded);
    std::uint32_t& slot = slot_of[event.block];
    if (event.op == trace::Op::kFree) {
      replay.script.push_back({block.bytes, slot, on, Call::kFree});
      vacant.push_back(slot);
      continue;
    }
    if (vacant.empty()) vacant.push_back(replay.slots++);
    slot = vacant.back();
    vacant.pop_back();
    replay.script.push_back({block.bytes, slot, on, Call::kAllocate});
    if (block.free_event == trace::kNeverFreed) {
      replay.leftovers.push_back({block.bytes, slot, on, Call::kFree});
    }
  }
  return replay;
}

}  // namespace

Figures MeasureTrace(const Job& job) {
  const trace::Trace trace = trace::Read(job.trace).value();
  const Replay replay = ToReplay(trace, job.streams);
  const double cap = job.cap_factor * static_cast<double>(trace.peak_live_bytes);
  const std::size_t streams =
      job.streams > 1 ? job.streams : std::max<std::size_t>(trace.stream_count, 1);
  const std::unique_ptr<Player> player =
      MakePlayer({job, streams, static_cast<std::size_t>(cap) + job.cap_extra});
  std::vector<void*> slots(replay.slots);

  const auto pass = [&] {
    const double seconds = job.pattern == "fill" ? player->PlayFilling(replay.script, slots.data())
                                                 : player->Play(replay.script, slots.data());
    CleanUp(*player, replay.leftovers, slots.data());
    return seconds;
  };

  Figures figures;
  figures.peak_live_bytes = trace.peak_live_bytes;
  player->Synchronize();
  if (job.pattern == "settle") {
    for (int done = 0; done < job.passes; ++done) pass();
    figures.peak_reserved_bytes = player->PeakReserved();
    return figures;
  }
  figures.first_pass_ms = 1e3 * pass();
  if (job.passes >= 2) {
    figures.ns_per_pair = {1e9 * pass() / static_cast<double>(trace.blocks.size())};
  }
  if (job.passes >= 3) {
    figures.p999_ns = Percentile999(player->PlayTimingEach(replay.script, slots.data()));
    CleanUp(*player, replay.leftovers, slots.data());
  }
  return figures;
}

}  // namespace usmm::bench
