// Replays a trace on a fresh pool: once with growth, once warm, and once more timing each call.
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

// Slots are reused, so that the harness's array is as small as the set of live blocks.
Replay ToReplay(const trace::Trace& trace) {
  if (trace.blocks.empty() || trace.stream_count > UINT16_MAX) {
    throw std::runtime_error("the trace has no allocation, or more than 65535 streams");
  }
  Replay replay;
  std::vector<std::uint32_t> slot_of(trace.blocks.size());
  std::vector<std::uint32_t> vacant;
  for (const trace::Event& event : trace.events) {
    const trace::Block& block = trace.blocks[event.block];
    const auto on = static_cast<std::uint16_t>(event.stream == trace::kNoStream ? 0 : event.stream);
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
  const Replay replay = ToReplay(trace);
  const double cap = job.cap_factor * static_cast<double>(trace.peak_live_bytes);
  const std::unique_ptr<Player> player =
      MakePlayer({job, std::max<std::size_t>(trace.stream_count, 1),
                  static_cast<std::size_t>(cap) + job.cap_extra});
  std::vector<void*> slots(replay.slots);

  Figures figures;
  figures.peak_live_bytes = trace.peak_live_bytes;
  player->Synchronize();
  figures.first_pass_ms = 1e3 * player->Play(replay.script, slots.data());
  figures.peak_reserved_bytes = player->PeakReserved();
  CleanUp(*player, replay.leftovers, slots.data());
  if (job.passes >= 2) {
    const double seconds = player->Play(replay.script, slots.data());
    figures.ns_per_pair = {1e9 * seconds / static_cast<double>(trace.blocks.size())};
    CleanUp(*player, replay.leftovers, slots.data());
  }
  if (job.passes >= 3) {
    figures.p999_ns = Percentile999(player->PlayTimingEach(replay.script, slots.data()));
    CleanUp(*player, replay.leftovers, slots.data());
  }
  return figures;
}

}  // namespace usmm::bench
