// Work on a CPU stream that itself allocates and frees.

#include <gtest/gtest.h>

#include <chrono>
#include <future>

#include "usmm/usmm.h"

namespace usmm {
namespace {

constexpr std::size_t kMiB = std::size_t{1} << 20;

class InsideWork : public testing::TestWithParam<Strategy> {
 protected:
  Pool NewPool(std::size_t max_size = 0) const {
    PoolOptions options;
    options.strategy = GetParam();
    options.max_size = max_size;
    options.wait_limit = std::chrono::milliseconds(100);
    return *device_.CreatePool(Kind::kHost, options);
  }

  static void UseTemporary(const Pool& pool) {
    const Result<void*> block = pool.Allocate(kMiB);
    ASSERT_EQ(block.error().message, "");
    EXPECT_TRUE(Free(*block));
  }

  const Device device_ = *Device::Open("cpu");
  const Stream stream_ = *device_.CreateStream();
};

INSTANTIATE_TEST_SUITE_P(, InsideWork, testing::Values(Strategy::kArena, Strategy::kDriver),
                         [](const auto& info) { return ToString(info.param); });

TEST_P(InsideWork, EachPieceReusesTheTemporaryOfTheLast) {
  for (const Pool& pool : {NewPool(), NewPool(4 * kMiB)}) {
    for (int i = 0; i < 100; ++i) {
      stream_.Enqueue([&] { UseTemporary(pool); }).value();
      stream_.Synchronize().value();
    }
    EXPECT_LE(pool.stats().peak_reserved_bytes, 4 * kMiB);
  }
}

TEST_P(InsideWork, OneLongPieceReusesItsOwnTemporaries) {
  for (const Pool& pool : {NewPool(), NewPool(4 * kMiB)}) {
    stream_
        .Enqueue([&] {
          for (int i = 0; i < 100; ++i) UseTemporary(pool);
        })
        .value();
    stream_.Synchronize().value();
    EXPECT_LE(pool.stats().peak_reserved_bytes, 4 * kMiB);
  }
}

TEST_P(InsideWork, TemporariesAreReusedWithMoreWorkQueuedBehind) {
  for (const Pool& pool : {NewPool(), NewPool(4 * kMiB)}) {
    std::promise<void> queued;
    stream_.Enqueue([&] { queued.get_future().wait(); }).value();
    for (int i = 0; i < 100; ++i) stream_.Enqueue([&] { UseTemporary(pool); }).value();
    queued.set_value();
    stream_.Synchronize().value();
    EXPECT_LE(pool.stats().peak_reserved_bytes, 4 * kMiB);
  }
}

TEST_P(InsideWork, ATemporaryLastsForTheWorkThatItsPieceQueues) {
  const Pool pool = NewPool();
  const auto work = [&] {
    void* block = *pool.Allocate(kMiB);
    stream_.Enqueue([] {}).value();
    EXPECT_TRUE(Free(block));
    EXPECT_EQ(pool.stats().pending_bytes, kMiB);
  };
  stream_.Enqueue(work).value();
  stream_.Synchronize().value();
}

TEST_P(InsideWork, ATemporaryLastsForWorkThatAnotherThreadQueues) {
  const Pool pool = NewPool();
  std::promise<void> allocated;
  std::promise<void> queued;
  const auto work = [&] {
    void* block = *pool.Allocate(kMiB);
    allocated.set_value();
    queued.get_future().wait();
    EXPECT_TRUE(Free(block));
    EXPECT_EQ(pool.stats().pending_bytes, kMiB);
  };
  stream_.Enqueue(work).value();
  allocated.get_future().wait();
  stream_.Enqueue([] {}).value();
  queued.set_value();
  stream_.Synchronize().value();
}

TEST_P(InsideWork, ItsFreesDoNotStarveThoseOfOtherThreads) {
  const Pool pool = NewPool();
  for (int i = 0; i < 200; ++i) {
    UseTemporary(pool);
    stream_.Enqueue([&] { EXPECT_TRUE(Free(*pool.Allocate(32 * kMiB))); }).value();
    stream_.Synchronize().value();
  }
  EXPECT_LE(pool.stats().pending_bytes, 32 * kMiB);
}

TEST_P(InsideWork, AFreeStillCoversOtherStreamsAndLaterWork) {
  const Pool pool = NewPool();
  for (const Stream& user : {*device_.CreateStream(), stream_}) {
    void* block = *pool.Allocate(kMiB);
    std::promise<void> queued;
    std::promise<void> checked;
    stream_
        .Enqueue([&] {
          queued.get_future().wait();
          EXPECT_TRUE(Free(block));
          void* next = *pool.Allocate(kMiB);
          EXPECT_NE(next, block);
          EXPECT_EQ(pool.stats().pending_bytes, kMiB);
          EXPECT_TRUE(FreeIdle(next));
          checked.set_value();
        })
        .value();
    user.Enqueue([&] { checked.get_future().wait(); }).value();
    queued.set_value();
    device_.Synchronize().value();
    pool.Trim().value();
    EXPECT_EQ(pool.stats().reserved_bytes, 0);
  }
}

}  // namespace
}  // namespace usmm
