// What requests cost, counted in driver calls: fences, waits and page moves.
#include <array>
#include <deque>
#include <random>
#include <utility>

#include "tests/scenarios/caller.h"

namespace usmm::scenarios {
namespace {

using sim::Call;

bool HasStreamIds() { return sim::LoadedDriver().AtLeast(1200, 701); }

SCENARIO_SUITE(Cost, v.arena());
SCENARIO_SUITE(BusyPages, v.pages() && sim::LoadedDriver().cuda());
SCENARIO_SUITE(HotBareHandle, v.arena() && v.on_device() && HasStreamIds());
using DefaultCost = Simulated;

template <typename Action>
std::uint64_t CallsDuring(Call call, const Action& action) {
  const std::uint64_t before = sim::Calls(call);
  action();
  return sim::Calls(call) - before;
}

std::uint64_t Waits() {
  return sim::Calls(Call::kSynchronizeStream) + sim::Calls(Call::kSynchronizeContext) +
         sim::Calls(Call::kWaitForEvent);
}

TEST_P(Cost, AMissCostsNoMoreAmongManyStreams) {
  const auto calls_among = [&](std::size_t count) {
    const Pool pool = NewPool();
    std::deque<Caller> callers;
    std::mt19937 random(1);
    const auto burst = [&](const Caller& caller) {
      std::array<void*, 32> blocks = {};
      for (void*& block : blocks) block = *caller.Allocate(pool, 1 + random() % kMiB);
      for (void* block : blocks) caller.Free(block);
    };
    while (callers.size() < count) {
      const Caller& caller = callers.emplace_back(device(), Form::kStream);
      caller.Free(*caller.Allocate(pool, 1));
    }
    // The first misses pay for one look at each stream that has freed something.
    for (int i = 0; i < 8; ++i) burst(callers[i]);
    return CallsDuring(Call::kAny, [&] {
      for (int i = 8; i < 40; ++i) burst(callers[i]);
    });
  };
  const std::uint64_t among_few = calls_among(40);
  EXPECT_LE(calls_among(1000), 2 * among_few);
}

TEST_P(Cost, ARequestCostsNoMoreBehindThousandsOfStalledFrees) {
  for (const Form form : {Form::kStream, Form::kBareHandle}) {
    const Pool pool = NewPool();
    const Caller producer(device(), form);
    const Caller consumer(device(), form);
    const sim::Gate stall = sim::Stall(consumer.native());
    const auto hand_over = [&] {
      for (int i = 0; i < 400; ++i) consumer.Free(*producer.Allocate(pool, 200 * kKiB));
    };
    const std::uint64_t at_first = CallsDuring(Call::kAny, hand_over);
    for (int i = 0; i < 4; ++i) hand_over();
    EXPECT_LE(CallsDuring(Call::kAny, hand_over), 2 * at_first) << form;
  }
}

TEST_F(DefaultCost, ARequestAndAWaitCostNoMoreAmongManyPools) {
  const Stream stream = NewStream();
  std::vector<Pool> pools;
  const auto calls_among = [&](std::size_t count) {
    PoolOptions pool_options;
    pool_options.max_size = 8 * kMiB;
    const auto add_pool = [&] {
      const Pool& pool = pools.emplace_back(*device().CreatePool(Kind::kDevice, pool_options));
      FreeAsync(*pool.AllocateAsync(256, stream), stream).value();
    };
    while (pools.size() < count) add_pool();
    return CallsDuring(Call::kAny, [&] {
      add_pool();
      stream.Synchronize().value();
      pools.pop_back();
    });
  };
  const std::uint64_t among_few = calls_among(4);
  EXPECT_LE(calls_among(1000), 2 * among_few);
}

TEST_F(DefaultCost, AStreamHitsInEachOfManyPoolsInTurn) {
  const Stream stream = NewStream();
  std::vector<Pool> pools = {device().pool(Kind::kDevice)};
  while (pools.size() < 40) pools.push_back(*device().CreatePool(Kind::kDevice));
  for (const Pool& pool : pools) FreeAsync(*pool.AllocateAsync(256, stream), stream).value();
  for (std::size_t i = 1; i < pools.size(); ++i) {
    for (const Pool& pool : {pools[0], pools[i]}) {
      void* block = pool.TryAllocateAsync(256, stream);
      EXPECT_NE(block, nullptr) << "beside pool " << i;
      FreeAsync(block, stream).value();
    }
  }
}

TEST_P(Cost, ALargeFreeOnAnotherStreamIsFencedAtOnce) {
  const Pool pool = NewPool();
  const Stream owner = NewStream();
  const Stream other = NewStream();
  void* first = *pool.AllocateAsync(200 * kMiB, owner);
  sim::Wait(other.native(), owner.native());
  sim::Read(other.native(), first, 200 * kMiB);
  EXPECT_GE(CallsDuring(Call::kRecordEvent, [&] { FreeAsync(first, other).value(); }), 1u);

  const sim::Gate later_work = sim::Stall(other.native());
  void* second = *pool.AllocateAsync(200 * kMiB, owner);
  sim::Write(owner.native(), second, 200 * kMiB);
  EXPECT_LE(pool.stats().peak_reserved_bytes, 220 * kMiB);
  FreeAsync(second, owner).value();
}

TEST_P(BusyPages, AMoveWaitsForNoOneAndUnmapsLater) {
  constexpr std::size_t kBlock = 128 * kMiB;
  for (const Form form : {Form::kStream, Form::kBareHandle}) {
    if (form == Form::kBareHandle && !HasStreamIds()) continue;
    SCOPED_TRACE(form);
    const Pool pool = NewPool();
    const Caller caller(device(), form);
    std::array<void*, 8> blocks = {};
    for (void*& block : blocks) block = *caller.Allocate(pool, kBlock);
    sim::Gate stall = sim::Stall(caller.native());
    for (std::size_t i = 0; i < blocks.size(); i += 2) {
      sim::Write(caller.native(), blocks[i], kBlock);
      caller.Free(std::exchange(blocks[i], nullptr));
    }

    const std::uint64_t waits = Waits();
    const std::uint64_t unmaps = sim::Calls(Call::kUnmap);
    blocks[0] = *caller.Allocate(pool, 3 * kBlock);
    sim::Write(caller.native(), blocks[0], 3 * kBlock);
    EXPECT_LE(pool.stats().peak_reserved_bytes, 8 * kBlock + kBlock / 2);
    EXPECT_EQ(Waits(), waits);
    EXPECT_EQ(sim::Calls(Call::kUnmap), unmaps);

    stall.Open();
    for (void* block : blocks) caller.Free(block);
    caller.Synchronize();
    pool.Trim().value();
    EXPECT_GT(sim::Calls(Call::kUnmap), unmaps);
    EXPECT_EQ(HeldBytes(), 0u);
  }
}

// Makes a handle hot, then leaves `bytes` behind in small frees, of which few record a fence.
void LeaveUnfenced(const Pool& pool, const Caller& caller, std::size_t bytes) {
  constexpr std::size_t kBlock = 512 * kKiB;
  std::vector<void*> blocks(bytes / kBlock);
  for (void*& block : blocks) block = *caller.Allocate(pool, kBlock);
  for (int i = 0; i < 100; ++i) {
    caller.Free(blocks[0]);
    blocks[0] = *caller.Allocate(pool, kBlock);
  }
  for (void* block : blocks) sim::Write(caller.native(), block, kBlock);
  const auto free_all = [&] {
    for (void* block : blocks) caller.Free(block);
  };
  EXPECT_LE(CallsDuring(Call::kRecordEvent, free_all), 16u);
}

TEST_P(HotBareHandle, FreesRecordNoEvents) {
  const Pool pool = NewPool();
  const Caller caller(device(), Form::kBareHandle);
  void* ballast = *caller.Allocate(pool, 256 * kMiB);
  const auto churn = [&] {
    for (int i = 0; i < 100; ++i) {
      for (const std::size_t bytes : {kKiB, 300 * kKiB, 5 * kMiB}) {
        caller.Free(*caller.Allocate(pool, bytes));
      }
    }
  };
  churn();
  EXPECT_EQ(CallsDuring(Call::kRecordEvent, churn), 0u);
  caller.Free(ballast);
}

TEST_P(HotBareHandle, ItsMemoryReachesOtherStreams) {
  const Pool pool = NewPool();
  std::deque<Caller> callers;
  for (int i = 0; i < 6; ++i) {
    LeaveUnfenced(pool, callers.emplace_back(device(), Form::kBareHandle), 128 * kMiB);
  }
  EXPECT_LE(pool.stats().peak_reserved_bytes, (128 + 96) * kMiB);
}

TEST_P(HotBareHandle, ATrimTakesItsMemoryEvenAfterItIsDestroyed) {
  const Pool pool = NewPool();
  for (const bool destroyed : {false, true}) {
    std::optional<Caller> caller(std::in_place, device(), Form::kBareHandle);
    LeaveUnfenced(pool, *caller, 32 * kMiB);
    caller->Synchronize();
    if (destroyed) caller.reset();
    pool.Trim().value();
    EXPECT_EQ(pool.stats().reserved_bytes, 0u) << (destroyed ? "destroyed" : "open");
  }
}

TEST_P(HotBareHandle, ItsMemoryServesARequestThatWouldOtherwiseFail) {
  config.queries_per_progress = 5;
  for (const Form form : {Form::kStream, Form::kBareHandle, Form::kPlain}) {
    const Pool pool = NewPool();
    const Caller hot(device(), Form::kBareHandle);
    LeaveUnfenced(pool, hot, 32 * kMiB);
    pool.SetMaxSize(40 * kMiB).value();  // Frees under it would each have recorded a fence.
    const Caller caller(device(), form);
    const Result<void*> block = caller.Allocate(pool, 32 * kMiB);
    ASSERT_EQ(block.error().message, "") << form;
    sim::Write(caller.native(), *block, 32 * kMiB);
    caller.Free(*block);
  }
}

}  // namespace
}  // namespace usmm::scenarios
