#include "lib/front/parked_frees.h"

#include <memory>
#include <optional>

#include "lib/base/host_heap.h"
#include "lib/base/try.h"
#include "lib/front/advice.h"
#include "lib/front/disposal.h"
#include "lib/streams/device_streams.h"

namespace usmm::internal {
namespace {

// The living graphs in whose captures a block was parked. They share one count, because a count for
// each would need memory.
constinit GraphTimeline::Count g_living_graphs = 0;

constinit GraphTimeline::Count g_never_zero = 1;

// Counts the graph that the stream is recording, and returns what its blocks wait for. Null if
// there is none. If the driver will not report the graph's end, they wait for good.
const GraphTimeline::Count* CountGraph(const StreamState& stream, NativeStream handle) {
  constexpr int kTries = 3;
  Captures* captures = stream.device.backend().captures();
  if (captures == nullptr || stream.type == StreamState::Type::kCallbacks ||
      !stream.device.IsUsable()) {
    return nullptr;
  }
  bool in_a_graph = false;
  for (int tries = 0; tries < kTries; ++tries) {
    if (!captures->MayBeCapturing(handle)) return nullptr;
    bool in_no_graph = false;
    bool counted = false;
    ++g_living_graphs;
    IfHeapAllows([&] {
      const Result<std::optional<std::uint64_t>> id = captures->CaptureId(handle);
      in_no_graph = id && !id->has_value();
      in_a_graph |= id && id->has_value();
      void (*const released)() = [] { --g_living_graphs; };
      counted = in_a_graph && captures->OnGraphReleased(handle, released).ok();
    });
    if (counted) return &g_living_graphs;
    --g_living_graphs;
    if (in_no_graph) return nullptr;
  }
  // A context that answers nothing has met a fault, and will launch no graph.
  return in_a_graph ? &g_never_zero : nullptr;
}

}  // namespace

Result<void> ParkedFrees::Park(const Block& block, const StreamState* stream, NativeStream handle) {
  const GraphTimeline::Count* graphs = nullptr;
  const auto add = [&](const GraphTimeline::Count* more) {
    if (more != nullptr && graphs != &g_never_zero) graphs = more;
  };
  if (stream != nullptr) add(CountGraph(*stream, handle));
  if (block.notes != nullptr) {
    for (const std::shared_ptr<StreamState>& use : block.notes->uses) {
      use->IfCapturing([&] { add(CountGraph(*use, use->native)); });
    }
  }
  const Lock lock(mutex_);
  if (!allocator_.Park(block.range.begin)) return LostRace();
  any_ = true;
  add(graphs_);
  graphs_ = graphs;
  return {};
}

std::size_t ParkedFrees::Finish() {
  std::size_t bytes = 0;
  const Lock lock(mutex_);
  IfHeapAllows([&] {
    bool any_left = false;
    for (const Block& block : allocator_.List(Allocator::Listing::kParked)) {
      const bool finished = FinishOne(block).ok();
      any_left |= !finished;
      if (finished) bytes += block.range.size();
    }
    if (any_left) return;
    any_ = false;
    graphs_ = nullptr;
  });
  return bytes;
}

Result<void> ParkedFrees::FinishOne(const Block& block) {
  USMM_TRY(ClearAdvice(block));
  Disposal disposal;
  USMM_TRY(DecideWaits(block, FreeForm::kParked, nullptr, disposal));
  if (graphs_ != nullptr) {
    const std::shared_ptr<const GraphTimeline::Count> count(std::shared_ptr<void>(), graphs_);
    disposal.after.push_back(Now(std::make_shared<GraphTimeline>(count)));
  }
  return allocator_.Free(block.range.begin, disposal);
}

}  // namespace usmm::internal
