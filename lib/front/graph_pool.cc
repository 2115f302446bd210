#include "usmm/graph_pool.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/host_heap.h"
#include "lib/base/try.h"
#include "lib/front/access.h"
#include "lib/front/pool_state.h"
#include "lib/front/process.h"

namespace usmm {
namespace internal {

// What the handles share. It is the first hold on the group's lifetime.
struct GraphPoolState {
  explicit GraphPoolState(std::shared_ptr<DeviceState> owner) : device(std::move(owner)) {}
  // The memory may next be needed inside a capture, where no fence can be recorded.
  ~GraphPoolState() {
    group->lifetime()->Release();
    if (device->streams().IsUsable())
      IfHeapAllows([&] { RequestFencesAndPoll(group->lifetime()->extensions()); });
  }

  const std::shared_ptr<DeviceState> device;
  const std::shared_ptr<CaptureGroup> group =
      std::make_shared<CaptureGroup>(std::make_shared<GraphLifetime>());
  Mutex join_mutex{/*needed_after_fork=*/false};  // So that captures that overlap see each other.
};

}  // namespace internal

using internal::Access;

Result<GraphPool> Device::CreateGraphPool() const {
  USMM_TRY(open_->state->streams().CheckDriver());
  if (!info().abilities.graph_capture) {
    return Error(ErrorCode::kUnsupported, absl::StrCat(info().id, " cannot capture graphs"));
  }
  return Access::Wrap(std::make_shared<internal::GraphPoolState>(open_->state));
}

Result<void> GraphPool::Join(StreamRef stream) const {
  USMM_TRY(state_->device->streams().CheckDriver());
  internal::DeviceStreams& device = Access::Unwrap(stream).device;
  if (&device != &state_->device->streams()) {
    return Error(ErrorCode::kWrongDevice,
                 absl::StrCat("wrong device: the stream is not from the Device (",
                              state_->device->info().id, ") that created the graph pool"));
  }
  const internal::Lock lock(state_->join_mutex);
  return device.JoinCapture(Access::Unwrap(stream), Access::HandleOf(stream),
                            Access::IsBorrowed(stream), state_->group, !blocks().empty());
}

std::vector<GraphPool::Block> GraphPool::blocks() const {
  std::vector<Block> blocks;
  for (const auto& pool : internal::Process::Get().Pools(&state_->device->streams())) {
    if (pool->IsGone()) continue;
    for (const internal::Block& block :
         pool->allocator().List(internal::Allocator::Listing::kLive)) {
      if (block.stream == nullptr || block.stream->capture != state_->group->number()) continue;
      blocks.push_back({internal::ToPointer(block.range.begin), block.range.size()});
    }
  }
  std::ranges::sort(blocks, std::less(), &Block::base);
  return blocks;
}

}  // namespace usmm
