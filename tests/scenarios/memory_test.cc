// How much a pool holds, beside what is live in it.
#include <malloc.h>
#include <unistd.h>

#include <array>
#include <deque>
#include <fstream>
#include <random>
#include <utility>

#include "tests/scenarios/caller.h"

namespace usmm::scenarios {
namespace {

SCENARIO_SUITE(Waste, v.arena());
SCENARIO_SUITE(PageWaste, v.pages());
using DefaultWaste = Simulated;

constexpr std::array kAllForms = {Form::kStream, Form::kBareHandle, Form::kPlain};
constexpr std::array kStreamForms = {Form::kStream, Form::kBareHandle};

testing::AssertionResult PeakedWithin(const Pool& pool, double factor, std::size_t extra) {
  const PoolStats stats = pool.stats();
  const auto most = static_cast<std::size_t>(factor * static_cast<double>(stats.peak_live_bytes));
  return testing::AssertionResult(stats.peak_reserved_bytes <= most + extra)
         << stats.peak_reserved_bytes / kMiB << " MiB reserved for a peak of "
         << stats.peak_live_bytes / kMiB << " MiB live";
}

constexpr std::size_t kFewPages = 32 * kMiB;

void FreeAllIdle(const Device& device, const std::vector<void*>& blocks) {
  device.Synchronize().value();
  for (void* block : blocks) FreeIdle(block).value();
}

void Burst(const Pool& pool, const Caller& caller, std::size_t largest, std::mt19937& random) {
  std::array<void*, 32> blocks = {};
  for (void*& block : blocks) block = *caller.Allocate(pool, 1 + random() % largest);
  for (void* block : blocks) caller.Free(block);
  caller.Synchronize();
}

TEST_P(Waste, StreamsThatPeakInTurnShareOnePeak) {
  for (const Form form : kAllForms) {
    for (const std::size_t largest : {kMiB, 24 * kMiB}) {
      const Pool pool = NewPool();
      std::deque<Caller> callers;
      std::vector<void*> held;
      for (int i = 0; i < 24; ++i) {
        const Caller& caller = callers.emplace_back(device(), form);
        for (int k = 0; k < 256; ++k) held.push_back(*caller.Allocate(pool, 256));
      }
      std::mt19937 random(1);
      for (int round = 0; round < 2; ++round) {
        for (const Caller& caller : callers) Burst(pool, caller, largest, random);
      }
      // Any of the other handles could be capturing unseen, so slabs go back only much later.
      const bool spares_captures = form == Form::kBareHandle && !variant().pages();
      EXPECT_TRUE(spares_captures ? PeakedWithin(pool, 2, 256 * kMiB + largest)
                                  : PeakedWithin(pool, variant().pages() ? 1.25 : 1.5, kFewPages))
          << form << ", blocks up to " << largest;
      FreeAllIdle(device(), held);
    }
  }
}

TEST_P(Waste, StreamsThatPeakAndCloseShareOnePeak) {
  for (const Form form : kStreamForms) {
    const Pool pool = NewPool();
    std::vector<void*> held;
    std::mt19937 random(2);
    for (int i = 0; i < 40; ++i) {
      const Caller caller(device(), form);
      held.push_back(*caller.Allocate(pool, 1000));
      Burst(pool, caller, 4 * kMiB, random);
    }
    // usmm cannot know that the earlier handles are gone, so it frees no slab here either.
    const bool spares_captures = form == Form::kBareHandle && !variant().pages();
    EXPECT_TRUE(PeakedWithin(pool, spares_captures ? 1.5 : 1.25, kFewPages)) << form;
    FreeAllIdle(device(), held);
  }
}

TEST_P(Waste, AStreamForEachRequestFitsASmallCap) {
  for (const Form form : kStreamForms) {
    for (const auto& [bytes, stays_open] : {std::pair(256, false), {256, true}, {9000, false}}) {
      const Pool pool = NewCappedPool(4 * kMiB);
      std::deque<Caller> callers;
      std::vector<void*> results;
      for (int i = 0; i < 300 && !HasFailure(); ++i) {
        if (!stays_open) callers.clear();
        const Caller& caller = callers.emplace_back(device(), form);
        const Result<void*> result = caller.Allocate(pool, bytes);
        EXPECT_EQ(result.error().message, "") << form << ", request " << i << " of " << bytes;
        if (!result) continue;
        results.push_back(*result);
        sim::Write(caller.native(), *result, bytes);
        caller.Synchronize();
      }
      FreeAllIdle(device(), results);
    }
  }
}

TEST_P(Waste, AStreamForEachRequestStaysNearThePeakWithNoCap) {
  for (const Form form : kStreamForms) {
    for (const std::size_t bytes : {std::size_t{256}, 40 * kKiB}) {
      const Pool pool = NewPool();
      std::vector<void*> results;
      for (int i = 0; i < 700; ++i) {
        const Caller caller(device(), form);
        results.push_back(*caller.Allocate(pool, bytes));
        caller.Synchronize();
      }
      EXPECT_TRUE(PeakedWithin(pool, 1.04, 20 * kMiB)) << form << ", results of " << bytes;
      FreeAllIdle(device(), results);
    }
  }
}

enum class Busy { kNever, kAtEachAllocation, kAlways };

// Each step replaces the buffer with a larger one.
void GrowBuffer(const Device& device, const Pool& pool, Form form, std::size_t step, Busy busy) {
  const Caller caller(device, form);
  const Caller other(device, Form::kStream);
  std::optional<sim::Gate> stall;
  void* buffer = nullptr;
  for (std::size_t bytes = step; bytes <= 150 * step; bytes += step) {
    if (busy != Busy::kNever && !stall) stall.emplace(sim::Stall(other.native()));
    caller.Free(std::exchange(buffer, *caller.Allocate(pool, bytes)));
    if (busy != Busy::kAlways) stall.reset();
    caller.Synchronize();
  }
  caller.Free(buffer);
}

TEST_P(Waste, AGrowingBufferStaysNearItsPeak) {
  for (const Form form : kAllForms) {
    for (const std::size_t step : {100 * kKiB, kMiB, 3 * kMiB + 512}) {
      const Pool pool = NewPool();
      GrowBuffer(device(), pool, form, step, Busy::kNever);
      EXPECT_TRUE(PeakedWithin(pool, 1.25, kFewPages)) << form << ", steps of " << step;
    }
  }
}

// Outgrown slabs can go back only at the synchronisation after the request that left them.
TEST_P(Waste, AGrowingBufferStaysNearItsPeakOnADeviceThatIsBusyAtEachAllocation) {
  const Pool pool = NewPool();
  GrowBuffer(device(), pool, Form::kStream, 3 * kMiB, Busy::kAtEachAllocation);
  EXPECT_TRUE(PeakedWithin(pool, variant().pages() ? 1.25 : 2.5, 32 * kMiB));
}

// No slab can go back at all. One for each step would add up to 37 times the peak.
TEST_P(Waste, AGrowingBufferTakesAFewTimesItsPeakOnADeviceThatIsNeverIdle) {
  for (const Form form : kStreamForms) {
    const Pool pool = NewPool();
    GrowBuffer(device(), pool, form, 3 * kMiB, Busy::kAlways);
    EXPECT_TRUE(PeakedWithin(pool, variant().pages() ? 1.25 : 8, kFewPages)) << form;
  }
}

TEST_P(Waste, SmallSurvivorsHoldLittleAfterATrim) {
  using Sizes = std::pair<std::size_t, std::size_t>;
  for (const Form form : kAllForms) {
    for (const auto& [small, large] :
         {Sizes(64 * kKiB, 40'000'000), Sizes(256, 3'000'000), Sizes(900 * kKiB, 20 * kMiB)}) {
      const Pool pool = NewPool();
      const Caller caller(device(), form);
      std::vector<void*> survivors;
      std::vector<void*> others;
      for (int i = 0; i < 100; ++i) {
        others.push_back(*caller.Allocate(pool, large));
        survivors.push_back(*caller.Allocate(pool, small));
      }
      for (void* block : others) caller.Free(block);
      caller.Synchronize();
      pool.Trim().value();
      const PoolStats stats = pool.stats();
      EXPECT_LE(stats.reserved_bytes, stats.live_bytes + stats.live_bytes / 8 + 4 * kMiB)
          << form << ", blocks of " << small << " between blocks of " << large;
      FreeAllIdle(device(), survivors);
    }
  }
}

// The side stream is always two copies behind the host, and is never idle.
TEST_P(PageWaste, OffloadedBlocksComeBackAsTheirCopiesFinish) {
  constexpr std::size_t kLargest = 96 * kMiB;
  constexpr std::size_t kCopiesInFlight = 2;
  for (const Form form : kStreamForms) {
    const Pool pool = NewPool();
    const Caller compute(device(), form);
    const Caller side(device(), form);
    std::deque<std::pair<void*, std::size_t>> live;
    std::deque<sim::Gate> copies;
    std::mt19937 random(3);
    for (int i = 0; i < 200; ++i) {
      const std::size_t length = kLargest / 4 + random() % (kLargest * 3 / 4);
      live.emplace_back(*compute.Allocate(pool, length), length);
      sim::Write(compute.native(), live.back().first, length);
      if (live.size() < 20) continue;
      const auto [block, bytes] = live.front();
      live.pop_front();
      sim::Wait(side.native(), compute.native());
      copies.push_back(sim::Stall(side.native()));
      sim::Read(side.native(), block, bytes);
      RecordUse(block, side.ref()).value();
      compute.Free(block);
      if (copies.size() > kCopiesInFlight) copies.pop_front();
    }
    EXPECT_TRUE(PeakedWithin(pool, 1.5, 0)) << form;
    for (const auto& [block, bytes] : live) compute.Free(block);
  }
}

TEST_F(DefaultWaste, BusyStreamsDoNotCutUpEachOthersSmallBlocks) {
  const Pool pool = *device().CreatePool(Kind::kDevice, {});
  std::deque<Caller> callers;
  for (int i = 0; i < 4; ++i) callers.emplace_back(device(), Form::kStream);
  std::vector<void*> blocks(1000 * callers.size());
  std::mt19937 random(3);
  for (std::size_t step = 0; step < 40 * blocks.size(); ++step) {
    const std::size_t slot = step < blocks.size() ? step : random() % blocks.size();
    const Caller& caller = callers[slot % callers.size()];
    const std::size_t least = std::size_t{256} << random() % 12;
    caller.Free(blocks[slot]);
    blocks[slot] = *caller.Allocate(pool, least + random() % least);
  }
  EXPECT_TRUE(PeakedWithin(pool, 1.35, kFewPages));
  FreeAllIdle(device(), blocks);
}

TEST_F(DefaultWaste, ALoadersStreamAndTheMainOneSoonStopTakingEachOthersMemory) {
  const Pool pool = *device().CreatePool(Kind::kDevice, {});
  const Caller loader(device(), Form::kStream);
  const Caller main(device(), Form::kStream);
  const auto train = [&] {
    for (int step = 0; step < 4; ++step) {
      loader.Free(*loader.Allocate(pool, 100 * kMiB));
      main.Free(*main.Allocate(pool, 4096 * kMiB));
    }
  };
  train();
  const auto work = [] {
    return sim::Calls(sim::Call::kRecordEvent) + sim::Calls(sim::Call::kMap);
  };
  const std::uint64_t before = work();
  train();
  EXPECT_EQ(work(), before);
  EXPECT_TRUE(PeakedWithin(pool, 1.04, 0));
}

// A cap below one page is served from slabs, and a pool keeps them once it can have pages.
TEST_F(DefaultWaste, APoolWithSlabsAndPagesReusesBoth) {
  PoolOptions capped;
  capped.max_size = 512 * kKiB;
  const Pool pool = *device().CreatePool(Kind::kDevice, capped);
  const Caller caller(device(), Form::kStream);
  void* in_slab = *caller.Allocate(pool, 128 * kKiB);
  pool.SetMaxSize(9 * kMiB).value();
  void* in_pages = *caller.Allocate(pool, 8 * kMiB);
  const std::size_t reserved = pool.stats().reserved_bytes;
  for (const auto& [block, bytes] : {std::pair(in_slab, 128 * kKiB), {in_pages, 8 * kMiB}}) {
    caller.Free(block);
    void* again = *caller.Allocate(pool, bytes);
    sim::Write(caller.native(), again, bytes);
    caller.Free(again);
  }
  EXPECT_EQ(pool.stats().reserved_bytes, reserved);
}

TEST_P(Waste, AMissAsksTheDriverLittleHoweverManyStreamsAreStalled) {
  const auto calls_of_a_miss = [&](int count) {
    const Pool pool = NewPool();
    std::deque<Caller> callers;
    std::deque<sim::Gate> stalls;
    for (int i = 0; i < count; ++i) {
      const Caller& caller = callers.emplace_back(device(), Form::kStream);
      stalls.push_back(sim::Stall(caller.native()));
      caller.Free(*caller.Allocate(pool, 256 * kKiB));
    }
    const Caller caller(device(), Form::kStream);
    std::vector<void*> blocks;
    std::uint64_t fewest = UINT64_MAX;
    for (int i = 0; i < 20; ++i) {
      const std::uint64_t before = sim::Calls();
      blocks.push_back(*caller.Allocate(pool, 8 * kMiB));
      if (i >= 10) fewest = std::min(fewest, sim::Calls() - before);
    }
    stalls.clear();
    FreeAllIdle(device(), blocks);
    return fewest;
  };
  EXPECT_LE(calls_of_a_miss(800), 2 * calls_of_a_miss(200));
}

TEST_P(PageWaste, ATrimGivesAddressesBack) {
  const Pool pool = NewPool();
  FreeAllIdle(device(), {*pool.Allocate(kKiB), *pool.Allocate(kGiB)});
  pool.Trim().value();
  EXPECT_EQ(sim::Held().reserved_address_bytes, held_before.reserved_address_bytes);
}

TEST_P(PageWaste, SmallCappedPoolsReserveAddressesInProportion) {
  constexpr std::size_t kCap = 16 * kMiB;
  std::vector<Pool> pools;
  for (int i = 0; i < 200; ++i) {
    const Pool& pool = pools.emplace_back(NewCappedPool(kCap));
    for (const std::size_t bytes : {4 * kKiB, 3 * kMiB}) FreeIdle(*pool.Allocate(bytes)).value();
  }
  EXPECT_LE(sim::Held().reserved_address_bytes - held_before.reserved_address_bytes,
            pools.size() * 8 * kCap);
}

TEST_F(DefaultWaste, PinningTakesTheExactSize) {
  for (const Form form : kAllForms) {
    const Pool pool = *device().CreatePool(Kind::kHost);
    const Caller caller(device(), form);
    const std::size_t before = sim::Held().pinned_bytes;
    void* block = *caller.Allocate(pool, 1100 * kMiB);
    EXPECT_LE(pool.stats().reserved_bytes, 1104 * kMiB) << form;
    EXPECT_LE(sim::Held().pinned_bytes, before + 1104 * kMiB) << form;
    FreeIdle(block).value();
  }
}

std::size_t ResidentBytes() {
  malloc_trim(0);
  std::size_t all_pages = 0;
  std::size_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> all_pages >> resident_pages;
  return resident_pages * sysconf(_SC_PAGESIZE);
}

TEST_F(DefaultWaste, TheMetadataOfABurstGoesBackAtATrim) {
  if (WITH_SANITIZER) GTEST_SKIP() << "a sanitizer keeps freed host memory";
  for (const bool one_survives : {false, true}) {
    const Pool pool = *device().CreatePool(Kind::kDevice);
    std::vector<Stream> streams;
    std::vector<void*> survivors;
    std::vector<void*> blocks(100'000);
    const std::size_t before = ResidentBytes();
    for (int i = 0; i < 4; ++i) {
      const Stream& stream = streams.emplace_back(NewStream());
      for (void*& block : blocks) block = *pool.AllocateAsync(64, stream);
      if (one_survives) survivors.push_back(*pool.AllocateAsync(64, stream));
      for (void* block : blocks) FreeAsync(block, stream).value();
      stream.Synchronize().value();
      pool.Trim().value();
    }
    EXPECT_LE(ResidentBytes(), before + 6 * kMiB) << survivors.size() << " survivors";
    FreeAllIdle(device(), survivors);
  }
}

}  // namespace
}  // namespace usmm::scenarios
