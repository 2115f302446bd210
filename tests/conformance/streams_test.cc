// The stream contract: when freed memory may be reused, and that none is stranded.

#include <atomic>
#include <deque>
#include <optional>
#include <random>

#include "fixture.h"

namespace usmm::conformance {
namespace {

constexpr std::size_t kBytes = 256 * kKiB;

// Whether any of a few new blocks, which are freed again, lies on `block`.
bool IsReused(const Pool& pool, std::optional<StreamRef> stream, void* block) {
  std::vector<void*> fresh(6);
  bool reused = false;
  for (void*& next : fresh) {
    next = stream ? *pool.AllocateAsync(kBytes, *stream) : *pool.Allocate(kBytes);
    reused |= Overlap(next, block, kBytes);
  }
  for (void* next : fresh) EXPECT_OK(stream ? FreeAsync(next, *stream) : FreeIdle(next));
  return reused;
}

// Some drivers wait for stalled work when they pin or map memory, so tests grow their pool first.
void WarmUp(const Pool& pool, const Stream& stream) {
  std::vector<void*> blocks(20);
  for (void*& block : blocks) block = *pool.AllocateAsync(kBytes, stream);
  for (void* block : blocks) EXPECT_OK(FreeAsync(block, stream));
  EXPECT_OK(stream.Synchronize());
}

TEST_P(ArenaConformance, AStreamReusesItsOwnDeviceFreesWithoutWaiting) {
  const Pool pool = MakePool();
  void* block = *pool.AllocateAsync(kBytes, stream_);
  const Stall stall(stream_);
  EXPECT_OK(FreeAsync(block, stream_));
  EXPECT_TRUE(IsReused(pool, stream_, block));
  EXPECT_TRUE(stall.holding());
}

TEST_P(ArenaConformance, AnotherStreamGetsABlockOnlyAfterItsWorkAndDoesNotWait) {
  const Pool pool = MakePool();
  const Stream other = MakeStream();
  WarmUp(pool, other);
  void* block = *pool.AllocateAsync(kBytes, stream_);
  Stall stall(stream_);
  EXPECT_OK(FreeAsync(block, stream_));
  EXPECT_FALSE(IsReused(pool, other, block));
  EXPECT_FALSE(IsReused(pool, std::nullopt, block));
  EXPECT_OK(other.Synchronize());
  EXPECT_TRUE(stall.holding());
}

TEST_P(ArenaConformance, FinishedFreesServeOtherStreamsBeforeThePoolGrows) {
  const Pool pool = MakePool();
  EXPECT_OK(FreeAsync(*pool.AllocateAsync(64 * kMiB, stream_), stream_));
  EXPECT_OK(stream_.Synchronize());
  const std::size_t reserved = pool.stats().reserved_bytes;
  EXPECT_OK(FreeIdle(*pool.AllocateAsync(64 * kMiB, MakeStream())));
  EXPECT_EQ(pool.stats().reserved_bytes, reserved);
}

TEST_P(Conformance, AFreeOnAnotherStreamWaitsForBoth) {
  for (const Kind kind : Kinds()) {
    for (const bool stall_allocating : {true, false}) {
      const Pool pool = MakePool(kind);
      const Stream freeing = MakeStream();
      WarmUp(pool, stream_);
      void* block = *pool.AllocateAsync(kBytes, stream_);
      Stall stall(stall_allocating ? stream_ : freeing);
      EXPECT_OK(FreeAsync(block, freeing));
      EXPECT_FALSE(IsReused(pool, stall_allocating ? freeing : stream_, block));
      stall.Release();
      EXPECT_OK(device_.Synchronize());
    }
  }
}

TEST_P(Conformance, AStreamWithARecordedUseReadsTheOriginalData) {
  const Pool pool = MakePool();
  const Stream reader = MakeStream();
  WarmUp(pool, stream_);
  void* seen = *pool.Allocate(kBytes);
  void* block = *pool.AllocateAsync(kBytes, stream_);
  Write(block, kBytes, 1, stream_);
  EXPECT_OK(reader.WaitFor(stream_));
  EXPECT_OK(RecordUse(At(block, 5), reader));
  Stall stall(reader);
  EXPECT_OK(Copy(seen, block, kBytes, reader));
  EXPECT_OK(FreeAsync(block, stream_));

  void* next = *pool.AllocateAsync(kBytes, stream_);
  Write(next, kBytes, 2, stream_);
  EXPECT_FALSE(Overlap(next, block, kBytes));
  stall.Release();
  EXPECT_EQ(Read(seen, kBytes, reader), Bytes(kBytes, 1));
  EXPECT_OK(FreeAsync(next, stream_));
  EXPECT_OK(FreeIdle(seen));
}

TEST_P(Conformance, HostAndSharedBlocksAreReusedOnlyAfterTheirWork) {
  for (const Kind kind : Kinds()) {
    if (kind == Kind::kDevice) continue;
    const Pool pool = MakePool(kind);
    WarmUp(pool, stream_);
    void* block = *pool.AllocateAsync(kBytes, stream_);
    const Stall stall(stream_);
    const std::size_t pending = pool.stats().pending_bytes;
    EXPECT_OK(FreeAsync(block, stream_));
    EXPECT_EQ(pool.stats().pending_bytes, pending + kBytes);
    EXPECT_FALSE(IsReused(pool, stream_, block));
  }
}

TEST_P(Conformance, APlainFreeWaitsForStreamsThatItWasNeverToldOf) {
  for (const Kind kind : Kinds()) {
    const Pool pool = MakePool(kind);
    const Stream stranger = MakeStream();
    WarmUp(pool, stream_);
    void* block = *pool.Allocate(kBytes);
    const Stall stall(stranger);
    EXPECT_OK(Free(block));
    EXPECT_FALSE(IsReused(pool, std::nullopt, block));
    EXPECT_FALSE(IsReused(pool, stream_, block));
  }
}

TEST_P(Conformance, PlainFreesAreBoundedInCountAndBytes) {
  for (const auto& [bytes, count] : {std::pair{std::size_t{256}, 600}, {4 * kMiB, 30}}) {
    const Pool pool = MakePool();
    for (int i = 0; i < count; ++i) {
      EXPECT_OK(Free(*pool.Allocate(bytes)));
      ASSERT_LE(pool.stats().pending_bytes, std::min(256 * bytes, 8 * kMiB));
    }
  }
}

TEST_P(Conformance, ADestroyedStreamStillProtectsItsFrees) {
  const Pool pool = MakePool();
  WarmUp(pool, stream_);
  for (const bool bare : {false, true}) {
    std::optional<Stream> doomed = MakeStream();
    const StreamRef ref = bare ? device_.Borrow(doomed->native()) : StreamRef(*doomed);
    void* block = *pool.AllocateAsync(kBytes, ref);
    const Stall stall(*doomed);
    EXPECT_OK(FreeAsync(block, ref));
    doomed.reset();
    const Stream heir = MakeStream();
    if (pool.native() != nullptr) continue;  // A vendor's pool may reuse it behind a wait.
    EXPECT_FALSE(IsReused(pool, bare ? device_.Borrow(heir.native()) : StreamRef(heir), block));
  }
}

TEST_P(Conformance, AdoptedAndDefaultStreamsOrderTheirBlocks) {
  const Pool pool = MakePool();
  EXPECT_EQ(*device_.AdoptStream(nullptr), device_.default_stream());
  for (const Stream& stream : {*device_.AdoptStream(stream_.native()), device_.default_stream()}) {
    void* block = *pool.AllocateAsync(100, device_.Borrow(stream.native()));
    Write(block, 100, 6, stream);
    EXPECT_EQ(Read(block, 100, stream), Bytes(100, 6));
    EXPECT_OK(FreeAsync(block, stream));
  }
  EXPECT_OK(stream_.Synchronize());  // The adopter did not destroy it.
}

TEST_P(Conformance, AStreamOfCallbacksHoldsMemoryUntilItsFenceIsDone) {
  struct Schedule {
    std::atomic<std::uint64_t> submitted = 1;
    std::atomic<std::uint64_t> finished = 0;
  };
  const auto schedule = std::make_shared<Schedule>();
  const Stream own =
      *device_.CreateStream({[=] { return schedule->submitted.load(); },
                             [=](std::uint64_t at) { return at <= schedule->finished; }, nullptr});
  const Pool pool = MakePool();
  void* ordered = *pool.AllocateAsync(kBytes, own);
  void* plain = *pool.Allocate(kBytes);
  EXPECT_CODE(Fill(ordered, 1, "", 1, own), kUnsupported);
  EXPECT_OK(FreeAsync(ordered, own));
  EXPECT_OK(Free(plain));
  EXPECT_OK(device_.Synchronize());
  EXPECT_OK(pool.Trim());
  EXPECT_FALSE(IsReused(pool, stream_, ordered));
  EXPECT_FALSE(IsReused(pool, std::nullopt, plain));

  schedule->finished = 1;
  EXPECT_OK(own.Synchronize());
  EXPECT_OK(stream_.Synchronize());
  EXPECT_OK(pool.Trim());
  EXPECT_EQ(pool.stats().reserved_bytes, 0U);
  EXPECT_CODE(device_.CreateStream(StreamCallbacks()), kInvalidArgument);
}

TEST_P(ArenaConformance, AProducerAndAConsumerKeepReservedMemoryFlat) {
  constexpr int kBlocks = 1'000'000;
  constexpr int kMostInFlight = 1000;
  const Pool pool = MakePool();
  const Stream consumer = MakeStream();
  for (int i = 1; i <= kBlocks; ++i) {
    FreeAsync(*pool.AllocateAsync(4 * kKiB, stream_), consumer).value();
    if (i % kMostInFlight == 0) consumer.Synchronize().value();
  }
  EXPECT_LE(pool.stats().peak_reserved_bytes, 16 * kMiB);
}

TEST_P(ArenaConformance, ShortLivedStreamsLeaveNoMemoryBehind) {
  const Pool pool = MakePool();
  for (int i = 0; i < 1000; ++i) {
    const Stream brief = MakeStream();
    const StreamRef ref = i % 2 == 0 ? StreamRef(brief) : device_.Borrow(brief.native());
    ASSERT_OK(FreeAsync(*pool.AllocateAsync(kMiB, ref), ref));
    ASSERT_OK(brief.Synchronize());
  }
  EXPECT_LE(pool.stats().peak_reserved_bytes, 16 * kMiB);
  EXPECT_OK(pool.Trim());
  EXPECT_EQ(pool.stats().reserved_bytes, 0U);
}

TEST_P(Conformance, ThreadsFreeEachOthersBlocksWithoutOverlap) {
  struct Marked {
    void* block;
    std::size_t bytes;
    unsigned char mark;
  };
  const Pool pool = MakePool();
  std::mutex mutex;
  std::deque<Marked> exchange;
  const auto work = [&](unsigned seed) {
    std::mt19937 random(seed);
    const Stream stream = MakeStream();
    for (int i = 0; i < 200; ++i) {
      Marked mine = {nullptr, 1 + random() % 20'000, static_cast<unsigned char>(random())};
      mine.block = *pool.AllocateAsync(mine.bytes, stream, std::size_t{1} << random() % 14);
      Write(mine.block, mine.bytes, mine.mark, stream);
      EXPECT_OK(stream.Synchronize());
      std::unique_lock lock(mutex);
      exchange.push_back(mine);
      if (exchange.size() < 16) continue;
      const Marked theirs = exchange.front();
      exchange.pop_front();
      lock.unlock();
      EXPECT_EQ(Read(theirs.block, theirs.bytes, stream), Bytes(theirs.bytes, theirs.mark));
      EXPECT_OK(i % 4 == 0 ? Free(theirs.block) : FreeAsync(theirs.block, stream));
    }
  };
  {
    std::vector<std::jthread> threads(4);
    for (unsigned seed = 0; seed < threads.size(); ++seed) threads[seed] = std::jthread(work, seed);
  }
  for (const Marked& left : exchange) EXPECT_OK(FreeIdle(left.block));
  EXPECT_EQ(pool.stats().live_bytes, 0U);
}

TEST_P(Conformance, BlocksAndWorkOutliveTheirPoolStreamAndDevice) {
  void* block = nullptr;
  std::optional<Stall> stall;
  {
    DeviceOptions apart;
    apart.max_alloc_size = kGiB;
    const Device device = *GetParam().device.open(apart);
    const Pool pool = *device.CreatePool(Kind::kDevice, Options());
    const Stream stream = *device.CreateStream();
    block = *pool.AllocateAsync(kBytes, stream);
    void* scratch = *pool.AllocateAsync(kBytes, stream);
    Write(scratch, kBytes, 8, stream);
    stall.emplace(stream);
    EXPECT_OK(Copy(block, scratch, kBytes, stream));
    EXPECT_OK(FreeAsync(scratch, stream));
    EXPECT_OK(stream_.WaitFor(stream));
  }
  EXPECT_TRUE(stall->holding());
  stall->Release();
  EXPECT_FALSE(QueryPointer(block).value().pool);
  EXPECT_EQ(Read(block, kBytes, stream_), Bytes(kBytes, 8));
  EXPECT_OK(Free(block));
  EXPECT_OK(device_.Synchronize());
  EXPECT_FALSE(QueryPointer(block));
}

}  // namespace
}  // namespace usmm::conformance
