// What the actor does with streams and graphs.
#include <algorithm>
#include <memory>
#include <utility>

#include "tests/fuzz/api/actor.h"

namespace usmm::fuzz {
namespace {

// A scheduler of the caller's own. It keeps its stream for as long as usmm keeps the callbacks.
StreamCallbacks CallbacksFor(NativeStream native) {
  const std::shared_ptr<void> stream(
      native, [](sim::Handle unused) { UnlessDead([&] { sim::DestroyStream(unused); }); });
  const auto handle = [](std::uint64_t fence) { return reinterpret_cast<sim::Handle>(fence); };
  return {[stream] { return reinterpret_cast<std::uint64_t>(sim::CreateFence(stream.get())); },
          [handle](std::uint64_t fence) { return sim::HasFinished(handle(fence)); },
          [handle](std::uint64_t fence) { UnlessDead([&] { sim::DestroyFence(handle(fence)); }); }};
}

}  // namespace

Actor::Queue Actor::NewQueue(int index) {
  Queue queue;
  queue.serial = ++queues_made_;
  queue.sort = random_.OneOf({Sort::kCreated, Sort::kCreated, Sort::kCreated, Sort::kAdopted,
                              Sort::kCallbacks, Sort::kDefault, Sort::kBare, Sort::kBare,
                              Sort::kBareLegacy, Sort::kBarePerThread});
  if (index < kFixedQueues || (queue.sort >= Sort::kBare && !world_.plan().bare_handles)) {
    queue.sort = Sort::kCreated;
  }
  if (queue.sort == Sort::kDefault || queue.sort == Sort::kBareLegacy) {
    if (queue.sort == Sort::kDefault) queue.stream = world_.device(0).default_stream();
    return queue;
  }
  if (queue.sort == Sort::kBarePerThread) {
    queue.native = sim::kPerThreadStream;
    return queue;
  }
  queue.device = index < kFixedQueues ? index : random_.OneOf({0, 0, 0, 0, 0, 1});
  const Device& device = world_.device(queue.device);
  if (queue.sort != Sort::kCreated) {
    sim::SetCurrentContext(world_.context(queue.device));
    queue.native = sim::CreateStream(/*blocking=*/world_.plan().device_waits &&
                                     queue.sort != Sort::kCallbacks && random_.OneIn(3));
    sim::SetCurrentContext(world_.context(0));
  }
  if (queue.sort == Sort::kCallbacks) {
    const StreamCallbacks callbacks = CallbacksFor(queue.native);
    queue.stream = *heap_.Call([&] { return device.CreateStream(callbacks); });
  }
  while (!queue.stream && queue.sort != Sort::kBare) {
    const Result<Stream> stream = heap_.Call([&] {
      return queue.sort == Sort::kCreated ? device.CreateStream()
                                          : device.AdoptStream(queue.native);
    });
    if (!world_.Succeeded(stream)) continue;
    queue.stream = *stream;
    queue.native = stream->native();
  }
  return queue;
}

void Actor::Close(Queue& queue) {
  heap_.NoThrow([&] { queue.stream.reset(); });
  if (queue.sort == Sort::kAdopted || queue.sort == Sort::kBare) sim::DestroyStream(queue.native);
}

bool Actor::Usable(const Queue& queue) const {
  // The legacy stream would break the capture of a blocking stream, and two slots may name the same
  // per-thread stream.
  const bool aliased = queue.native == nullptr || queue.native == sim::kPerThreadStream;
  return !aliased || capture_origin_ < 0 || queue.capturing;
}

int Actor::AnyQueue() {
  // A page moves under unfinished work only for the stream that has freed it.
  if (world_.plan().style == Style::kPageMoves && !random_.OneIn(16)) {
    return capture_origin_ >= 0 ? capture_origin_ : 0;
  }
  const auto index = static_cast<int>(random_.Below(queues_.size()));
  if (capture_origin_ >= 0 && random_.OneIn(3)) return capture_origin_;
  return Usable(queues_[index]) ? index : 0;
}

bool Actor::Reaches(const Queue& queue, const Account& account) const {
  return account.kind != Kind::kDevice || account.device == queue.device || world_.plan().peers;
}

bool Actor::HomeIsCapturing(const Block& block) const {
  return block.home >= 0 && queues_[block.home].capturing;
}

StreamRef Actor::Ref(const Queue& queue) const {
  return queue.stream ? *queue.stream : world_.device(queue.device).Borrow(queue.native);
}

void Actor::ReplaceStream() {
  Replace(static_cast<int>(kFixedQueues + random_.Below(queues_.size() - kFixedQueues)));
}

void Actor::Replace(int index) {
  Queue& queue = queues_[index];
  if (queue.capturing || !Usable(queue)) return;
  // The blocks that the caller has to order move to a stream that stays.
  for (Block& block : blocks_) {
    if (block.home != index) continue;
    block.home = block.home_known ? -1 : queue.device;
    if (!block.home_known) sim::Wait(queues_[block.home].native, queue.native);
  }
  Close(queue);
  queue = NewQueue(index);
}

void Actor::SynchronizeStream() {
  const Queue& queue = queues_[AnyQueue()];
  if (!queue.capturing && queue.stream && queue.sort != Sort::kCallbacks && !stall_) {
    world_.Succeeded(heap_.Call([&] { return queue.stream->Synchronize(); }));
  }
}

void Actor::Progress() { sim::RunQueuedWork(queues_[AnyQueue()].native); }

void Actor::JoinStreams() {
  const Queue& waiter = queues_[AnyQueue()];
  const Queue& other = queues_[AnyQueue()];
  const auto plain = [](const Queue& queue) {
    return queue.stream && queue.sort != Sort::kCallbacks;
  };
  if (waiter.capturing == other.capturing && plain(waiter) && plain(other)) {
    world_.Succeeded(heap_.Call([&] { return waiter.stream->WaitFor(*other.stream); }));
  }
}

}  // namespace usmm::fuzz
