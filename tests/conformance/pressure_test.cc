// Caps, trims, and what happens when memory runs out.

#include <algorithm>
#include <latch>

#include "fixture.h"

namespace usmm::conformance {
namespace {

constexpr std::size_t kCap = 64 * kMiB;

TEST_P(Conformance, ACapRefusesWithItsFiguresAndThePoolGoesOn) {
  const Pool pool = MakeCappedPool(kCap);
  void* held = *pool.AllocateAsync(40 * kMiB, stream_);
  const Result<void*> refused = pool.AllocateAsync(30 * kMiB, stream_);
  EXPECT_CODE(refused, kOutOfMemory);
  EXPECT_EQ(refused.error().shortage, Shortage::kCap);
  EXPECT_EQ(refused.error().requested_bytes, 30 * kMiB);
  EXPECT_EQ(refused.error().limit_bytes, kCap);
  EXPECT_EQ(refused.error().live_bytes, 40 * kMiB);
  EXPECT_TRUE(Mentions(refused.error(), "cap"));
  EXPECT_TRUE(Mentions(refused.error(), "64 MiB"));
  EXPECT_OK(FreeAsync(held, stream_));
  EXPECT_OK(FreeAsync(*pool.AllocateAsync(kCap, stream_), stream_));
}

TEST_P(ArenaConformance, GrowthBacksOffToFitTheCap) {
  for (const std::size_t cap : {2 * kMiB, 10 * kMiB}) {
    const Pool pool = MakeCappedPool(cap);
    std::vector<void*> blocks(cap / kMiB);
    for (void*& block : blocks) block = *pool.AllocateAsync(kMiB, stream_);
    EXPECT_CODE(pool.AllocateAsync(1, stream_), kOutOfMemory);
    EXPECT_EQ(pool.stats().peak_reserved_bytes, cap);
    for (void* block : blocks) EXPECT_OK(FreeAsync(block, stream_));
  }
}

TEST_P(ArenaConformance, ACapBelowOnePageIsUsable) {
  const Pool pool = MakeCappedPool(kMiB);
  EXPECT_OK(FreeIdle(*pool.Allocate(kMiB / 2)));
  EXPECT_LE(pool.stats().peak_reserved_bytes, kMiB);
  EXPECT_CODE(device_.CreatePool(Kind::kDevice, Options(4 * kKiB)), kInvalidArgument);
}

TEST_P(Conformance, OfSixteenThreadsThatWantMostOfTheCapOneGetsIt) {
  const Pool pool = MakeCappedPool(kCap);
  std::vector<void*> blocks(16);
  std::latch start(16);
  {
    std::vector<std::jthread> threads;
    threads.reserve(blocks.size());
    for (void*& block : blocks) {
      threads.emplace_back([&] {
        const Stream stream = MakeStream();
        start.arrive_and_wait();
        if (const Result<void*> got = pool.AllocateAsync(kCap * 6 / 10, stream)) block = *got;
      });
    }
  }
  EXPECT_EQ(std::count(blocks.begin(), blocks.end(), nullptr), 15);
  for (void* block : blocks) EXPECT_OK(Free(block));
}

TEST_P(ArenaConformance, TheOnlyFittingBlockIsWaitedFor) {
  for (const Kind kind : Kinds()) {
    for (const bool plain : {false, true}) {
      const Pool pool = *device_.CreatePool(kind, Options(8 * kMiB));
      const Stream other = MakeStream();
      void* block = *pool.AllocateAsync(8 * kMiB, other);
      Stall stall(other);
      Write(block, 100, 1, other);
      EXPECT_OK(FreeAsync(block, other));
      stall.ReleaseSoon();
      void* next = plain ? *pool.Allocate(8 * kMiB) : *pool.AllocateAsync(8 * kMiB, stream_);
      Write(next, 100, 2, stream_);
      EXPECT_OK(stream_.Synchronize());
      EXPECT_FALSE(stall.holding());
      EXPECT_EQ(Read(next, 100, stream_), Bytes(100, 2));
      EXPECT_OK(FreeIdle(next));
    }
  }
}

TEST_P(ArenaConformance, AStreamWaitSparesTheHostTheWait) {
  const Pool pool = MakeCappedPool(8 * kMiB);
  const Stream other = MakeStream();
  for (const Stream& freeing : {other, MakeStream()}) {
    void* block = *pool.AllocateAsync(8 * kMiB, freeing == other ? other : stream_);
    const Stall stall(freeing);
    EXPECT_OK(FreeAsync(block, freeing));
    EXPECT_OK(FreeAsync(*pool.AllocateAsync(8 * kMiB, stream_), stream_));
    EXPECT_TRUE(stall.holding());
  }
}

TEST_P(ArenaConformance, AHostWaitHasATimeLimit) {
  PoolOptions options = Options(8 * kMiB);
  options.wait_limit = std::chrono::milliseconds(10);
  const Pool pool = *device_.CreatePool(Kind::kDevice, options);
  void* block = *pool.AllocateAsync(6 * kMiB, stream_);
  const Stall stall(stream_);
  EXPECT_OK(FreeAsync(block, stream_));
  const Result<void*> refused = pool.Allocate(6 * kMiB);
  EXPECT_CODE(refused, kOutOfMemory);
  EXPECT_GE(refused.error().pending_bytes, 6 * kMiB);
  EXPECT_TRUE(stall.holding());
}

TEST_P(ArenaConformance, PagesMoveWhereSlabsReportFragmentation) {
  PoolOptions options = Options(kCap);
  const bool pages = GetParam().backing == Backing::kAuto && device_.info().abilities.page_mapping;
  options.backing = pages ? Backing::kPages : Backing::kSlabs;
  options.initial_size = kCap;
  const Pool pool = *device_.CreatePool(Kind::kDevice, options);
  std::vector<void*> blocks(16);
  for (void*& block : blocks)
    Write(block = *pool.AllocateAsync(4 * kMiB, stream_), 100, 1, stream_);
  for (std::size_t i = 0; i < blocks.size(); i += 2) {
    EXPECT_OK(FreeAsync(std::exchange(blocks[i], nullptr), stream_));
  }

  const Result<void*> large = pool.AllocateAsync(kCap / 2, stream_);
  if (pages) {
    Write(blocks[0] = *large, kCap / 2, 2, stream_);
  } else {
    EXPECT_EQ(large.error().shortage, Shortage::kFragmentation);
    EXPECT_EQ(large.error().cached_bytes, kCap / 2);
    EXPECT_EQ(large.error().largest_free_bytes, 4 * kMiB);
  }
  EXPECT_EQ(pool.stats().peak_reserved_bytes, kCap);
  EXPECT_EQ(Read(blocks[7], 100, stream_), Bytes(100, 1));
  for (void* block : blocks) EXPECT_OK(FreeAsync(block, stream_));
}

TEST_P(Conformance, AHandlerCanSpillAndRetry) {
  const Pool pool = MakeCappedPool(kCap);
  void* spillable = *pool.AllocateAsync(40 * kMiB, stream_);
  int calls = 0;
  pool.SetOutOfMemoryHandler([&](const Error& error) {
    ++calls;
    EXPECT_EQ(error.requested_bytes, 40 * kMiB);
    EXPECT_CODE(pool.Allocate(kCap + 1), kOutOfMemory);  // This one does not come back here.
    EXPECT_OK(Free(std::exchange(spillable, nullptr)));
    return true;
  });
  void* block = *pool.AllocateAsync(40 * kMiB, stream_);
  EXPECT_EQ(calls, 1);

  EXPECT_CODE(pool.AllocateAsync(40 * kMiB, stream_), kOutOfMemory);
  EXPECT_EQ(calls, 1 + 64);
  EXPECT_OK(FreeAsync(block, stream_));
}

TEST_P(Conformance, ATrimReportsWhatItReleased) {
  for (const Kind kind : Kinds()) {
    const Pool pool = MakePool(kind);
    void* small = *pool.AllocateAsync(100, stream_);
    Write(small, 100, 1, stream_);
    EXPECT_OK(FreeAsync(*pool.AllocateAsync(100 * kMiB, stream_), stream_));
    EXPECT_OK(stream_.Synchronize());
    const std::size_t before = pool.stats().reserved_bytes;
    const std::size_t released = *pool.Trim();
    EXPECT_EQ(pool.stats().reserved_bytes, before - released);
    EXPECT_LE(pool.stats().reserved_bytes, 32 * kMiB);
    EXPECT_EQ(Read(small, 100, stream_), Bytes(100, 1));
    EXPECT_OK(Free(small));
    EXPECT_OK(pool.Trim());
    EXPECT_EQ(pool.stats().reserved_bytes, 0U);
  }
}

TEST_P(ArenaConformance, ATrimLeavesWhatAStreamMayStillUse) {
  const Pool pool = MakePool();
  void* block = *pool.AllocateAsync(8 * kMiB, stream_);
  const Stall stall(stream_);
  Write(block, 8 * kMiB, 1, stream_);
  EXPECT_OK(FreeAsync(block, stream_));
  EXPECT_OK(pool.Trim());
  EXPECT_GE(pool.stats().reserved_bytes, 8 * kMiB);
  EXPECT_TRUE(stall.holding());
}

TEST_P(ArenaConformance, MemoryIsKeptUntilAThresholdSaysOtherwise) {
  for (const Kind kind : Kinds()) {
    const Pool pool = MakePool(kind);
    const auto use = [&] {
      EXPECT_OK(FreeAsync(*pool.AllocateAsync(20 * kMiB, stream_), stream_));
      EXPECT_OK(stream_.Synchronize());
    };
    use();
    EXPECT_GE(pool.stats().reserved_bytes, 20 * kMiB);
    EXPECT_OK(pool.SetReleaseThreshold(4 * kMiB));
    EXPECT_LE(pool.stats().reserved_bytes, 4 * kMiB);
    use();
    EXPECT_LE(pool.stats().reserved_bytes, 4 * kMiB);
  }
}

TEST_P(ArenaConformance, AnInitialSizeIsReservedAndCountsAsReclaimable) {
  PoolOptions options = Options();
  options.initial_size = 32 * kMiB;
  const std::size_t before = device_.QueryMemory()->reclaimable_bytes;
  const Pool pool = *device_.CreatePool(Kind::kDevice, options);
  EXPECT_EQ(device_.QueryMemory()->reclaimable_bytes, before + 32 * kMiB);
  EXPECT_OK(FreeIdle(*pool.Allocate(31 * kMiB)));
  EXPECT_EQ(pool.stats().reserved_bytes, 32 * kMiB);

  options.max_size = 16 * kMiB;
  EXPECT_CODE(device_.CreatePool(Kind::kDevice, options), kInvalidArgument);
}

TEST_P(Conformance, ALivePoolsCapCanChange) {
  const Pool pool = MakePool();
  EXPECT_OK(FreeAsync(*pool.AllocateAsync(40 * kMiB, stream_), stream_));
  EXPECT_OK(pool.SetMaxSize(16 * kMiB));
  void* block = *pool.AllocateAsync(10 * kMiB, stream_);
  EXPECT_CODE(pool.AllocateAsync(10 * kMiB, stream_), kOutOfMemory);
  EXPECT_CODE(pool.SetMaxSize(8 * kMiB), kInvalidArgument);
  EXPECT_EQ(pool.max_size(), 16 * kMiB);
  EXPECT_OK(pool.SetMaxSize(0));
  EXPECT_OK(FreeAsync(*pool.AllocateAsync(10 * kMiB, stream_), stream_));
  EXPECT_OK(FreeAsync(block, stream_));
}

TEST_P(ArenaConformance, PinnedMemoryIsNotRoundedToAPowerOfTwo) {
  const Pool pool = MakePool(Kind::kHost);
  EXPECT_OK(FreeIdle(*pool.Allocate(129 * kMiB)));
  EXPECT_LE(pool.stats().reserved_bytes, 132 * kMiB);
}

}  // namespace
}  // namespace usmm::conformance
