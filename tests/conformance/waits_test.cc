// Time limits hold whatever work is queued, and what plain frees leave pending is bounded. A call
// passes by returning while the stall still holds, so nothing here is timed.

#include <algorithm>
#include <atomic>
#include <optional>

#include "fixture.h"

namespace usmm::conformance {
namespace {

using std::chrono::milliseconds;

// A scheduler of the caller's, whose one task ends once usmm has asked about it often enough.
struct OpenTask {
  Stream StreamOn(const Device& device) {
    return *device.CreateStream(
        {[] { return 0; },
         [shared = state](std::uint64_t) { return ++shared->polls > shared->ends_after; },
         {}});
  }
  ~OpenTask() { state->ends_after = 0; }

  struct State {
    std::atomic<int> polls = 0;
    std::atomic<int> ends_after = INT32_MAX;
  };
  std::shared_ptr<State> state = std::make_shared<State>();
};

TEST_P(ArenaConformance, LimitsHoldBehindWorkOnADroppedStream) {
  for (const Kind kind : Kinds()) {
    PoolOptions options = Options(4 * kMiB);
    options.wait_limit = milliseconds(20);
    const Pool pool = *device_.CreatePool(kind, options);
    void* block = *pool.Allocate(4 * kMiB);
    Stall stall(MakeStream());
    ASSERT_OK(Free(block));

    const Result<void*> refused = pool.Allocate(4 * kMiB);
    EXPECT_CODE(refused, kOutOfMemory);
    EXPECT_EQ(refused.error().pending_bytes, 4 * kMiB);
    EXPECT_CODE(pool.AllocateAsync(4 * kMiB, stream_), kOutOfMemory);
    EXPECT_EQ(*pool.Trim(), 0);
    EXPECT_CODE(pool.SetMaxSize(2 * kMiB), kInvalidArgument);
    EXPECT_TRUE(stall.holding());

    stall.Release();
    ASSERT_OK(device_.Synchronize());
    EXPECT_OK(FreeIdle(*pool.Allocate(4 * kMiB)));
  }
}

TEST_P(Conformance, NoDestructorOrTrimWaitsForADroppedStream) {
  for (const Kind kind : Kinds()) {
    std::optional<Pool> pool = MakePool(kind);
    std::optional<Stream> stream = MakeStream();
    void* idle = *pool->Allocate(4 * kMiB);
    std::optional<Buffer<char>> plain = *Buffer<char>::Create(*pool, 16 * kMiB);
    std::optional<Buffer<char>> ordered = *Buffer<char>::Create(*pool, kMiB, *stream);
    Stall stall(MakeStream());

    ASSERT_OK(FreeIdle(idle));
    plain.reset();
    ordered.reset();
    stream.reset();
    EXPECT_OK(pool->Trim());
    pool.reset();
    EXPECT_TRUE(stall.holding());
    stall.Release();
    ASSERT_OK(device_.Synchronize());
  }
}

TEST_P(Conformance, PlainFreesNeverBlock) {
  const Pool pool = MakePool();
  std::vector<void*> blocks(600);
  for (void*& block : blocks) block = *pool.Allocate(64 * kKiB);
  Stall stall(stream_);
  for (void* block : blocks) ASSERT_OK(Free(block));
  EXPECT_TRUE(stall.holding());
  EXPECT_EQ(pool.stats().pending_bytes, blocks.size() * 64 * kKiB);
}

TEST_P(Conformance, PlainFreesBehindACallbackStreamAreBounded) {
  const Pool pool = MakePool();
  OpenTask task;
  task.state->ends_after = 500;
  const Stream scheduled = task.StreamOn(device_);
  std::size_t most_pending = 0;
  for (int i = 0; i < 30; ++i) {
    ASSERT_OK(Free(*pool.Allocate(16 * kMiB)));
    most_pending = std::max(most_pending, pool.stats().pending_bytes);
  }
  EXPECT_LE(most_pending, 128 * kMiB);
}

TEST_P(Conformance, PlainFreesBehindABusyStreamAreBounded) {
  const Pool pool = MakePool();
  Stall stall(stream_);
  stall.ReleaseSoon();
  std::size_t most_pending = 0;
  for (int i = 0; i < 30; ++i) {
    ASSERT_OK(Free(*pool.AllocateAsync(16 * kMiB, device_.default_stream())));
    most_pending = std::max(most_pending, pool.stats().pending_bytes);
  }
  EXPECT_LE(most_pending, 128 * kMiB);
}

TEST_P(Conformance, APoolGrowsOnceItHasWaitedItsLimitForPlainFrees) {
  PoolOptions options = Options();
  options.wait_limit = milliseconds(5);
  const Pool pool = *device_.CreatePool(Kind::kDevice, options);
  OpenTask task;
  const Stream scheduled = task.StreamOn(device_);
  for (int i = 0; i < 12; ++i) ASSERT_OK(Free(*pool.Allocate(16 * kMiB)));
  EXPECT_EQ(pool.stats().pending_bytes, 12 * 16 * kMiB);
}

TEST_P(Conformance, AReleaseThresholdMakesNoOneWaitForABusyStream) {
  PoolOptions options = Options();
  options.release_threshold = 0;
  const Pool pool = *device_.CreatePool(Kind::kDevice, options);
  OpenTask task;
  const Stream busy = task.StreamOn(device_);
  ASSERT_OK(FreeAsync(*pool.AllocateAsync(kMiB, busy), busy));

  constexpr int kRounds = 100;
  for (int i = 0; i < kRounds; ++i) ASSERT_OK(stream_.Synchronize());
  // A wait would ask over and over.
  EXPECT_LE(task.state->polls, 4 * kRounds);
}

TEST_P(Conformance, TheVendorsPoolKeepsTheLimitToo) {
  PoolOptions options = Options(32 * kMiB);
  options.wait_limit = milliseconds(20);
  const Result<Pool> pool = device_.CreatePool(Kind::kDevice, options);
  if (!pool || pool->native() == nullptr) GTEST_SKIP() << "no vendor's pool with a cap";
  void* block = *pool->AllocateAsync(32 * kMiB, stream_);
  Stall stall(stream_);
  ASSERT_OK(FreeAsync(block, stream_));

  // The vendor may find other memory, or only the block that is still pending.
  const Result<void*> next = pool->Allocate(32 * kMiB);
  EXPECT_TRUE(stall.holding());
  if (next) {
    EXPECT_OK(FreeIdle(*next));
  } else {
    EXPECT_CODE(next, kOutOfMemory);
  }
  stall.Release();
  ASSERT_OK(device_.Synchronize());
  EXPECT_OK(FreeIdle(*pool->Allocate(32 * kMiB)));
}

}  // namespace
}  // namespace usmm::conformance
