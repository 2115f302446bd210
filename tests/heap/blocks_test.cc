// Allocating, freeing, querying and filling blocks while the heap fails.

#include <algorithm>
#include <array>
#include <memory_resource>
#include <optional>
#include <string>
#include <vector>

#include "tests/heap/sweep.h"
#include "usmm/allocator.h"

namespace usmm::heap {
namespace {

SWEEP(AllocatesInEveryForm) {
  const Pool pool = run.NewPool();
  const Stream stream = run.NewStream();
  const std::array blocks = {
      run.Call([&] { return pool.Allocate(1000); }),
      run.Call([&] { return pool.Allocate(100, 4 * kMiB); }),
      run.Call([&] { return pool.AllocateAsync(3 * kMiB, stream); }),
      run.Call([&] { return pool.AllocateArray(10, 100); }),
      run.Call([&] { return pool.AllocateArrayAsync(10, 100, stream); }),
      run.Call([&] { return pool.AllocatePitched({100, 3}); }).base,
      run.Call([&] { return pool.AllocatePitchedAsync({100, 3}, stream); }).base};
  Run::Check(run.Try([&] { return pool.Allocate(0); }).code() == ErrorCode::kInvalidSize,
             "a size of 0 got another answer");
  for (void* block : blocks) run.Free([&] { return FreeIdle(block); });
}

SWEEP(AllocatesZeros) {
  const Pool pool = run.NewPool();
  const Stream stream = run.NewStream();
  constexpr std::size_t kBytes = 8000;
  for (const bool ordered : {true, false}) {
    void* block = run.Call([&] {
      return ordered ? pool.AllocateZeroedAsync(kBytes, stream) : pool.AllocateZeroed(kBytes);
    });
    Run::Check(Run::Read(block, kBytes, stream) == std::string(kBytes, '\0'), "not zeros");
    Fill(block, kBytes, "x", 1, stream).value();
    run.Free([&] { return FreeAsync(block, stream); });
  }
}

SWEEP(FreesInEveryWayAndReuses) {
  const Pool pool = run.NewPool();
  const Stream home = run.NewStream();
  const Stream other = run.NewStream();
  for (const std::size_t bytes : {std::size_t{1000}, 3 * kMiB}) {
    std::array<void*, 4> blocks = {};
    for (void*& block : blocks) block = run.Allocate(pool, bytes, home);
    run.Call([&] { return other.WaitFor(home); });
    run.Call([&] { return RecordUse(blocks[0], other); });
    if (Simulated()) sim::Read(other.native(), blocks[0], bytes);
    run.Free([&] { return FreeAsync(blocks[0], home); });
    run.Free([&] { return FreeAsync(blocks[1], home); });
    run.Free([&] { return FreeAsync(blocks[2], other); });
    run.Free([&] { return Free(blocks[3]); });
    for (void* block : blocks) Run::Check(!QueryPointer(block), "a freed block is live");
    for (void*& block : blocks)
      block = run.Allocate(pool, bytes, &block == &blocks[0] ? home : other);
    for (void* block : blocks) run.Free([&] { return Free(block); });
  }
}

// An arena only: a vendor's pool may hand such a block out, behind a wait of its own.
SWEEP(KeepsABlockThatStalledWorkUses) {
  if (run.variant().strategy != Strategy::kArena && Simulated()) return;
  const Pool pool = run.NewPool();
  const Stream stalled = run.NewStream();
  const Stream other = run.NewStream();
  const auto stall = Run::Stall(stalled);
  std::array<void*, 3> freed = {};
  for (void*& block : freed)
    block = run.Allocate(pool, kMiB, &block == &freed[0] ? other : stalled);
  run.Call([&] { return RecordUse(freed[0], stalled); });
  run.Free([&] { return FreeAsync(freed[0], other); });
  run.Free([&] { return FreeAsync(freed[1], stalled); });
  run.Free([&] { return Free(freed[2]); });
  std::array<void*, 3> fresh = {};
  for (void*& block : fresh) {
    block = run.Call([&] { return pool.Allocate(kMiB); });
    Run::Check(std::ranges::count(freed, block) == 0, "a block in use was handed out");
  }
  for (void* block : fresh) run.Free([&] { return FreeIdle(block); });
}

SWEEP(RefusesBadFrees) {
  const Pool pool = run.NewPool();
  const Stream stream = run.NewStream();
  auto* block = static_cast<char*>(*pool.Allocate(1000));
  static char foreign = 0;
  run.Free([&] { return Free(&foreign); }, ErrorCode::kForeignPointer);
  run.Free([&] { return FreeAsync(block + 1, stream); }, ErrorCode::kInteriorPointer);
  run.Free([&] { return Free(block); });
  run.Free([&] { return FreeIdle(block); }, ErrorCode::kAlreadyFreed);
  run.Free([&] { return CloseImport(&foreign); }, ErrorCode::kForeignPointer);
}

SWEEP(AnswersQueries) {
  const Pool pool = run.NewPool();
  const Buffer<char> block = *Buffer<char>::Create(pool, 1000);
  std::optional<PointerInfo> info;
  run.NoThrow([&] { info = QueryPointer(block.data() + 5); });
  Run::Check(info && info->base == block.data() && info->pool == pool, "a block is not found");
  info = run.Call([&] { return QueryPointer(&run, run.device()); });
  Run::Check(!info, "the stack is taken for a block");
  Run::Check(run.Try([&] { return pool.stats(); }).live_bytes == 1000, "live bytes are wrong");
  run.Call([&] { return pool.ResetPeaks(); });
  Run::Check(run.Try([&] { return run.device().CheckLocalMemory(SIZE_MAX); }).code() ==
                 ErrorCode::kOutOfLocalMemory,
             "local memory has no limit");
}

SWEEP_ONCE(TransfersAllOrNothing) {
  constexpr std::size_t kBytes = 17 * 600;
  const Stream stream = run.NewStream();
  const Buffer<char> buffer =
      *Buffer<char>::Create(run.device().pool(Kind::kShared), kBytes, stream);
  char* block = buffer.data();
  std::string expected = Run::Read(block, kBytes, stream);
  const auto as_expected = [&] { return Run::Read(block, kBytes, stream) == expected; };
  for (const std::string pattern : {"a", "bcd", "seventeen letters"}) {
    run.Call([&] { return Fill(block, kBytes, pattern.data(), pattern.size(), stream); },
             as_expected);
    for (std::size_t i = 0; i < kBytes; ++i) expected[i] = pattern[i % pattern.size()];
    Run::Check(as_expected(), "a fill wrote other bytes");
  }
  run.Call([&] { return Fill2D(block, 10, {2, 3}, "xyz", 3, stream); }, as_expected);
  expected.replace(0, 2, "xy").replace(10, 2, "zx").replace(20, 2, "yz");
  run.Call([&] { return Copy(block + 5000, block, 5000, stream); }, as_expected);
  expected.replace(5000, 5000, expected.substr(0, 5000));
  run.Call([&] { return Copy2D(block, 4, "1234", 2, {2, 2}, stream); }, as_expected);
  expected.replace(0, 2, "12").replace(4, 2, "34");
  run.Call([&] { return Prefetch(block, kBytes, Location::kHost, stream); });
  run.Call([&] { return Advise(block, kBytes, Advice::kSetReadMostly); });
  Run::Check(as_expected(), "a transfer wrote other bytes");
}

SWEEP_ONCE(FillsWithoutWaitingForTheStream) {
  const Pool pool = run.NewPool();
  const Stream stream = run.NewStream();
  std::string pattern(1000, 'x');
  pattern.front() = 'y';
  void* block = run.Allocate(pool, 2000, stream);
  {
    const std::shared_ptr<void> stall = Run::Stall(stream);
    run.Call([&] { return Fill(block, 2000, pattern.data(), pattern.size(), stream); });
  }
  Run::Check(Run::Read(block, 2000, stream) == pattern + pattern, "a fill wrote other bytes");
  run.Free([&] { return FreeAsync(block, stream); });
}

SWEEP(ForgetsAdvice) {
  if (run.variant().backing == Backing::kPages) return;
  const Pool pool = *run.device().CreatePool(Kind::kShared, run.Options());
  for (int round = 0; round < 2; ++round) {
    void* block = run.Call([&] { return pool.Allocate(kMiB); });
    run.Call([&] { return Advise(block, kMiB, Advice::kSetReadMostly); });
    run.Free([&] { return FreeIdle(block); });
  }
}

SWEEP(ServesBuffersAndContainers) {
  const Pool pool = run.NewPool();
  const Stream stream = run.NewStream();
  auto plain = run.Call([&] { return Buffer<int>::Create(pool, 100); });
  auto ordered = run.Call([&] { return Buffer<int>::Create(pool, 100, stream); });
  run.NoThrow([&] { plain = std::move(ordered); });
  run.Free([&] { return plain.Reset(); });
  if (run.variant().kind == Kind::kDevice && Simulated()) return;

  const Pool host = *run.device().CreatePool(Kind::kHost, run.Options());
  auto numbers = run.Try([&] { return std::optional(std::vector(100, 7, Allocator<int>(host))); });
  run.Try([&] { numbers->resize(1000, 8); }, [&] { return numbers->size() == 100; });
  MemoryResource resource(host, stream);
  auto text = run.Try([&] { return std::optional(std::pmr::string(100, 'x', &resource)); });
  Run::Check(host.stats().live_blocks == 2, "the containers hold other blocks");
  run.NoThrow([&] { numbers.reset(), text.reset(); });
  Run::Check(host.stats().live_blocks == 0, "a container's block stayed");
}

// Wording the driver's error takes the heap too, while a canary's work is still queued.
SWEEP(GuardsBlocksWhileTheDriverFails) {
  if (!Simulated()) return;
  PoolOptions options;
  options.guard = true;
  const Pool pool = run.NewPool(options);
  for (const sim::Call call : {sim::Call::kTransfer, sim::Call::kSynchronizeStream}) {
    sim::Fail(call, {.skip = call == sim::Call::kTransfer ? 1U : 0U});
    const Result<void*> block = run.Try([&] { return pool.Allocate(1000); });
    sim::Fail(call);
    if (block) run.Free([&] { return FreeIdle(*block); });
    sim::StopFailing();
    pool.Trim().value();
  }
}

SWEEP(GuardsBlocks) {
  PoolOptions options;
  options.guard = true;
  const Pool pool = run.NewPool(options);
  const Stream stream = run.NewStream();
  void* ordered = run.Allocate(pool, 1000, stream);
  void* plain = run.Call([&] { return pool.Allocate(1000); });
  void* idle = run.Call([&] { return pool.Allocate(1000); });
  run.Free([&] { return FreeAsync(ordered, stream); });
  run.Free([&] { return Free(plain); });
  run.Free([&] { return FreeIdle(idle); });
  run.Free([&] { return FreeIdle(idle); }, ErrorCode::kAlreadyFreed);
  run.Call([&] { return pool.Trim(); });
}

// No reserve that usmm could keep for frees is as large as this.
TEST_P(Sweep, ThousandsOfFreesInARowNeedNoHeap) {
  heap::Run run(GetParam(), {1, Outage::kAllThreads});
  {
    const Pool pool = run.NewPool();
    const Stream home = run.NewStream();
    const Stream other = run.NewStream();
    std::vector<void*> blocks(4000);
    for (std::size_t i = 0; i < blocks.size(); ++i) {
      blocks[i] = *pool.AllocateAsync(i % 50 == 0 ? kMiB : 100 + i, home);
      if (Simulated()) sim::Write(home.native(), blocks[i], 100);
      if (i % 7 == 0) RecordUse(blocks[i], other).value();
    }
    std::size_t freed = 0;
    run.NoThrow([&] {
      ::operator delete(::operator new(1, std::nothrow));  // Takes the heap down.
      // The first round leaves holes, which cannot merge.
      for (const std::size_t first : {0, 1}) {
        for (std::size_t i = first; i < blocks.size(); i += 2) {
          const std::array<StreamRef, 3> streams = {home, other,
                                                    run.device().Borrow(home.native())};
          freed += (i % 5 < 3 ? FreeAsync(blocks[i], streams[i % 5]) : Free(blocks[i])).ok();
        }
      }
    });
    EXPECT_TRUE(run.heap_failed());
    EXPECT_EQ(freed, blocks.size());
    EXPECT_EQ(pool.stats().live_bytes, 0U);
  }
  run.Finish();
}

}  // namespace
}  // namespace usmm::heap
