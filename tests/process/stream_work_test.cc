// Work on a CPU stream that itself allocates and frees.

#include <gtest/gtest.h>

#include <atomic>
#include <barrier>
#include <chrono>
#include <cstdint>
#include <future>
#include <latch>
#include <thread>
#include <utility>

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

  // A wait that cannot end hangs the test.
  Pool PatientPool() const {
    PoolOptions options;
    options.strategy = GetParam();
    options.wait_limit = std::chrono::hours(1);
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

TEST_P(InsideWork, ATemporaryLastsForThePieceThatAnotherStreamIsRunning) {
  const Pool pool = NewPool();
  const Stream other = *device_.CreateStream();
  std::promise<void> checked;
  other.Enqueue([&] { checked.get_future().wait(); }).value();
  const auto work = [&] {
    EXPECT_TRUE(Free(*pool.Allocate(kMiB)));
    EXPECT_EQ(pool.stats().pending_bytes, kMiB);
    checked.set_value();
  };
  stream_.Enqueue(work).value();
  device_.Synchronize().value();
}

TEST_P(InsideWork, TemporariesBehindAnotherStreamsLongPieceAreBounded) {
  const Pool pool = PatientPool();
  const Stream other = *device_.CreateStream();
  std::promise<void> finished;
  const auto long_piece = [&] { finished.get_future().wait_for(std::chrono::milliseconds(200)); };
  other.Enqueue(long_piece).value();
  std::promise<void> freed;
  const auto work = [&] {
    freed.get_future().wait();
    for (int i = 0; i < 500; ++i) UseTemporary(pool);
    finished.set_value();
  };
  stream_.Enqueue(work).value();
  // A batch that the work could never wait for.
  EXPECT_TRUE(Free(*pool.Allocate(8 * kMiB)));
  freed.set_value();
  device_.Synchronize().value();
  EXPECT_LE(pool.stats().peak_reserved_bytes, 128 * kMiB);
}

TEST_P(InsideWork, TemporariesBehindAnotherStreamsQueueAreBounded) {
  const Pool pool = PatientPool();
  const Stream busy = *device_.CreateStream();
  const Stream helper = *device_.CreateStream();
  for (int i = 0; i < 200; ++i) {
    busy.Enqueue([] { std::this_thread::sleep_for(std::chrono::milliseconds(1)); }).value();
  }
  const auto work = [&] {
    for (int i = 0; i < 300; ++i) {
      void* block = *pool.Allocate(kMiB);
      helper.Enqueue([] {}).value();
      EXPECT_TRUE(Free(block));
    }
  };
  stream_.Enqueue(work).value();
  stream_.Synchronize().value();
  EXPECT_LE(pool.stats().peak_reserved_bytes, 128 * kMiB);
}

TEST_P(InsideWork, AStreamThatWaitsForThePieceHoldsUpNoTemporary) {
  const Pool pool = NewPool(4 * kMiB);
  const Stream follower = *device_.CreateStream();
  const Stream helper = *device_.CreateStream();
  std::promise<void> follows;
  const auto work = [&] {
    follows.get_future().wait();
    for (int i = 0; i < 100; ++i) UseTemporary(pool);
    // Work that is queued meanwhile makes a free cover other streams to their ends.
    for (int i = 0; i < 100; ++i) {
      const Result<void*> block = pool.Allocate(kMiB);
      ASSERT_EQ(block.error().message, "");
      helper.Enqueue([] {}).value();
      helper.Synchronize().value();
      EXPECT_TRUE(Free(*block));
    }
  };
  stream_.Enqueue(work).value();
  follower.WaitFor(stream_).value();
  follows.set_value();
  follower.Synchronize().value();
}

// The sanitizers see it if the free reads the stream, which is gone by then.
TEST_P(InsideWork, AThreadLocalOfAStreamsThreadFreesItsBlock) {
  const Pool pool = NewPool();
  std::promise<void> thread_ended;
  const std::future<void> ended = thread_ended.get_future();
  const auto work = [&] {
    // Destroyed after the block, which makes the future ready.
    thread_local const std::promise<void> at_exit = std::move(thread_ended);
    thread_local const Buffer<char> scratch = *Buffer<char>::Create(pool, kMiB);
  };
  device_.CreateStream()->Enqueue(work).value();
  ended.wait();
  device_.Synchronize().value();
  pool.Trim().value();
  EXPECT_EQ(pool.stats().reserved_bytes, 0);
}

TEST_P(InsideWork, TwoLongPiecesDoNotWaitForEachOther) {
  const Pool first = PatientPool();
  for (const Pool& second : {first, PatientPool()}) {
    std::latch both_running(2);
    const auto work = [&](const Pool& pool) {
      both_running.arrive_and_wait();
      for (int i = 0; i < 200; ++i) UseTemporary(pool);
    };
    stream_.Enqueue([&] { work(first); }).value();
    device_.CreateStream()->Enqueue([&] { work(second); }).value();
    device_.Synchronize().value();
    EXPECT_EQ(second.stats().live_bytes, 0);
  }
}

TEST_P(InsideWork, OneTemporaryThatIsHeldUpHoldsUpNoOthers) {
  const Pool pool = NewPool(4 * kMiB);
  const Stream helper = *device_.CreateStream();
  const auto work = [&] {
    for (int i = 0; i < 100; ++i) {
      const Result<void*> block = pool.Allocate(kMiB);
      ASSERT_EQ(block.error().message, "");
      (i == 0 ? stream_ : helper).Enqueue([] {}).value();
      helper.Synchronize().value();
      EXPECT_TRUE(Free(*block));
    }
  };
  stream_.Enqueue(work).value();
  stream_.Synchronize().value();
}

TEST_P(InsideWork, TwoBusyStreamsBothReuseTheirTemporaries) {
  const Pool pool = NewPool();
  std::barrier in_step(3);
  for (const Stream& stream : {stream_, *device_.CreateStream()}) {
    for (int i = 0; i < 100; ++i) {
      const auto work = [&] {
        in_step.arrive_and_wait();
        UseTemporary(pool);
      };
      stream.Enqueue(work).value();
    }
  }
  in_step.arrive_and_drop();
  device_.Synchronize().value();
  EXPECT_LE(pool.stats().peak_reserved_bytes, 16 * kMiB);
}

TEST_P(InsideWork, ATemporaryLastsForOlderWorkThatIsRecordedAsUsingIt) {
  const Pool pool = NewPool();
  std::promise<void> queued;
  const auto work = [&] {
    queued.get_future().wait();
    void* block = *pool.Allocate(kMiB);
    EXPECT_TRUE(RecordUse(block, stream_));
    EXPECT_TRUE(Free(block));
    EXPECT_EQ(pool.stats().pending_bytes, kMiB);
  };
  stream_.Enqueue(work).value();
  stream_.Enqueue([] {}).value();
  queued.set_value();
  stream_.Synchronize().value();
}

// The stream of callbacks makes progress only for a caller that keeps asking.
TEST_P(InsideWork, FreesBehindAStreamOfCallbacksAreBounded) {
  const Pool pool = PatientPool();
  std::atomic<std::uint64_t> submitted = 0;
  std::atomic<std::uint64_t> finished = 0;
  std::atomic<int> polls = 0;
  StreamCallbacks callbacks;
  callbacks.record = [&] { return submitted.load(); };
  callbacks.is_done = [&](std::uint64_t ticket) {
    if (++polls > 100) finished = submitted.load();
    return finished >= ticket;
  };
  const Stream scheduler = *device_.CreateStream(callbacks);
  const auto work = [&] {
    for (int i = 0; i < 40; ++i) {
      void* block = *pool.Allocate(16 * kMiB);
      ++submitted;
      polls = 0;
      EXPECT_TRUE(Free(block));
    }
  };
  stream_.Enqueue(work).value();
  stream_.Synchronize().value();
  EXPECT_LE(pool.stats().peak_reserved_bytes, 128 * kMiB);
  finished = submitted.load();
  pool.Trim().value();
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
