#include "lib/front/parked_frees.h"

#include <memory>
#include <optional>
#include <utility>

#include "lib/base/at_load.h"
#include "lib/base/host_heap.h"
#include "lib/base/try.h"
#include "lib/front/advice.h"
#include "lib/front/disposal.h"
#include "lib/streams/device_streams.h"

namespace usmm::internal {
namespace {

// The graphs in whose captures a block was parked. They share one lifetime, because one for each
// would need memory.
GraphLifetime& ParkedGraphs() {
  static GraphLifetime& lifetime = *new GraphLifetime(/*holds=*/0);
  return lifetime;
}

GraphLifetime& Forever() {
  static GraphLifetime& lifetime = *new GraphLifetime;
  return lifetime;
}

USMM_CREATE_AT_LOAD(std::pair(&ParkedGraphs(), &Forever()));

// Counts the graph that the stream is recording, and returns what its blocks wait for. Null if
// there is none. If the driver will not report the graph's end, they wait for good.
GraphLifetime* CountGraph(const StreamState& stream, NativeStream handle) {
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
    ParkedGraphs().Hold();
    IfHeapAllows([&] {
      const Result<std::optional<std::uint64_t>> id = captures->CaptureId(handle);
      in_no_graph = id && !id->has_value();
      in_a_graph |= id && id->has_value();
      void (*const released)() = [] { ParkedGraphs().Release(); };
      counted = in_a_graph && captures->OnGraphReleased(handle, released).ok();
    });
    if (counted) return &ParkedGraphs();
    ParkedGraphs().Release();
    if (in_no_graph) return nullptr;
  }
  // A context that answers nothing has met a fault, and will launch no graph.
  return in_a_graph ? &Forever() : nullptr;
}

}  // namespace

Result<void> ParkedFrees::Park(const Block& block, const StreamState* stream, NativeStream handle) {
  GraphLifetime* graphs = nullptr;
  const auto add = [&](GraphLifetime* more) {
    if (more != nullptr && graphs != &Forever()) graphs = more;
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
    const std::shared_ptr<GraphLifetime> unowned(std::shared_ptr<void>(), graphs_);
    disposal.after.push_back(Now(std::make_shared<GraphTimeline>(unowned)));
  }
  return allocator_.Free(block.range.begin, disposal);
}

}  // namespace usmm::internal
