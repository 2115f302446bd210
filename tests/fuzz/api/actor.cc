// The actor's main loop, and what it does with blocks and pools.
#include "tests/fuzz/api/actor.h"

#include <cstdio>
#include <utility>

namespace usmm::fuzz {

const std::vector<Actor::Operation>& Actor::Operations() {
  static const std::vector<Operation> operations = {
      {"allocate async", 340, &Actor::AllocateAsync},
      {"allocate", 40, &Actor::Allocate},
      {"free async", 320, &Actor::FreeAsync},
      {"free", 30, &Actor::Free},
      {"free idle", 4, &Actor::FreeIdle},
      {"use elsewhere", 50, &Actor::UseElsewhere},
      {"move on", 30, &Actor::MoveOn},
      {"transfer", 2, &Actor::Transfer},
      {"misuse", 10, &Actor::Misuse},
      {"hand over", 30, &Actor::HandOver},
      {"spill", 3, &Actor::Spill},
      {"trim", 4, &Actor::Trim},
      {"retune", 2, &Actor::Retune},
      {"replace pool", 1, &Actor::ReplacePool},
      {"synchronize device", 2, &Actor::SynchronizeDevice},
      {"inject failure", 10, &Actor::InjectFailure},
      {"inject heap failure", 30, &Actor::InjectHeapFailure},
      {"stall", 2, &Actor::Stall},
      {"audit", 10, &Actor::Audit},
      {"replace stream", 8, &Actor::ReplaceStream},
      {"synchronize stream", 6, &Actor::SynchronizeStream},
      {"progress", 40, &Actor::Progress},
      {"join streams", 10, &Actor::JoinStreams},
      {"begin capture", 6, &Actor::BeginCapture},
      {"fork capture", 20, &Actor::ForkCapture},
      {"end capture", 20, &Actor::EndCapture},
      {"launch graph", 15, &Actor::LaunchGraph},
      {"destroy graph", 5, &Actor::DestroyGraph},
      {"join graph pool", 12, &Actor::JoinGraphPool},
      {"inherit block", 30, &Actor::InheritBlock},
      {"drop graph pool", 2, &Actor::DropGraphPool},
      {"run on a bare handle", 2, &Actor::RunOnBareHandle},
      {"use short-lived streams", 11, &Actor::UseShortLivedStreams},
      {"capture several", 4, &Actor::CaptureSeveral},
      {"allocate when idle", 8, &Actor::AllocateWhenIdle},
  };
  return operations;
}

Actor::Actor(World& world, std::uint64_t seed, bool verbose)
    : world_(world), random_(seed), verbose_(verbose) {
  sim::SetCurrentContext(world.context(0));
  for (int i = 0; Queue & queue : queues_) queue = NewQueue(i++);
}

Actor::~Actor() {
  EndStall();
  EndCapture();
  if (random_.OneIn(2)) graph_pools_ = {};
  while (!graphs_.empty()) DestroyGraph();
  if (const std::optional<Block> left = world_.Exchange({})) blocks_.push_back(*left);
  while (!blocks_.empty()) FreeAsync();
  for (Queue& queue : queues_) Close(queue);
}

void Actor::Run(std::uint64_t operations) {
  // Each actor leaves some of the rarer operations out, so that the others can pile up state.
  std::vector<const Operation*> deck;
  for (const Operation& operation : Operations()) {
    const bool left_out = operation.weight <= 10 && random_.OneIn(3);
    deck.insert(deck.end(), left_out ? 0 : operation.weight, &operation);
  }
  for (std::uint64_t i = 0; operations_done_ < operations; ++i, ++operations_done_) {
    const Operation& operation = *deck[random_.Below(deck.size())];
    if (verbose_) std::printf("%ju %s\n", std::uintmax_t{i}, operation.name);
    (this->*operation.run)();
    if (verbose_ || i % 256 == 0) World::CheckFaults();
    if (stall_ && operations_until_release_-- == 0) EndStall();
  }
  World::CheckFaults();
  if (world_.plan().kernel_fault) FaultKernel();
}

void Actor::Log(const char* what, const Block& block, int queue) const {
  if (!verbose_) return;
  std::printf("    %s %p + %zu of pool %p (kind %d%s), home %d", what,
              static_cast<void*>(block.base), block.size, static_cast<void*>(block.account.get()),
              static_cast<int>(block.account->kind), block.account->pages ? ", pages" : "",
              block.home);
  if (queue >= 0) {
    std::printf(", on %d (sort %d%s)", queue, static_cast<int>(queues_[queue].sort),
                queues_[queue].capturing ? ", capturing" : "");
  }
  std::puts("");
}

std::size_t Actor::AnySize(const Pool& pool) {
  const std::size_t spread = world_.plan().style == Style::kPageMoves ? 5 : 12;
  const std::size_t bound = std::size_t{1}
                            << (world_.plan().largest_size_log2 - random_.Below(spread));
  const std::size_t size = random_.OneIn(4) ? bound : 1 + random_.Below(bound);
  // The simulation's ledger leaves out plain allocations of one byte.
  return size == 1 && pool.strategy() == Strategy::kDriver ? 2 : size;
}

std::size_t Actor::AnyAlignment() {
  return random_.OneIn(8) ? std::size_t{1} << random_.Below(24) : 0;
}

std::optional<std::size_t> Actor::AnyBlock() {
  if (blocks_.empty()) return std::nullopt;
  return random_.OneIn(3) ? blocks_.size() - 1 : random_.Below(blocks_.size());
}

template <typename Body>
Result<void*> Actor::Ask(std::size_t alignment, const Body& body) {
  request_.alignment = alignment;
  request_.bare_handles = world_.plan().bare_handles;
  if (world_.plan().threads > 1) return heap_.Call(body);
  const std::uint64_t heap_failures = heap::Failures();
  request_.before = sim::TakeGlance();
  Result<void*> result = heap_.Call(body);
  request_.after = sim::TakeGlance();
  request_.judged = result.ok() && heap::Failures() == heap_failures &&
                    request_.after.injected_failures == request_.before.injected_failures;
  return result;
}

void Actor::Admit(const Result<void*>& result, Block block, std::uint64_t lane) {
  const std::size_t alignment = request_.alignment;
  if (!result) {
    world_.CheckWaste(*block.account, request_);
    Log("refused", block, block.home);
    return world_.CheckRefusal(*block.account, result.error(), alignment);
  }
  block.base = static_cast<char*>(*result);
  Log("got", block, block.home);
  Check(reinterpret_cast<std::uintptr_t>(block.base) % std::max<std::size_t>(alignment, 256) == 0,
        "a block is misaligned");
  block.lane = lane;
  request_.bytes = block.size;
  if (block.in_graph) {
    block.capture = capture_;
    block.graph_pool = joined_;
  }
  world_.Enter(block);
  NoteUse(block, queues_[block.home]);
  world_.CheckWaste(*block.account, request_);
  if (block.account->kind != Kind::kDevice) sim::HostWrite(block.base, block.size);
  sim::Write(queues_[block.home].native, block.base, block.size);
  blocks_.push_back(std::move(block));
}

void Actor::AllocateOn(int index, const std::shared_ptr<Account>& account) {
  const std::size_t size = AnySize(*account->pool);
  AllocateOn(index, account, size, AnyAlignment());
}

void Actor::AllocateOn(int index, const std::shared_ptr<Account>& account, std::size_t size,
                       std::size_t alignment) {
  const Queue& queue = queues_[index];
  const Pool& pool = *account->pool;
  // Zeros are really written, and a scheduler of the caller's own takes no such work.
  const bool zeroed = size <= 4096 && queue.sort != Sort::kCallbacks && random_.OneIn(200);
  const Result<void*> result = Ask(alignment, [&] {
    return zeroed ? pool.AllocateZeroedAsync(size, Ref(queue), alignment)
                  : pool.AllocateAsync(size, Ref(queue), alignment);
  });
  if (account->kind == Kind::kDevice && account->device != queue.device) {
    Check(!result, "device memory was allocated on another device's stream");
    return;
  }
  Admit(result, {nullptr, size, account, index, queue.stream.has_value(), queue.capturing},
        queue.serial);
}

void Actor::AllocateAsync() {
  if (blocks_.size() >= world_.plan().blocks_per_thread) return FreeAsync();
  AllocateOn(AnyQueue(), world_.AnyAccount(random_));
}

void Actor::Allocate() {
  const std::shared_ptr<Account>& account = world_.AnyAccount(random_);
  const int queue = AnyQueue();
  if (blocks_.size() >= world_.plan().blocks_per_thread || queues_[queue].capturing ||
      !Reaches(queues_[queue], *account)) {
    return FreeAsync();
  }
  const std::size_t size = AnySize(*account->pool);
  const std::size_t alignment = AnyAlignment();
  const Result<void*> result =
      Ask(alignment, [&] { return account->pool->Allocate(size, alignment); });
  // It is usable anywhere at once, so every earlier use has to be known to have finished.
  if (result) sim::HostWrite(*result, size);
  Admit(result, {nullptr, size, account, queue}, /*lane=*/0);
}

template <typename FreeBlock>
void Actor::Release(std::size_t index, FreeBlock free) {
  Block& block = blocks_[index];
  // A stream that was recorded as using the block may be capturing by now.
  if (capture_origin_ >= 0) NoteUse(block, queues_[capture_origin_]);
  world_.Strike(block);
  if (!world_.Succeeded(heap_.NoThrow([&] { return free(block.base); })))
    return world_.Enter(block);
  if (world_.plan().threads == 1 && random_.OneIn(32)) {
    Check(!usmm::FreeIdle(block.base) && !QueryPointer(block.base), "a freed block is still live");
  }
  block = std::move(blocks_.back());
  blocks_.pop_back();
}

void Actor::FreeAsync() {
  const std::optional<std::size_t> index = AnyBlock();
  if (!index) return;
  const Block& block = blocks_[*index];
  const int on = block.home >= 0 && !random_.OneIn(4) ? block.home : AnyQueue();
  const Queue& queue = queues_[on];
  if (!Usable(queue) || (!Reaches(queue, *block.account) && on != block.home)) return;
  // The handle's work from before its capture can only be covered by a fence over the device.
  const bool needs_device_fence =
      queue.capturing && !queue.stream && !(block.in_graph && HomeIsCapturing(block));
  if (needs_device_fence && !world_.plan().device_waits) return;
  if (on != block.home && block.home >= 0 && (!block.home_known || !queue.stream)) {
    // The caller has to order this free, and no wait may cross the edge of a capture.
    const Queue& home = queues_[block.home];
    if (!Usable(home) || queue.capturing != home.capturing) return;
    if (queue.capturing && !block.in_graph) return;
    sim::Wait(queue.native, home.native);
  } else if (block.home < 0 && block.home_known && !queue.stream) {
    return;
  }
  // If the free failed, the graph would go on using a block that usmm does not know to be its own.
  if (queue.capturing && on == block.home && !block.in_graph && !world_.plan().failures) {
    sim::Read(queue.native, block.base, block.size);
    capture_reads_older_blocks_ = true;
  }
  FreeOn(*index, on);
}

void Actor::FreeOn(std::size_t index, int queue) {
  Log("free", blocks_[index], queue);
  NoteUse(blocks_[index], queues_[queue]);
  Release(index, [&](void* base) { return usmm::FreeAsync(base, Ref(queues_[queue])); });
}

void Actor::Free() {
  const std::optional<std::size_t> index = AnyBlock();
  if (!index || !world_.plan().device_waits) return;
  const Block& block = blocks_[*index];
  // A use that usmm is not told of.
  const Queue& reader = queues_[AnyQueue()];
  if (block.home >= 0 && !block.in_graph && capture_origin_ < 0 && !world_.plan().failures &&
      Reaches(reader, *block.account)) {
    sim::Wait(reader.native, queues_[block.home].native);
    sim::Read(reader.native, block.base, block.size);
  }
  Log("free", block, -1);
  Release(*index, usmm::Free);
}

void Actor::FreeIdle() {
  const std::optional<std::size_t> index = AnyBlock();
  if (!index || world_.plan().captures || stall_) return;
  for (const int device : {1, 0}) {
    sim::SetCurrentContext(world_.context(device));
    sim::SynchronizeContext();
  }
  Log("free", blocks_[*index], -1);
  Release(*index, usmm::FreeIdle);
}

void Actor::UseElsewhere() {
  const std::optional<std::size_t> index = AnyBlock();
  if (!index) return;
  const Block& block = blocks_[*index];
  const int on = AnyQueue();
  const Queue& queue = queues_[on];
  if (block.home < 0 || !Usable(queues_[block.home]) || !Reaches(queue, *block.account) ||
      queue.capturing != block.in_graph || HomeIsCapturing(block) != block.in_graph ||
      (queue.capturing && world_.plan().failures)) {
    return;
  }
  Log("read", block, on);
  NoteUse(block, queue);
  sim::Wait(queue.native, queues_[block.home].native);
  sim::Read(queue.native, block.base, block.size);
  const char* inside = block.base + random_.Below(block.size);
  while (!world_.Succeeded(heap_.Call([&] { return RecordUse(inside, Ref(queue)); }))) {
    sim::StopFailing();
  }
}

// The block goes to another stream with no word to usmm, which is fine if it is freed after that.
void Actor::MoveOn() {
  const std::optional<std::size_t> index = AnyBlock();
  if (!index) return;
  Block& block = blocks_[*index];
  const int on = AnyQueue();
  if (block.home < 0 || block.in_graph || !Usable(queues_[block.home]) || HomeIsCapturing(block) ||
      queues_[on].capturing || !Reaches(queues_[on], *block.account)) {
    return;
  }
  Log("move", block, on);
  sim::Wait(queues_[on].native, queues_[block.home].native);
  sim::Read(queues_[on].native, block.base, block.size);
  block.home = on;
  block.home_known = false;
}

void Actor::Transfer() {
  const std::size_t count = blocks_.size();
  AllocateAsync();
  if (blocks_.size() <= count) return;
  const Block& block = blocks_.back();
  const Queue& queue = queues_[block.home];
  if (queue.sort == Sort::kCallbacks || queue.capturing) return;
  const std::array<char, 3> pattern = {1, 2, 3};
  const std::size_t bytes = std::min<std::size_t>(block.size / 6, 20) * 3;
  Check(Fill(block.base + block.size - 1, 2, pattern.data(), 1, Ref(queue)).code() ==
            ErrorCode::kOutOfBounds,
        "a fill ran past its block");
  if (bytes == 0) return;
  const std::size_t length = random_.OneOf({1, 3});
  world_.Succeeded(
      heap_.Call([&] { return Fill(block.base, bytes, pattern.data(), length, Ref(queue)); }));
  world_.Succeeded(heap_.Call(
      [&] { return Copy(block.base + block.size - bytes, block.base, bytes, Ref(queue)); }));
  world_.Succeeded(
      heap_.Call([&] { return Prefetch(block.base, block.size, Location::kDevice, Ref(queue)); }));
}

void Actor::Misuse() {
  const Pool& pool = *world_.AnyAccount(random_)->pool;
  Check(pool.Allocate(pool.max_alloc_size() + 1).code() == ErrorCode::kInvalidSize,
        "a size above the limit was not refused");
  // Not a stack address: usmm may remember one of those as a block that went back to the driver.
  const Result<void> foreign = heap_.NoThrow([&] { return usmm::Free(&g_tally); });
  Check(foreign.code() == ErrorCode::kForeignPointer,
        "a foreign free gives: " + foreign.error().message);
  const std::optional<std::size_t> index = AnyBlock();
  if (!index) return;
  const Block& block = blocks_[*index];
  char* inside = block.base + random_.Below(block.size);
  const std::optional<PointerInfo> info = heap_.NoThrow([&] { return QueryPointer(inside); });
  Check(info && info->base == block.base && info->size == block.size &&
            info->kind == block.account->kind,
        "a query does not find its block");
  Check(inside == block.base || heap_.NoThrow([&] { return usmm::FreeIdle(inside); }).code() ==
                                    ErrorCode::kInteriorPointer,
        "an interior free was not refused");
}

void Actor::HandOver() {
  const std::optional<std::size_t> index = AnyBlock();
  if (!index || !blocks_[*index].home_known || blocks_[*index].in_graph) return;
  Block block = std::exchange(blocks_[*index], blocks_.back());
  blocks_.pop_back();
  block.home = -1;
  if (std::optional<Block> taken = world_.Exchange(std::move(block))) blocks_.push_back(*taken);
}

// A request for the largest size, with a handler that frees blocks to make room.
void Actor::Spill() {
  const std::shared_ptr<Account>& account = world_.AnyAccount(random_);
  if (world_.plan().threads > 1 || !Reaches(queues_[0], *account)) return;
  bool spilled = false;
  account->pool->SetOutOfMemoryHandler([&](const Error&) {
    const heap::WorkingHeap heap;
    FreeAsync();
    spilled = true;
    return !random_.OneIn(8);
  });
  const std::size_t size = std::size_t{1} << world_.plan().largest_size_log2;
  const Result<void*> result = Ask(0, [&] { return account->pool->Allocate(size); });
  account->pool->SetOutOfMemoryHandler(nullptr);
  request_.before.busy |= spilled;
  // The handler's last free may have made room that it did not ask to use.
  if (!result) return world_.CheckWaste(*account, request_);
  Admit(result, {nullptr, size, account, 0}, /*lane=*/0);
}

void Actor::Trim() {
  // While a graph holds memory, a trim sleeps through all its patience.
  const bool graph_pools = graph_pools_[0].pool || graph_pools_[1].pool;
  if ((capture_origin_ >= 0 || !graphs_.empty() || graph_pools) && !random_.OneIn(20)) return;
  const Pool& pool = *world_.AnyAccount(random_)->pool;
  const std::size_t keep = random_.OneIn(2) ? 0 : random_.Below(64 * kMiB);
  world_.Succeeded(heap_.Call([&] { return pool.Trim(keep); }));
}

void Actor::Retune() {
  Account& account = *world_.AnyAccount(random_);
  const Pool& pool = *account.pool;
  const std::size_t threshold = random_.OneOf({std::size_t{0}, 32 * kMiB, kUnlimited});
  world_.Succeeded(heap_.Call([&] { return pool.SetReleaseThreshold(threshold); }));
  if (world_.Succeeded(pool.ResetPeaks()) && world_.plan().threads == 1) account.waste.ResetPeak();
  // It may be refused, and then changes nothing. Audit holds the pool to whichever cap it has.
  if (world_.plan().threads > 1) return;
  account.recapped = true;
  const std::size_t cap = random_.Below(200) * kMiB;
  static_cast<void>(heap_.Call([&] { return pool.SetMaxSize(cap); }));
}

void Actor::ReplacePool() {
  if (world_.plan().threads == 1) world_.ReplacePool(random_, heap_);
}

void Actor::SynchronizeDevice() {
  if (world_.plan().device_waits && capture_origin_ < 0 && !stall_) {
    const Device& device = world_.device(static_cast<int>(random_.Below(2)));
    world_.Succeeded(heap_.Call([&] { return device.Synchronize(); }));
  }
}

void Actor::Audit() { world_.CheckStatistics(); }

}  // namespace usmm::fuzz
