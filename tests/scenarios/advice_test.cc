// Advice on shared memory concerns its own block only, and ends with it.

#include <functional>
#include <vector>

#include "tests/scenarios/scenario.h"

namespace usmm::scenarios {
namespace {

SCENARIO_SUITE(Advised, v.kind == Kind::kShared);

char* At(void* block, std::size_t offset) { return static_cast<char*>(block) + offset; }

TEST_P(Advised, ANewBlockHasNoAdviceHoweverTheOldOneWasFreed) {
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  const std::vector<std::function<Result<void>(void*)>> frees = {
      Free, FreeIdle, [&](void* block) { return FreeAsync(block, stream); },
      [&](void* block) { return FreeAsync(block, device().Borrow(stream.native())); }};
  for (const auto& free : frees) {
    void* block = *pool.AllocateAsync(kMiB, stream);
    for (const Advice advice :
         {Advice::kSetReadMostly, Advice::kSetPreferredHost, Advice::kSetAccessedByDevice,
          Advice::kSetAccessedByHost, Advice::kSetNonCoherent}) {
      Advise(At(block, kMiB / 4), kMiB / 2, advice).value();
    }
    ASSERT_TRUE(sim::AdviceAt(At(block, kMiB / 2)).read_mostly);
    free(block).value();
    stream.Synchronize().value();
    sim::SynchronizeContext();

    void* next = *pool.AllocateAsync(kMiB, stream);
    for (std::size_t offset = 0; offset < kMiB; offset += sim::kAdvicePage) {
      ASSERT_EQ(sim::AdviceAt(At(next, offset)), sim::Advice()) << offset;
    }
    FreeIdle(next).value();
  }
}

TEST_P(Advised, NeighboursOnTheSamePageGetNone) {
  const Pool pool = NewPool();
  void* before = *pool.Allocate(256);
  void* block = *pool.Allocate(3 * sim::kAdvicePage);
  void* after = *pool.Allocate(256);
  Advise(block, 3 * sim::kAdvicePage, Advice::kSetReadMostly).value();
  EXPECT_TRUE(sim::AdviceAt(At(block, 3 * sim::kAdvicePage / 2)).read_mostly);
  EXPECT_EQ(sim::AdviceAt(before), sim::Advice());
  EXPECT_EQ(sim::AdviceAt(after), sim::Advice());
  for (void* each : {before, block, after}) FreeIdle(each).value();
}

TEST_P(Advised, ABlockWhoseAdviceCannotBeClearedIsFreedButKeptBack) {
  const Pool pool = NewPool();
  void* block = *pool.Allocate(kMiB);
  Advise(block, kMiB, Advice::kSetReadMostly).value();
  sim::Fail(sim::Call::kHint, {.times = UINT64_MAX});
  EXPECT_TRUE(FreeIdle(block));
  EXPECT_EQ(pool.stats().live_bytes, 0);
  void* next = *pool.Allocate(kMiB);
  EXPECT_EQ(sim::AdviceAt(next), sim::Advice());
  FreeIdle(next).value();
  sim::StopFailing();
  pool.Trim().value();
  EXPECT_EQ(pool.stats().reserved_bytes, 0);
}

TEST_P(Advised, AdviceThatTheDriverRefusedKeepsNoBlockBack) {
  const Pool pool = NewPool();
  void* block = *pool.Allocate(kMiB);
  sim::Fail(sim::Call::kHint, {.times = UINT64_MAX});
  EXPECT_EQ(Advise(block, kMiB, Advice::kSetReadMostly).code(), ErrorCode::kDriver);
  FreeIdle(block).value();
  pool.Trim().value();
  EXPECT_EQ(pool.stats().reserved_bytes, 0);
  sim::StopFailing();
}

}  // namespace
}  // namespace usmm::scenarios
