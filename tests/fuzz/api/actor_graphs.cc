// What the actor does with captures, graphs and graph pools.
#include <algorithm>
#include <memory>
#include <utility>

#include "tests/fuzz/api/actor.h"

namespace usmm::fuzz {

bool Actor::CanCapture(int index) const {
  const Queue& queue = queues_[index];
  const bool shared_blocking = queue.sort == Sort::kBarePerThread && !world_.plan().device_waits;
  return index >= kFixedQueues && queue.native != nullptr && queue.sort != Sort::kCallbacks &&
         !shared_blocking && !queue.capturing;
}

void Actor::BeginCapture() {
  const int index = AnyQueue();
  BeginCaptureOn(index, world_.AnyAccount(random_));
}

void Actor::BeginCaptureOn(int index, const std::shared_ptr<Account>& account) {
  if (!world_.plan().captures || capture_origin_ >= 0 || !CanCapture(index)) return;
  if (graphs_.size() >= 3) DestroyGraph();
  if (account->device != queues_[index].device) return;
  sim::BeginCapture(queues_[index].native,
                    random_.OneOf({sim::CaptureMode::kGlobal, sim::CaptureMode::kThreadLocal,
                                   sim::CaptureMode::kRelaxed}));
  capture_origin_ = index;
  capture_reads_older_blocks_ = false;
  capture_ = std::make_shared<Family>();
  capture_->device = account->device;
  queues_[index].capturing = true;
  // A wait for the whole device may break a capture until usmm has seen it.
  sim::StopFailing();
  if (random_.OneIn(2)) JoinGraphPool();
  AllocateOn(index, account);
}

void Actor::JoinGraphPool() {
  if (capture_origin_ < 0) return;
  const Queue& queue = queues_[random_.OneIn(2) ? capture_origin_ : AnyQueue()];
  // A graph pool needs a fence over the device for a bare handle's earlier work.
  const auto is_bare = [](const Queue& other) { return other.capturing && !other.stream; };
  if (!world_.plan().device_waits && std::ranges::any_of(queues_, is_bare)) return;
  SharedGraphs& shared = graph_pools_[random_.OneIn(4) ? 1 : 0];
  if (!shared.pool) {
    const Device& device = world_.device(capture_->device);
    shared.pool = *heap_.Call([&] { return device.CreateGraphPool(); });
    shared.family = std::make_shared<Family>();
    shared.family->device = capture_->device;
  }
  const auto join = [&] { return heap_.Call([&] { return shared.pool->Join(Ref(queue)); }); };
  const bool elsewhere = joined_ != nullptr && joined_ != shared.family;
  if (queue.device != shared.family->device || !queue.capturing || elsewhere) {
    return Check(!join(), "a graph pool took a stream that it cannot have");
  }
  while (!world_.Succeeded(join())) sim::StopFailing();
  if (std::exchange(joined_, shared.family) != nullptr) return;
  ++g_tally.joins;
  joined_->members.push_back(capture_);
}

// A later graph reads what an earlier one has left, and is the last to need it.
void Actor::InheritBlock() {
  // If the free failed, the block's later free would not be ordered after this read.
  if (joined_ == nullptr || world_.plan().failures) return;
  const int on = random_.OneIn(2) ? capture_origin_ : AnyQueue();
  const auto block = std::ranges::find_if(blocks_, [&](const Block& other) {
    return other.home < 0 && std::ranges::count(joined_->members, other.capture.lock()) > 0;
  });
  if (block == blocks_.end() || !queues_[on].capturing) return;
  ++g_tally.inherited_blocks;
  sim::Read(queues_[on].native, block->base, block->size);
  FreeOn(block - blocks_.begin(), on);
}

void Actor::DropGraphPool() {
  SharedGraphs& shared = graph_pools_[random_.Below(graph_pools_.size())];
  if (!shared.pool) return;
  const std::vector<GraphPool::Block> listed = heap_.Call([&] { return shared.pool->blocks(); });
  const auto is_its = [&](const Block& block) { return block.graph_pool.lock() == shared.family; };
  Check(std::cmp_equal(listed.size(), std::ranges::count_if(blocks_, is_its)),
        "a graph pool lists other blocks than its captures have left");
  heap_.NoThrow([&] { shared.pool.reset(); });
  shared.family.reset();
}

void Actor::NoteUse(const Block& block, const Queue& queue) const {
  if (world_.plan().threads > 1) return;
  if (!queue.stream) block.account->waste.NoteBareHandle();
  if (queue.capturing) block.account->waste.NoteGraphUse(block.base, block.size, capture_);
}

void Actor::ForkCapture() {
  const int index = AnyQueue();
  if (capture_origin_ < 0 || !CanCapture(index)) return;
  const Queue& origin = queues_[capture_origin_];
  if (queues_[index].device != origin.device) return;
  if (joined_ != nullptr && !queues_[index].stream && !world_.plan().device_waits) return;
  sim::Wait(queues_[index].native, origin.native);
  queues_[index].capturing = true;
}

void Actor::EndCapture() {
  if (capture_origin_ < 0) return;
  const Queue& origin = queues_[std::exchange(capture_origin_, -1)];
  for (const Queue& queue : queues_) {
    if (queue.capturing) sim::Wait(origin.native, queue.native);
  }
  sim::Handle graph = sim::EndCapture(origin.native);
  Check(graph != nullptr, "a capture was invalidated");
  graphs_.push_back({sim::Instantiate(graph), origin.device, std::exchange(capture_, nullptr),
                     std::exchange(joined_, nullptr)});
  sim::DestroyGraph(graph);
  for (Queue& queue : queues_) {
    // Whichever stream launches the graph comes after the writes to those blocks.
    if (std::exchange(queue.capturing, false) && capture_reads_older_blocks_) {
      sim::Wait(queues_[origin.device].native, queue.native);
    }
  }
  graphs_.back().after_fixed_queue = capture_reads_older_blocks_;
  for (Block& block : blocks_) {
    if (block.in_graph) block.home = -1;
  }
}

void Actor::LaunchGraph() {
  const Queue& queue = queues_[AnyQueue()];
  if (graphs_.empty() || queue.capturing) return;
  const Graph& graph = graphs_[random_.Below(graphs_.size())];
  if (queue.device != graph.device) return;
  // The graphs of a pool take turns, by way of the fixed queue.
  const NativeStream fixed = queues_[graph.device].native;
  if (graph.after_fixed_queue || graph.pool != nullptr) sim::Wait(queue.native, fixed);
  sim::Launch(graph.executable, queue.native);
  if (graph.pool != nullptr) sim::Wait(fixed, queue.native);
}

void Actor::DestroyGraph() {
  if (graphs_.empty()) return;
  std::swap(graphs_[random_.Below(graphs_.size())], graphs_.back());
  sim::DestroyGraph(graphs_.back().executable);
  graphs_.pop_back();
}

}  // namespace usmm::fuzz
