// Reuse between streams of every sort. Most verdicts come from the checker.
#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>
#include <random>
#include <thread>
#include <utility>

#include "tests/scenarios/scenario.h"

namespace usmm::scenarios {
namespace {

SCENARIO_SUITE(Reuse, true);
SCENARIO_SUITE(ArenaReuse, v.arena());

constexpr std::size_t kBytes = 3 * kMiB;

// Allocates, writes the whole block, and frees, all on one stream.
void UseABlock(const Pool& pool, StreamRef stream, NativeStream native,
               std::size_t bytes = kBytes) {
  void* block = *pool.AllocateAsync(bytes, stream);
  if (pool.kind() != Kind::kDevice) sim::HostWrite(block, bytes);
  sim::Write(native, block, bytes);
  FreeAsync(block, stream).value();
}

void UseABlock(const Pool& pool, const Stream& stream, std::size_t bytes = kBytes) {
  UseABlock(pool, stream, stream.native(), bytes);
}

TEST_P(Reuse, AStalledStreamThatRecordedItsUseReadsTheOriginalData) {
  const Pool pool = NewPool();
  const Stream a = NewStream();
  const Stream b = NewStream();
  void* block = *pool.AllocateAsync(kBytes, a);
  sim::Set(a.native(), block, 1, 1);
  b.WaitFor(a).value();
  unsigned char seen = 0;
  sim::Gate stall = sim::Stall(b.native());
  sim::Copy(b.native(), &seen, block, 1);
  RecordUse(block, b).value();
  FreeAsync(block, a).value();

  void* next = *pool.AllocateAsync(kBytes, a);
  if (!variant().on_device()) *static_cast<unsigned char*>(next) = 2;
  sim::Set(a.native(), next, 2, 1);
  stall.Open();
  b.Synchronize().value();
  EXPECT_EQ(seen, 1);
  FreeAsync(next, a).value();
}

TEST_P(Reuse, AFreeOnAnotherStreamCoversTheAllocatingStreamToo) {
  const Pool pool = NewPool();
  const Stream a = NewStream();
  const Stream b = NewStream();
  const sim::Gate stall = sim::Stall(a.native());
  void* block = *pool.AllocateAsync(kBytes, a);
  sim::Write(a.native(), block, kBytes);
  FreeAsync(block, b).value();
  UseABlock(pool, b);
}

TEST_P(Reuse, ANewStreamWithAnOldHandleGetsNothingUnordered) {
  const Pool pool = NewPool();
  NativeStream old_handle = sim::CreateStream();
  const sim::Gate stall = sim::Stall(old_handle);
  UseABlock(pool, device().Borrow(old_handle), old_handle);
  sim::DestroyStream(old_handle);
  NativeStream new_handle = sim::CreateStream();
  ASSERT_EQ(new_handle, old_handle);
  UseABlock(pool, device().Borrow(new_handle), new_handle);
  sim::DestroyStream(new_handle);
}

TEST_P(Reuse, AStreamDestroyedWhileBusyKeepsItsFreesAndItsBlocks) {
  const Pool pool = NewPool();
  std::optional<Stream> old_stream = NewStream();
  const sim::Gate stall = sim::Stall(old_stream->native());
  UseABlock(pool, *old_stream);
  void* survivor = *pool.AllocateAsync(kBytes, *old_stream);
  sim::Write(old_stream->native(), survivor, kBytes);
  old_stream.reset();
  const Stream stream = NewStream();
  FreeAsync(survivor, stream).value();
  UseABlock(pool, stream);
  UseABlock(pool, stream, 2 * kBytes);
}

TEST_P(Reuse, ThousandsOfShortLivedStreamsLeaveNothingBehind) {
  const Pool pool = NewPool();
  std::size_t most_events = 0;
  for (int i = 0; i < 10'000; ++i) {
    if (i % 2 == 0) {
      UseABlock(pool, NewStream());
    } else {
      NativeStream bare = sim::CreateStream();
      UseABlock(pool, device().Borrow(bare), bare);
      sim::DestroyStream(bare);
    }
    if (i % 100 == 0) most_events = std::max(most_events, sim::Held().events);
  }
  EXPECT_LT(most_events, 500);
  EXPECT_LT(pool.stats().peak_reserved_bytes, 100 * kBytes);
  FreeIdle(*pool.Allocate(kBytes)).value();
  device().Synchronize().value();
  pool.Trim().value();
  EXPECT_EQ(HeldBytes(), 0);
}

TEST_P(Reuse, ThePerThreadHandleIsADifferentStreamInEachThread) {
  const Pool pool = NewPool();
  std::vector<sim::Gate> stalls;
  for (int i = 0; i < 4; ++i) {
    std::thread([&, context = sim::CurrentContext()] {
      sim::SetCurrentContext(context);
      stalls.push_back(sim::Stall(sim::kPerThreadStream));
      if (i < 2)
        return UseABlock(pool, device().Borrow(sim::kPerThreadStream), sim::kPerThreadStream);
      UseABlock(pool, *device().AdoptStream(sim::kPerThreadStream), sim::kPerThreadStream);
    }).join();
  }
}

// Another thread cannot fence this stream: its per-thread handle names its own.
TEST_P(Reuse, AnAdoptedPerThreadStreamIsNotFencedFromAnotherThread) {
  const Pool pool = NewPool();
  const Stream mine = *device().AdoptStream(sim::kPerThreadStream);
  const sim::Gate stall = sim::Stall(sim::kPerThreadStream);
  UseABlock(pool, mine, sim::kPerThreadStream);
  std::thread([&, other = NewStream()] {
    pool.Trim().value();
    UseABlock(pool, other);
    UseABlock(pool, other, 2 * kBytes);
  }).join();
}

TEST_P(Reuse, AStreamWithRoomToGrowDoesNotWaitForAStalledOne) {
  const Pool pool = NewPool();
  const Stream a = NewStream();
  const Stream b = NewStream();
  const sim::Gate stall = sim::Stall(a.native());
  UseABlock(pool, a);
  UseABlock(pool, b);
  EXPECT_TRUE(sim::IsIdle(b.native()));
  EXPECT_FALSE(sim::IsIdle(a.native()));
}

TEST_P(Reuse, APlainFreeCoversAStreamThatUsmmHasNeverSeen) {
  config.queries_per_progress = 10;
  const Pool pool = NewPool();
  NativeStream unseen = sim::CreateStream();
  // Enough rounds to complete several batches of frees.
  std::vector<unsigned char> seen(2000);
  for (std::size_t i = 0; i < seen.size(); ++i) {
    void* block = *pool.Allocate(kKiB);
    if (!variant().on_device()) sim::HostWrite(block, kKiB);
    sim::Set(nullptr, block, i % 251, 1);
    sim::Wait(unseen, nullptr);
    sim::Copy(unseen, &seen[i], block, 1);
    Free(block).value();
  }
  sim::Synchronize(unseen);
  for (std::size_t i = 0; i < seen.size(); ++i) ASSERT_EQ(seen[i], i % 251);
  sim::DestroyStream(unseen);
}

TEST_P(ArenaReuse, HitsGoOnWhileAThreadIsStuckInTheDriver) {
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  const auto hits = [&] {
    for (int i = 0; i < 100; ++i) {
      UseABlock(pool, stream, kKiB);
      FreeIdle(*pool.Allocate(kKiB)).value();
    }
  };
  hits();
  const sim::Call grow = variant().pages() ? sim::Call::kCreatePage : sim::Call::kAllocate;
  const sim::Call shrink = variant().pages() ? sim::Call::kUnmap : sim::Call::kFree;
  for (const sim::Call call : {grow, sim::Call::kSynchronizeContext, shrink}) {
    std::jthread stuck;
    const sim::Gate gate = sim::Block(call);
    stuck = std::jthread([&, other = NewStream()] {
      Free(*pool.AllocateAsync(kGiB, other)).value();
      device().Synchronize().value();
      pool.Trim(kGiB / 2).value();
    });
    gate.AwaitArrival();
    hits();
  }
  EXPECT_EQ(pool.stats().live_bytes, 0);
}

TEST_P(ArenaReuse, HitsGoOnWhileAStreamNeverFinishes) {
  const Pool pool = NewPool();
  const Stream stalled = NewStream();
  const Stream stream = NewStream();
  const sim::Gate stall = sim::Stall(stalled.native());
  UseABlock(pool, stalled);
  for (int i = 0; i < 1000; ++i) UseABlock(pool, stream);
  EXPECT_TRUE(sim::IsIdle(stream.native()));
  EXPECT_LT(pool.stats().reserved_bytes, 100 * kBytes) << "the stalled free held up the others";
}

TEST_P(Reuse, AProducerAndAConsumerReachASteadySize) {
  const Pool pool = NewPool();
  const Stream producer = NewStream();
  const Stream consumer = NewStream();
  for (int i = 0; i < 5000; ++i) {
    void* block = *pool.AllocateAsync(kMiB, producer);
    sim::Write(producer.native(), block, kMiB);
    consumer.WaitFor(producer).value();
    sim::Read(consumer.native(), block, kMiB);
    FreeAsync(block, consumer).value();
  }
  EXPECT_LE(pool.stats().peak_reserved_bytes, 128 * kMiB);
}

TEST_P(Reuse, ThreadsFreeEachOthersBlocks) {
  struct Handed {
    void* block;
    std::size_t bytes;
  };
  const Pool pool = NewPool();
  std::mutex mutex;
  std::deque<Handed> queue;
  std::vector<std::jthread> threads(4);
  for (unsigned seed = 0; std::jthread & thread : threads) {
    thread = std::jthread([&, seed = ++seed, stream = NewStream()] {
      std::mt19937 random(seed);
      for (int i = 0; i < 500; ++i) {
        const std::size_t alignment = std::size_t{256} << random() % 10;
        Handed handed = {nullptr, 1 + random() % kMiB};
        handed.block = *pool.AllocateAsync(handed.bytes, stream, alignment);
        EXPECT_EQ(Address(handed.block) % alignment, 0);
        sim::Write(stream.native(), handed.block, handed.bytes);
        {
          const std::lock_guard lock(mutex);
          queue.push_back(handed);
          if (queue.size() < 50) continue;
          handed = queue.front();
          queue.pop_front();
        }
        FreeAsync(handed.block, stream).value();
      }
    });
  }
  threads.clear();
  for (const Handed& handed : queue) Free(handed.block).value();
  EXPECT_EQ(pool.stats().live_bytes, 0);
}

TEST_P(Reuse, ReusedMemoryIsZeroedOnRequest) {
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  for (int i = 0; i < 3; ++i) {
    void* block = i == 1 ? *pool.AllocateZeroed(kKiB) : *pool.AllocateZeroedAsync(kKiB, stream);
    EXPECT_EQ(Peek(block, stream.native()), 0);
    sim::Set(stream.native(), block, 0xff, kKiB);
    FreeAsync(block, stream).value();
    stream.Synchronize().value();
  }
}

TEST_P(Reuse, ClosingAPoolWithLiveBlocksAndQueuedWorkIsSafe) {
  const Stream stream = NewStream();
  sim::Gate stall = sim::Stall(stream.native());
  void* block = nullptr;
  {
    const Pool pool = NewPool();
    UseABlock(pool, stream);
    block = *pool.AllocateAsync(kBytes, stream);
  }
  sim::Set(stream.native(), block, 9, 1);
  unsigned char seen = 0;
  sim::Copy(stream.native(), &seen, block, 1);
  FreeAsync(block, stream).value();
  stall.Open();
  stream.Synchronize().value();
  EXPECT_EQ(seen, 9);
  EXPECT_EQ(HeldBytes(), 0);
}

}  // namespace
}  // namespace usmm::scenarios
