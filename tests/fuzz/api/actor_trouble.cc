// What the actor makes go wrong: driver calls, the host's heap, work that stalls, and a kernel that
// kills its context. A call that waits when it must not never returns, which the alarm reports.
#include <chrono>
#include <cstdio>
#include <optional>
#include <utility>

#include "tests/fuzz/api/actor.h"

namespace usmm::fuzz {
namespace {

bool IsTheKernelsFault(const internal::Outcome& outcome) {
  return outcome.code() == ErrorCode::kDriver &&
         outcome.error().driver_code == static_cast<int>(sim::Status::kIllegalAddress);
}

// A call that needs no driver may still succeed in a dead context.
bool Survived(const internal::Outcome& outcome,
              std::source_location where = std::source_location::current()) {
  Check(outcome.ok() || IsTheKernelsFault(outcome), outcome.error().message, where);
  return outcome.ok();
}

}  // namespace

void Actor::InjectFailure() {
  if (!world_.plan().failures) return;
  sim::Fail(sim::Call::kAny,
            {.status = random_.OneOf({sim::Status::kUnknown, sim::Status::kOutOfMemory}),
             .skip = random_.Below(50),
             .times = 1 + random_.Below(2),
             .spare_cleanup = true});
}

void Actor::InjectHeapFailure() {
  if (!world_.plan().heap_failures) return;
  heap_.FailLater({1 + random_.Below(random_.OneOf({3, 30})),
                   random_.OneOf({heap::Outage::kOnce, heap::Outage::kThread})});
}

// The actor goes on as usual while the stall lasts, except that it asks for no wait.
void Actor::Stall() {
  if (!world_.plan().stalls || stall_ || capture_origin_ >= 0) return;
  ++g_tally.stalls;
  ++g_tally.stalls_held;
  operations_until_release_ = random_.Below(100);
  if (random_.OneIn(4)) {
    sim::Handle unknown = sim::CreateStream();
    stall_.emplace(sim::Stall(unknown));
    sim::DestroyStream(unknown);
  } else {
    const auto index = static_cast<int>(random_.Below(queues_.size()));
    stall_.emplace(sim::Stall(queues_[index].native));
    AllocateOn(index, world_.AnyAccount(random_));
    FreeAsync();
    if (index >= kFixedQueues && !random_.OneIn(4)) Replace(index);
  }
  // The calls that would have reason to wait are too rare to leave to chance.
  for (const auto call : {&Actor::Free, &Actor::Free, &Actor::Spill, &Actor::Trim, &Actor::Retune,
                          &Actor::ReplacePool, &Actor::UseAnotherDevice}) {
    if (random_.OneIn(2)) (this->*call)();
  }
}

void Actor::EndStall() {
  if (!stall_) return;
  if (verbose_) std::puts("    the stall ends");
  stall_.reset();
  --g_tally.stalls_held;
}

// Opens a device, and closes it with a free still pending.
void Actor::UseAnotherDevice() {
  if (world_.plan().failures || !world_.plan().device_waits) return;
  std::optional<Device> device = *heap_.Call([&] { return world_.OpenAnother(0); });
  Account account;
  PoolOptions options = world_.AnyPoolOptions(random_, account);
  options.wait_limit = {};
  std::optional<Pool> pool = *heap_.Call([&] { return device->CreatePool(account.kind, options); });
  const std::size_t size = AnySize(*pool);
  if (const Result<void*> block = heap_.Call([&] { return pool->Allocate(size); })) {
    sim::Write(queues_[0].native, *block, size);
    world_.Succeeded(heap_.NoThrow([&] { return usmm::Free(*block); }));
  }
  heap_.NoThrow([&] { device.reset(), pool.reset(); });
}

// A request needs memory whose free is behind the faulting kernel, and may wait an hour for it.
void Actor::FaultKernel() {
  EndStall();
  EndCapture();
  sim::StopFailing();
  const Queue& queue = queues_[AnyQueue()];
  Account account;
  account.device = queue.device;
  PoolOptions options = world_.AnyPoolOptions(random_, account);
  options.max_size = 32 * kMiB;
  options.wait_limit = std::chrono::hours(1);
  const Device& device = world_.device(queue.device);
  const Result<Pool> pool = device.CreatePool(account.kind, options);
  if (pool.code() == ErrorCode::kUnsupported) return;
  const Stream other = *device.CreateStream();
  const Result<void*> block = pool->AllocateAsync(20 * kMiB, Ref(queue));
  if (!block) return;  // The device is full.

  if (verbose_)
    std::printf("a kernel faults on a queue of sort %d\n", static_cast<int>(queue.sort));
  ++g_tally.kernel_faults;
  g_tally.context_dead = true;
  // The stall keeps the kernel from running before the free.
  std::optional<sim::Gate> gate = sim::Stall(queue.native);
  sim::Write(queue.native, *block, 20 * kMiB);
  sim::FaultKernel(queue.native);
  // A scheduler of the caller's own has no way to tell of an error.
  const bool plain = random_.OneIn(2) || queue.sort == Sort::kCallbacks;
  (plain ? usmm::Free(*block) : usmm::FreeAsync(*block, Ref(queue))).value();
  gate.reset();
  UnlessDead([&] { sim::RunQueuedWork(queue.native); });

  const bool ordered = random_.OneIn(2);
  const Result<void*> refused = heap_.Call(
      [&] { return ordered ? pool->AllocateAsync(20 * kMiB, other) : pool->Allocate(20 * kMiB); });
  Check(IsTheKernelsFault(refused), "a dead context answers: " + refused.error().message);
  Check(IsTheKernelsFault(device.Synchronize()), "a dead context synchronises");
  Survived(pool->Trim());
  for (int i = 0; i < 50; ++i) CallDeadContext(queue.device);
  sim::ClearKernelFault(queue.device);
  g_tally.context_dead = false;
}

void Actor::CallDeadContext(int device) {
  const Pool& pool = *world_.AnyAccount(random_)->pool;
  if (random_.OneIn(10)) Survived(heap_.Call([&] { return pool.Trim(); }));
  if (random_.OneIn(10)) static_cast<void>(heap_.Call([&] { return pool.SetMaxSize(kMiB); }));
  if (random_.OneIn(10)) Survived(heap_.Call([&] { return world_.device(device).CreateStream(); }));
  const std::optional<std::size_t> index = AnyBlock();
  if (!index) return;
  const Block& block = blocks_[*index];
  if (!Survived(heap_.NoThrow([&] { return usmm::Free(block.base); }))) return;
  world_.Strike(block);
  blocks_[*index] = blocks_.back();
  blocks_.pop_back();
}

}  // namespace usmm::fuzz
