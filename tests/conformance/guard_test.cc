// Guard mode and leak lists.

#include "fixture.h"

namespace usmm::conformance {
namespace {

// Host memory, which a test can overrun with no kernel.
Pool GuardedPool(const Device& device, PoolOptions options) {
  options.guard = true;
  return *device.CreatePool(Kind::kHost, options);
}

TEST_P(Conformance, GuardModeLeavesCorrectCodeAlone) {
  PoolOptions options = Options();
  options.guard = true;
  for (const Kind kind : Kinds()) {
    const Pool pool = *device_.CreatePool(kind, options);
    for (const std::size_t alignment : {0, 4096}) {
      void* block = *pool.AllocateAsync(101, stream_, alignment);
      EXPECT_TRUE(IsAligned(block, std::max(alignment, device_.info().default_alignment)));
      EXPECT_EQ(QueryPointer(At(block, 100)).value().size, 101U);
      EXPECT_FALSE(QueryPointer(At(block, 101)));
      EXPECT_EQ(pool.stats().live_bytes, 101U);
      Write(block, 101, 1, stream_);
      EXPECT_CODE(FreeAsync(At(block, 1), stream_), kInteriorPointer);
      EXPECT_OK(FreeAsync(block, stream_));
    }
    EXPECT_OK(pool.Trim());
    EXPECT_EQ(pool.stats().reserved_bytes, 0U);
  }
}

TEST_P(Conformance, GuardModeReportsAWriteOnEitherSideOfABlock) {
  const Pool pool = GuardedPool(device_, Options());
  for (const auto& [offset, words] :
       {std::pair{100, "past its end, at offset 100"}, {-1, "before its start, at offset -1"}}) {
    auto* block = static_cast<char*>(*pool.Allocate(100));
    block[offset] = 0;
    const Result<void> freed = offset > 0 ? FreeAsync(block, stream_) : Free(block);
    EXPECT_CODE(freed, kCorruption);
    EXPECT_TRUE(Mentions(freed.error(), words));
    EXPECT_EQ(pool.stats().live_bytes, 0U);
  }
}

TEST_P(Conformance, GuardModeReportsAWriteAfterFree) {
  const Pool pool = GuardedPool(device_, Options());
  void* block = *pool.Allocate(100);
  EXPECT_OK(FreeIdle(block));
  *At(block, 7) = 0;
  EXPECT_TRUE(Mentions(pool.Trim().error(), "after it was freed, at offset 7"));
  EXPECT_OK(pool.Trim());
}

TEST_P(Conformance, TheQuarantineCatchesALateDoubleFreeAndYieldsUnderPressure) {
  const Pool pool = GuardedPool(device_, Options(8 * kMiB));
  void* first = *pool.AllocateAsync(1000, stream_);
  EXPECT_OK(FreeAsync(first, stream_));
  void* second = *pool.AllocateAsync(1000, stream_);
  EXPECT_CODE(FreeAsync(first, stream_), kAlreadyFreed);
  EXPECT_OK(FreeAsync(second, stream_));
  for (int i = 0; i < 5; ++i) EXPECT_OK(FreeIdle(*pool.Allocate(5 * kMiB)));
}

TEST_P(Conformance, AClosingPoolListsItsLeaksWithTheirTags) {
  std::vector<Leak> leaks;
  {
    PoolOptions options = Options();
    options.on_leaks = [&](const std::vector<Leak>& found) { leaks = found; };
    const Pool pool = *device_.CreatePool(Kind::kDevice, options);
    EXPECT_OK(pool.Allocate(10));
    const ScopedTag tag("weights");
    EXPECT_OK(pool.AllocateAsync(30, stream_));
    EXPECT_OK(FreeAsync(*pool.AllocateAsync(20, stream_), stream_));
  }
  ASSERT_EQ(leaks.size(), 2U);
  EXPECT_EQ(leaks[0].size, 30U);
  EXPECT_EQ(leaks[0].tag, "weights");
  EXPECT_EQ(leaks[1].tag, "");
  for (const Leak& leak : leaks) EXPECT_OK(Free(leak.base));
}

}  // namespace
}  // namespace usmm::conformance
