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

// Counts the graph that the stream is recording, and says whether there is one. If the driver
// cannot report its end, it is counted for good.
bool CountGraph(const StreamState& stream, NativeStream handle) {
  Backend& backend = stream.device.backend();
  Captures* captures = backend.captures();
  if (captures == nullptr || stream.type == StreamState::Type::kCallbacks ||
      !stream.device.IsUsable() || !captures->MayBeCapturing(handle)) {
    return false;
  }
  bool capturing = true;
  IfHeapAllows([&] {
    const Result<std::optional<std::uint64_t>> id = captures->CaptureId(handle);
    capturing = !id || id->has_value();
  });
  if (!capturing) return false;
  ++g_living_graphs;
  void (*const released)() = [] { --g_living_graphs; };
  IfHeapAllows([&] { (void)captures->OnGraphReleased(handle, released); });
  return true;
}

}  // namespace

Result<void> ParkedFrees::Park(const Block& block, const StreamState* stream, NativeStream handle) {
  bool in_capture = stream != nullptr && CountGraph(*stream, handle);
  if (block.notes != nullptr) {
    for (const std::shared_ptr<StreamState>& use : block.notes->uses) {
      use->IfCapturing([&] { in_capture |= CountGraph(*use, use->native); });
    }
  }
  const Lock lock(mutex_);
  if (!allocator_.Park(block.range.begin)) return LostRace();
  any_ = true;
  any_in_capture_ |= in_capture;
  return {};
}

std::size_t ParkedFrees::Finish() {
  std::size_t bytes = 0;
  const Lock lock(mutex_);
  IfHeapAllows([&] {
    for (const Block& block : allocator_.List(Allocator::Listing::kParked)) {
      if (!FinishOne(block)) return;
      bytes += block.range.size();
    }
    any_ = false;
    any_in_capture_ = false;
  });
  return bytes;
}

Result<void> ParkedFrees::FinishOne(const Block& block) {
  USMM_TRY(ClearAdvice(block));
  Disposal disposal;
  USMM_TRY(DecideWaits(block, FreeForm::kParked, nullptr, disposal));
  if (any_in_capture_) {
    const std::shared_ptr<const GraphTimeline::Count> count(std::shared_ptr<void>(),
                                                            &g_living_graphs);
    disposal.after.push_back(Now(std::make_shared<GraphTimeline>(count)));
  }
  return allocator_.Free(block.range.begin, disposal);
}

}  // namespace usmm::internal
