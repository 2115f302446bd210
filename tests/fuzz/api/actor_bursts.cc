// Runs of operations that chance would hardly ever put in a row. Each step counts as an operation.
#include <cstdint>

#include "tests/fuzz/api/actor.h"

namespace usmm::fuzz {

// So many frees that the later ones get no fence. The handle then dies, or goes quiet.
void Actor::RunOnBareHandle() {
  const int index = AnyQueue();
  const std::shared_ptr<Account> account = world_.AnyAccount(random_);
  const Queue& queue = queues_[index];
  if (queue.stream || queue.capturing || account->device != queue.device) return;
  ++g_tally.bare_runs;
  const std::size_t others = blocks_.size();
  const std::size_t depth = random_.OneOf({1, 4, 16});
  for (std::size_t frees = 65 + random_.Below(60); frees > 0; --frees, operations_done_ += 2) {
    AllocateOn(index, account);
    if (blocks_.size() >= others + depth) FreeOn(others + random_.Below(depth), index);
  }
  for (std::size_t i = blocks_.size(); i > others; --i) FreeOn(i - 1, index);
  if (random_.OneIn(2)) Replace(index);
}

// Each stream leaves a tiny block behind, which soon has to be a guest in another lane's hole.
void Actor::UseShortLivedStreams() {
  constexpr std::uintptr_t kGranule = kMiB / 16;
  if (world_.plan().style != Style::kManyStreams) return;
  const int index = AnyQueue();
  const std::shared_ptr<Account> account = world_.AnyAccount(random_);
  if (index < kFixedQueues || capture_origin_ >= 0) return;
  for (std::size_t left = 8 + random_.Below(40); left > 0; --left, operations_done_ += 3) {
    if (blocks_.size() >= world_.plan().blocks_per_thread) FreeAsync();
    Replace(index);
    const std::size_t count = blocks_.size();
    AllocateOn(index, account, 2 + random_.Below(random_.OneOf({256, 8192})), /*alignment=*/0);
    // A new lane's own memory begins with a granule.
    if (blocks_.size() > count && queues_[index].sort <= Sort::kCallbacks &&
        account->pool->strategy() == Strategy::kArena &&
        reinterpret_cast<std::uintptr_t>(blocks_.back().base) % kGranule != 0) {
      ++g_tally.guests;
    }
    if (random_.OneIn(2)) sim::RunQueuedWork(queues_[index].native);
  }
}

// Captures that follow each other closely, so that each finds the blocks and holes of the last.
void Actor::CaptureSeveral() {
  if (!world_.plan().captures || capture_origin_ >= 0) return;
  int origin = AnyQueue();
  const std::shared_ptr<Account> account = world_.AnyAccount(random_);
  for (std::size_t left = 2 + random_.Below(3); left > 0; --left) {
    if (random_.OneIn(3)) origin = AnyQueue();
    BeginCaptureOn(origin, account);
    if (capture_origin_ < 0) return;
    for (std::size_t steps = 5 + random_.Below(20); steps > 0; --steps, ++operations_done_) {
      if (random_.OneIn(3)) {
        AllocateOn(AnyQueue(), account);
      } else {
        (this->*random_.OneOf({&Actor::JoinGraphPool, &Actor::InheritBlock, &Actor::FreeAsync,
                               &Actor::FreeAsync, &Actor::ForkCapture, &Actor::UseElsewhere}))();
      }
    }
    EndCapture();
    LaunchGraph();
    LaunchGraph();
  }
}

// With no unfinished work, the waste rule has the fewest excuses.
void Actor::AllocateWhenIdle() {
  if (blocks_.size() >= world_.plan().blocks_per_thread) FreeAsync();
  const std::size_t half = std::size_t{1} << (world_.plan().largest_size_log2 - 1);
  sim::RunAllQueuedWork();
  const std::shared_ptr<Account>& account = world_.AnyAccount(random_);
  AllocateOn(AnyQueue(), account, half + random_.Below(half), /*alignment=*/0);
}

}  // namespace usmm::fuzz
