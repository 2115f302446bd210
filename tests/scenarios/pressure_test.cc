// Pools near their cap, and devices near their end.
#include <atomic>
#include <latch>
#include <random>
#include <thread>
#include <utility>

#include "tests/scenarios/scenario.h"

namespace usmm::scenarios {
namespace {

SCENARIO_SUITE(Pressure, true);
SCENARIO_SUITE(CapPressure, v.takes_cap());
SCENARIO_SUITE(DevicePressure, v.on_device());
SCENARIO_SUITE(PinnedPressure, v.kind == Kind::kHost);
SCENARIO_SUITE(PagePressure, v.pages());
SCENARIO_SUITE(OwnWaits, v.on_device() && !v.vendor_pool());
using Defaults = Simulated;

TEST_P(Pressure, GrowthBacksOffToWhatIsLeft) {
  // A vendor's pool cannot take less than 32 MiB.
  const std::size_t rest = variant().vendor_pool() ? 32 * kMiB : 4 * kMiB;
  config.devices[0].granted_bytes = config.max_pinned_bytes = 4 * kGiB + rest;
  config.devices[0].oversubscription = false;
  const Pool pool = NewPool();
  void* large = *pool.Allocate(4 * kGiB);
  void* small = *pool.Allocate(3 * kMiB);
  Free(large).value();
  Free(small).value();
}

TEST_P(CapPressure, GrowthBacksOffToWhatTheCapLeaves) {
  const Pool pool = NewCappedPool(kGiB + 4 * kMiB);
  void* large = *pool.Allocate(kGiB);
  const Result<void*> small = pool.Allocate(3 * kMiB);
  EXPECT_EQ(small.error().message, "");
  Free(large).value();
  Free(*small).value();
}

TEST_P(CapPressure, ARequestWaitsForTheOnlyFittingBlock) {
  config.queries_per_progress = 5;
  const Pool pool = NewCappedPool(64 * kMiB);
  const Stream a = NewStream();
  const Stream b = NewStream();
  void* first = *pool.AllocateAsync(60 * kMiB, a);
  sim::Write(a.native(), first, 60 * kMiB);
  FreeAsync(first, a).value();
  void* second = *pool.AllocateAsync(60 * kMiB, b);
  if (!variant().on_device()) sim::HostWrite(second, 60 * kMiB);
  sim::Write(b.native(), second, 60 * kMiB);
  FreeAsync(second, b).value();
  void* third = *pool.Allocate(60 * kMiB);
  sim::Write(a.native(), third, 60 * kMiB);
  Free(third).value();
}

TEST_P(OwnWaits, TheWaitForABlockThatNeverComesHasALimit) {
  config.devices[0].total_bytes = 64 * kMiB;
  PoolOptions pool_options;
  pool_options.wait_limit = std::chrono::milliseconds(20);
  const Pool pool = NewPool(pool_options);
  const Stream stream = NewStream();
  void* first = *pool.AllocateAsync(60 * kMiB, stream);
  const sim::Gate stall = sim::Stall(stream.native());
  sim::Write(stream.native(), first, 60 * kMiB);
  FreeAsync(first, stream).value();
  EXPECT_EQ(pool.Allocate(60 * kMiB).code(), ErrorCode::kOutOfMemory);
}

TEST_P(PinnedPressure, PinnedMemoryIsNotRoundedToAPowerOfTwo) {
  for (const std::size_t bytes : {129 * kMiB, 4 * kGiB + kGiB / 10}) {
    const Pool pool = NewCappedPool(bytes + 64 * kMiB);
    void* block = *pool.Allocate(bytes);
    EXPECT_LE(HeldBytes(), bytes + bytes / 16);
    EXPECT_EQ(pool.Allocate(bytes).error().shortage, Shortage::kCap);
    FreeIdle(block).value();
    pool.Trim().value();
    EXPECT_EQ(HeldBytes(), 0);
  }
}

TEST_P(PagePressure, ARefusedReservationLeadsToASmallerOne) {
  config.max_reservation_bytes = 256 * kMiB;
  const Pool pool = NewPool();
  std::vector<void*> blocks(20);
  for (void*& block : blocks) block = *pool.Allocate(100 * kMiB);
  EXPECT_GT(sim::Held().reserved_address_bytes, 0);
  for (void* block : blocks) Free(block).value();
}

TEST_F(Defaults, SlabsServeWhenNoAddressesCanBeReserved) {
  config.max_reservation_bytes = 0;
  Free(*device().pool(Kind::kDevice).Allocate(100 * kMiB)).value();
}

TEST_F(Defaults, SlabsServeARequestLargerThanAnyReservation) {
  config.max_reservation_bytes = 256 * kMiB;
  void* small = *device().pool(Kind::kDevice).Allocate(kMiB);
  const Result<void*> large = device().pool(Kind::kDevice).Allocate(kGiB);
  Free(small).value();
  Free(*large).value();
}

TEST_F(Defaults, SlabsServeWhenTheDeviceCannotMapPages) {
  config.devices[0].page_mapping = false;
  EXPECT_FALSE(device().info().abilities.page_mapping);
  Free(*device().pool(Kind::kDevice).Allocate(100 * kMiB)).value();
  PoolOptions pages;
  pages.backing = Backing::kPages;
  EXPECT_EQ(device().CreatePool(Kind::kDevice, pages).code(), ErrorCode::kUnsupported);
}

TEST_F(Defaults, SlabsServeWhenMappingTurnsOutNotToBeSupported) {
  const Pool& pool = device().pool(Kind::kDevice);
  sim::Fail(sim::Call::kCreatePage, {.status = sim::Status::kNotSupported, .times = SIZE_MAX});
  Free(*pool.Allocate(100 * kMiB)).value();
}

TEST_P(CapPressure, OfSixteenThreadsThatWantMostOfTheCapOneGetsIt) {
  constexpr int kThreads = 16;
  const Pool pool = NewCappedPool(kGiB);
  std::latch start(kThreads);
  std::latch asked(kThreads);
  std::atomic<int> granted = 0;
  std::vector<std::jthread> threads(kThreads);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&, stream = NewStream()] {
      start.arrive_and_wait();
      const Result<void*> block = pool.AllocateAsync(kGiB / 10 * 6, stream);
      asked.arrive_and_wait();
      granted += block.ok();
      EXPECT_EQ(block ? Shortage::kCap : block.error().shortage, Shortage::kCap);
      if (block) FreeAsync(*block, stream).value();
    });
  }
  threads.clear();
  EXPECT_EQ(granted, 1);
  EXPECT_LE(pool.stats().peak_reserved_bytes, kGiB);
}

TEST_F(Defaults, ASynchronisingLoopStopsCallingForMemory) {
  const auto memory_calls = [] {
    return sim::Calls(sim::Call::kAllocate) + sim::Calls(sim::Call::kFree) +
           sim::Calls(sim::Call::kMap) + sim::Calls(sim::Call::kUnmap) +
           sim::Calls(sim::Call::kPoolAllocate);
  };
  const Stream stream = NewStream();
  const auto loop = [&](int rounds) {
    for (int round = 0; round < rounds; ++round) {
      for (const Kind kind : kAllKinds) {
        void* block = *device().pool(kind).AllocateAsync(100 * kMiB, stream);
        sim::Write(stream.native(), block, 100 * kMiB);
        FreeAsync(block, stream).value();
      }
      (round % 2 == 0 ? stream.Synchronize() : device().Synchronize()).value();
    }
  };
  loop(2);
  const std::uint64_t warm = memory_calls();
  loop(100);
  EXPECT_EQ(memory_calls(), warm);
  EXPECT_EQ(sim::Totals().default_pool_calls, 0);
}

TEST_P(DevicePressure, ATrimAfterAPeakLetsAnotherProgramIn) {
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  std::vector<void*> blocks(72);
  for (void*& block : blocks) block = *pool.AllocateAsync(kGiB, stream);
  void* kept = *pool.AllocateAsync(kKiB, stream);
  for (void* block : blocks) FreeAsync(block, stream).value();
  sim::Synchronize(stream.native());
  const std::size_t before = HeldBytes();
  const std::size_t released = *pool.Trim();
  // Before CUDA 11.3, what a vendor's pool holds is an estimate.
  const bool estimated = variant().vendor_pool() && !sim::LoadedDriver().AtLeast(1103, 0);
  EXPECT_NEAR(released, before - HeldBytes(), estimated ? 32 * kMiB : 0);
  void* other = sim::AllocateDeviceMemory(68 * kGiB);
  EXPECT_NE(other, nullptr);
  sim::FreeDeviceMemory(other);
  FreeAsync(kept, stream).value();
}

TEST_P(CapPressure, AHandlerCanFreeABlockAndRetry) {
  const Pool pool = NewCappedPool(64 * kMiB);
  const Stream stream = NewStream();
  void* spilled = *pool.AllocateAsync(60 * kMiB, stream);
  sim::Write(stream.native(), spilled, 60 * kMiB);
  pool.SetOutOfMemoryHandler(
      [&](const Error&) { return spilled && Free(std::exchange(spilled, nullptr)).ok(); });
  void* block = *pool.Allocate(60 * kMiB);
  sim::Write(nullptr, block, 60 * kMiB);
  Free(block).value();
  pool.SetOutOfMemoryHandler(nullptr);
}

TEST_P(CapPressure, AHandlerThatNeverFreesEndsInOutOfMemory) {
  const Pool pool = NewCappedPool(64 * kMiB);
  int asked = 0;
  pool.SetOutOfMemoryHandler([&](const Error&) { return ++asked > 0; });
  EXPECT_EQ(pool.Allocate(65 * kMiB).code(), ErrorCode::kOutOfMemory);
  EXPECT_EQ(asked, 64);
}

TEST_P(CapPressure, TheCapIsNamedWithTrueFigures) {
  const Pool pool = NewCappedPool(64 * kMiB);
  void* live = *pool.Allocate(40 * kMiB);
  const Error error = pool.Allocate(30 * kMiB).error();
  EXPECT_EQ(error.shortage, Shortage::kCap);
  EXPECT_EQ(error.requested_bytes, 30 * kMiB);
  EXPECT_EQ(error.limit_bytes, 64 * kMiB);
  EXPECT_EQ(error.live_bytes, 40 * kMiB);
  EXPECT_EQ(error.live_bytes + error.cached_bytes + error.pending_bytes, HeldBytes());
  Free(live).value();
}

TEST_P(DevicePressure, AFullDeviceIsNamedWithTrueFigures) {
  config.devices[0].total_bytes = kGiB;
  const Pool pool = NewPool();
  void* other = sim::AllocateDeviceMemory(512 * kMiB);
  void* live = *pool.Allocate(256 * kMiB);
  const Error error = pool.Allocate(300 * kMiB).error();
  sim::FreeDeviceMemory(other);
  EXPECT_EQ(error.shortage, Shortage::kDeviceFull);
  EXPECT_EQ(error.live_bytes, 256 * kMiB);
  EXPECT_EQ(error.live_bytes + error.cached_bytes + error.pending_bytes, HeldBytes());
  Free(live).value();
}

TEST_P(PagePressure, FragmentationIsNamedWithTrueFigures) {
  const Pool pool = NewCappedPool(16 * kMiB);
  std::vector<void*> blocks(32);
  for (void*& block : blocks) block = *pool.Allocate(512 * kKiB);
  for (std::size_t i = 0; i < blocks.size(); i += 2) {
    FreeIdle(std::exchange(blocks[i], nullptr)).value();
  }
  const Error error = pool.Allocate(4 * kMiB).error();
  EXPECT_EQ(error.shortage, Shortage::kFragmentation);
  EXPECT_EQ(error.live_bytes, 8 * kMiB);
  EXPECT_EQ(error.cached_bytes, 8 * kMiB);
  EXPECT_EQ(error.largest_free_bytes, 512 * kKiB);
  for (void* block : blocks) FreeIdle(block).value();
}

TEST_P(PagePressure, IdlePagesMoveToWhereARequestNeedsThem) {
  config.devices[0].total_bytes = 512 * kMiB;
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  std::vector<void*> blocks(32);
  for (void*& block : blocks) {
    block = *pool.AllocateAsync(16 * kMiB, stream);
    sim::Write(stream.native(), block, 16 * kMiB);
  }
  for (std::size_t i = 0; i < blocks.size(); i += 2) {
    FreeAsync(std::exchange(blocks[i], nullptr), stream).value();
  }
  const Result<void*> large = pool.AllocateAsync(250 * kMiB, stream);
  for (void* block : blocks) FreeAsync(block, stream).value();
  sim::Write(stream.native(), *large, 250 * kMiB);
  FreeAsync(*large, stream).value();
}

TEST_P(DevicePressure, AnotherPoolsIdleMemoryIsTaken) {
  config.devices[0].total_bytes = kGiB;
  const Stream stream = NewStream();
  const Pool idle = NewPool();
  void* block = *idle.AllocateAsync(900 * kMiB, stream);
  sim::Write(stream.native(), block, 900 * kMiB);
  FreeAsync(block, stream).value();
  Free(*NewPool().Allocate(900 * kMiB)).value();
}

TEST_P(CapPressure, StatisticsMatchALedgerAndTheDriver) {
  config.queries_per_progress = 3;
  const Pool pool = NewCappedPool(256 * kMiB);
  const std::vector<Stream> streams = {NewStream(), NewStream()};
  std::mt19937 random(1);
  std::vector<std::pair<void*, std::size_t>> blocks(40);
  std::size_t live = 0;
  int refusals = 0;
  for (int step = 0; step < 1000; ++step) {
    auto& [block, bytes] = blocks[random() % blocks.size()];
    const Stream& stream = streams[random() % streams.size()];
    if (step % 50 == 0) pool.Trim(random() % kGiB / 8).value();
    if (block != nullptr) {
      (step % 5 == 0 ? Free(block) : FreeAsync(block, stream)).value();
      live -= bytes;
      block = nullptr;
    } else {
      bytes = 1 + random() % (std::size_t{1} << (21 + random() % 8));
      const Result<void*> result = pool.AllocateAsync(bytes, stream);
      ASSERT_EQ(result.code(), result ? ErrorCode::kOk : ErrorCode::kOutOfMemory);
      refusals += !result;
      block = result ? *result : nullptr;
      live += result ? bytes : 0;
    }
    ASSERT_EQ(pool.stats().live_bytes, live) << step;
    // Before CUDA 11.3, a vendor's pool does not tell what it holds.
    if (!variant().vendor_pool() || sim::LoadedDriver().AtLeast(1103, 0)) {
      ASSERT_EQ(pool.stats().reserved_bytes, HeldBytes()) << step;
    }
  }
  EXPECT_GT(refusals, 0);
  for (const auto& [block, bytes] : blocks) Free(block).value();
}

}  // namespace
}  // namespace usmm::scenarios
