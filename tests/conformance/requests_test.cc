// Limits, and the contract for allocating and freeing.

#include <string>

#include "fixture.h"

namespace usmm::conformance {
namespace {

TEST_P(Conformance, EachKindHoldsWhatIsWrittenToIt) {
  for (const Kind kind : Kinds()) {
    for (const Pool& pool : {MakePool(kind), device_.pool(kind)}) {
      for (const std::size_t bytes : {std::size_t{1}, std::size_t{1000}, 3 * kMiB + 1}) {
        void* plain = *pool.Allocate(bytes);
        void* ordered = *pool.AllocateAsync(bytes, stream_);
        Write(plain, bytes, 1, stream_);
        Write(ordered, bytes, 2, stream_);
        EXPECT_EQ(Read(plain, bytes, stream_), Bytes(bytes, 1));
        EXPECT_EQ(Read(ordered, bytes, stream_), Bytes(bytes, 2));
        EXPECT_OK(FreeAsync(plain, stream_));
        EXPECT_OK(Free(ordered));
      }
      EXPECT_EQ(pool.stats().live_bytes, 0U);
    }
  }
}

TEST_P(Conformance, TheCpuCanUseHostAndSharedBlocksAtOnce) {
  for (const Kind kind : Kinds()) {
    if (kind == Kind::kDevice) continue;
    void* block = *MakePool(kind).AllocateAsync(100, stream_);
    std::fill_n(At(block, 0), 100, 7);
    EXPECT_EQ(Read(block, 100, stream_), Bytes(100, 7));
    EXPECT_OK(FreeIdle(block));
  }
}

TEST_P(Conformance, SizesOutsideTheLimitsAreInvalidAndChangeNothing) {
  for (const Kind kind : Kinds()) {
    const Pool pool = MakePool(kind);
    const std::size_t limit = device_.info().max_alloc_size[kind];
    for (const std::size_t bytes :
         {std::size_t{0}, limit + 1, SIZE_MAX / 2 + 1, SIZE_MAX - 255, SIZE_MAX}) {
      for (const std::size_t alignment : {std::size_t{0}, 2 * kMiB}) {
        EXPECT_CODE(pool.Allocate(bytes, alignment), kInvalidSize);
        EXPECT_CODE(pool.AllocateAsync(bytes, stream_, alignment), kInvalidSize);
        EXPECT_CODE(pool.AllocateZeroed(bytes, alignment), kInvalidSize);
        EXPECT_CODE(pool.AllocatePitched({bytes, 1}, alignment), kInvalidSize);
      }
    }
    EXPECT_CODE(pool.AllocateArray(SIZE_MAX / 2 + 2, 2), kInvalidSize);
    EXPECT_CODE(pool.AllocateArrayAsync(4 * kGiB, 4 * kGiB, stream_), kInvalidSize);
    EXPECT_CODE(pool.AllocatePitched({4 * kGiB, 4 * kGiB}), kInvalidSize);
    EXPECT_CODE(pool.AllocatePitchedAsync({64, 0}, stream_), kInvalidSize);

    const Error error = pool.Allocate(limit + 1).error();
    EXPECT_EQ(error.requested_bytes, limit + 1);
    EXPECT_EQ(error.limit_bytes, limit);
    EXPECT_TRUE(Mentions(error, std::to_string(limit + 1)));
    EXPECT_TRUE(Mentions(error, std::to_string(limit)));
    EXPECT_EQ(pool.stats().allocations, 0U);
    EXPECT_EQ(pool.stats().peak_reserved_bytes, 0U);
  }
}

TEST_P(Conformance, ALoweredLimitIsReportedAndAcceptsExactlyItself) {
  DeviceOptions options;
  options.max_alloc_size = kMiB + 1;
  options.max_local_mem_size = 1000;
  const Device lowered = *GetParam().device.open(options);
  for (const Kind kind : Kinds()) {
    const Pool pool = *lowered.CreatePool(kind, Options());
    EXPECT_EQ(pool.max_alloc_size(), kMiB + 1);
    EXPECT_OK(FreeIdle(*pool.Allocate(kMiB + 1, 2 * kMiB)));
    EXPECT_CODE(pool.Allocate(kMiB + 2), kInvalidSize);
  }
  EXPECT_EQ(lowered.info().local_mem_size, 1000U);
  EXPECT_OK(lowered.CheckLocalMemory(1000));
  EXPECT_CODE(lowered.CheckLocalMemory(1001), kOutOfLocalMemory);
}

TEST_P(Conformance, AlignmentsAreHonoured) {
  for (const Kind kind : Kinds()) {
    const Pool pool = MakePool(kind);
    std::vector<void*> blocks;
    for (std::size_t alignment = 1; alignment <= 2 * kMiB; alignment *= 2) {
      for (const std::size_t bytes : {8, 512, 2049}) {
        void* block = blocks.emplace_back(*pool.AllocateAsync(bytes, stream_, alignment));
        EXPECT_TRUE(IsAligned(block, std::max(alignment, device_.info().default_alignment)));
        EXPECT_EQ(QueryPointer(At(block, bytes - 1)).value().base, block);
      }
    }
    for (void* block : blocks) EXPECT_OK(FreeAsync(block, stream_));
  }
}

TEST_P(Conformance, BadAlignmentsAreRefused) {
  for (const Kind kind : Kinds()) {
    const Pool pool = MakePool(kind);
    EXPECT_OK(FreeAsync(*pool.AllocateAsync(64, stream_), stream_));  // The next would be a hit.
    for (const std::size_t alignment : std::initializer_list<std::size_t>{
             3, 5, 24, 96, UINT32_MAX, 2 * kMaxAlignment, SIZE_MAX}) {
      EXPECT_CODE(pool.Allocate(64, alignment), kInvalidAlignment);
      EXPECT_CODE(pool.AllocateAsync(64, stream_, alignment), kInvalidAlignment);
      EXPECT_CODE(pool.AllocatePitched({64, 2}, alignment), kInvalidAlignment);
    }
  }
}

TEST_P(Conformance, BadFreesSayWhichAndLeaveThePoolIntact) {
  const std::vector<std::function<Result<void>(void*)>> frees = {
      Free, FreeIdle, [&](void* block) { return FreeAsync(block, stream_); }};
  for (const Kind kind : Kinds()) {
    const Pool pool = MakePool(kind);
    for (const auto& free : frees) {
      void* kept = *pool.AllocateAsync(4096, stream_);
      void* freed = *pool.AllocateAsync(4096, stream_);
      Write(kept, 4096, 5, stream_);
      EXPECT_OK(free(freed));
      int on_the_stack = 0;

      EXPECT_OK(free(nullptr));
      EXPECT_CODE(free(freed), kAlreadyFreed);
      EXPECT_CODE(free(&on_the_stack), kForeignPointer);
      EXPECT_CODE(free(reinterpret_cast<void*>(UINTPTR_MAX - 255)), kForeignPointer);
      for (const std::size_t offset : {1, 2, 256, 4095}) {
        EXPECT_CODE(free(At(kept, offset)), kInteriorPointer);
      }
      EXPECT_EQ(pool.stats().live_bytes, 4096U);
      EXPECT_EQ(Read(kept, 4096, stream_), Bytes(4096, 5));
      EXPECT_OK(free(kept));
    }
  }
}

TEST_P(Conformance, AQueryFindsTheBlockAroundAnyOfItsBytes) {
  for (const Kind kind : Kinds()) {
    const Pool pool = MakePool(kind);
    for (const std::size_t bytes : {std::size_t{100}, 5 * kMiB + 3}) {
      void* block = *pool.AllocateAsync(bytes, stream_);
      for (const std::size_t offset : {std::size_t{0}, bytes / 2, bytes - 1}) {
        const PointerInfo info = QueryPointer(At(block, offset)).value();
        EXPECT_EQ(info.base, block);
        EXPECT_EQ(info.size, bytes);
        EXPECT_EQ(info.kind, kind);
        EXPECT_EQ(info.device->id, device_.info().id);
        EXPECT_TRUE(info.pool == pool);
      }
      EXPECT_FALSE(QueryPointer(At(block, bytes)));
      EXPECT_OK(FreeAsync(block, stream_));
      EXPECT_FALSE(QueryPointer(block));
    }
  }
  const int on_the_stack = 0;
  EXPECT_FALSE(QueryPointer(&on_the_stack));
  EXPECT_FALSE(QueryPointer(nullptr));
  EXPECT_FALSE(*QueryPointer(&on_the_stack, device_));
}

TEST_P(Conformance, ABlockAboveFourGiBKeepsItsSize) {
  const std::size_t bytes = 4 * kGiB + 100;
  if (device_.QueryMemory()->free_bytes < 2 * bytes) GTEST_SKIP() << "the device is too small";
  const Pool pool = MakePool();
  void* block = *pool.AllocateAsync(bytes, stream_);
  EXPECT_EQ(QueryPointer(At(block, bytes - 1)).value().size, bytes);
  Write(At(block, bytes - 8), 8, 9, stream_);
  EXPECT_EQ(Read(At(block, bytes - 8), 8, stream_), Bytes(8, 9));
  EXPECT_OK(FreeAsync(block, stream_));
  EXPECT_EQ(pool.stats().live_bytes, 0U);
  EXPECT_EQ(pool.stats().peak_live_bytes, bytes);
}

TEST_P(Conformance, ZeroedBlocksAreZeroEvenWhenReused) {
  for (const Kind kind : Kinds()) {
    const Pool pool = MakePool(kind);
    for (const bool ordered : {false, true, true, false, false}) {
      void* block = ordered ? *pool.AllocateZeroedAsync(3000, stream_) : *pool.AllocateZeroed(3000);
      if (kind != Kind::kDevice) {
        EXPECT_EQ(*At(block, 2999), 0);
      }
      EXPECT_EQ(Read(block, 3000, stream_), Bytes(3000, 0));
      Write(block, 3000, 0xFF, stream_);
      EXPECT_OK(stream_.Synchronize());
      EXPECT_OK(FreeIdle(block));
    }
  }
}

TEST_P(Conformance, PitchedRowsAreAligned) {
  const PitchedBlock rows = *MakePool().AllocatePitchedAsync({1000, 7}, stream_);
  EXPECT_EQ(rows.pitch, 1024U);
  EXPECT_TRUE(IsAligned(rows.base, 512));
  EXPECT_EQ(QueryPointer(rows.base).value().size, 7 * 1024U);
  EXPECT_OK(FreeAsync(rows.base, stream_));
}

TEST_P(Conformance, StatisticsAreExactAcrossStreams) {
  const Pool pool = MakePool();
  const Stream other = MakeStream();
  EXPECT_EQ(pool.stats().reserved_bytes, 0U);
  void* a = *pool.AllocateAsync(1000, stream_);
  EXPECT_OK(FreeAsync(*pool.AllocateAsync(5000, stream_), stream_));
  void* b = *pool.AllocateAsync(3000, other);
  void* c = *pool.Allocate(2001);
  EXPECT_OK(FreeAsync(b, other));

  const PoolStats stats = pool.stats();
  EXPECT_EQ(stats.live_bytes, 3001U);
  EXPECT_EQ(stats.peak_live_bytes, 6001U);
  EXPECT_EQ(stats.live_blocks, 2U);
  EXPECT_EQ(stats.allocations, 4U);
  EXPECT_EQ(stats.reserved_bytes, stats.live_bytes + stats.pending_bytes + stats.cached_bytes);
  EXPECT_GE(stats.peak_reserved_bytes, stats.reserved_bytes);

  EXPECT_OK(Free(c));
  EXPECT_OK(pool.ResetPeaks());
  EXPECT_EQ(pool.stats().peak_live_bytes, 1000U);
  EXPECT_OK(FreeAsync(a, stream_));
}

TEST_P(Conformance, ABufferFreesItself) {
  const Pool pool = MakePool();
  {
    Buffer<double> first = *Buffer<double>::Create(pool, 10, stream_);
    const Buffer<int> plain = *Buffer<int>::Create(pool, 5);
    Buffer<double> second = *Buffer<double>::Create(pool, 20, stream_);
    EXPECT_EQ(pool.stats().live_bytes, 260U);
    second = std::move(first);
    EXPECT_EQ(second.size_bytes(), 80U);
    EXPECT_EQ(pool.stats().live_bytes, 100U);
  }
  EXPECT_EQ(pool.stats().live_bytes, 0U);
  EXPECT_TRUE(Buffer<int>::Create(pool, 0)->empty());
  EXPECT_CODE(Buffer<int>::Create(pool, SIZE_MAX / 2), kInvalidSize);
}

}  // namespace
}  // namespace usmm::conformance
