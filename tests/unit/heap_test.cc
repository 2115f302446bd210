#include "lib/backing/heap.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <memory>
#include <optional>

#include "tests/unit/fake_backend.h"
#include "tests/unit/fake_timeline.h"

namespace usmm::internal {
namespace {

constexpr Allowance kFreely = {.limit = FakeBackend::kCapacity, .headroom = kUnlimited};
constexpr Allowance kNoHeadroom = {.limit = FakeBackend::kCapacity};
constexpr std::size_t kBlock = 32 * kMiB;

class HeapTest : public testing::Test {
 protected:
  // Gives everything back, which shows that no failure has lost any memory.
  ~HeapTest() override {
    backend.frees_fail = false;
    mapper.failing_call = 0;
    work->FinishAll();
    for (const Range& range : taken.Within({0, UINTPTR_MAX})) GiveBack(range);
    EXPECT_TRUE(Release(kUnlimited).ok());
    EXPECT_EQ(heap->reserved_bytes(), 0u);
    heap.reset();
    EXPECT_EQ(mapper.physical_bytes + mapper.reserved_bytes + backend.slabs.size(), 0u);
  }

  void Open(Backing backing, Kind kind = Kind::kDevice) {
    heap.emplace(backend, Heap::Options{kind, backing, false, FakeBackend::kCapacity},
                 MemoryEvents());
  }

  // Returns the span of what was gained.
  Result<Range> Grow(const Need& need, const Allowance& allowance = kFreely,
                     const Holdings& holdings = {}) {
    Ranges gained;
    const Lock lock(heap->supply_mutex);
    const Result<std::size_t> grown = heap->Grow(need, allowance, holdings, gained);
    Range span = {UINTPTR_MAX, 0};
    for (const Range& range : gained) {
      EXPECT_FALSE(taken.Overlaps(range));
      if (!heap->maps_pages()) taken.AddRegion(range);
      taken.Insert(range);
      span = {std::min(span.begin, range.begin), std::max(span.end, range.end)};
    }
    if (!grown) return grown.error();
    moves += *grown;
    return span;
  }

  void GiveBack(Range range) {
    taken.Erase(range);
    heap->idle().Insert(range);
  }

  Result<std::size_t> Release(std::size_t bytes, bool may_wait = true) {
    const Lock lock(heap->supply_mutex);
    return heap->Release(bytes, may_wait);
  }

  // Leaves two blocks in use, and returns the two that lie before each.
  Ranges Alternate() {
    Ranges holes;
    for (int i = 0; i < 2; ++i) {
      holes.push_back(*Grow({kBlock}));
      Grow({kBlock}).value();
    }
    return holes;
  }

  FakeBackend backend;
  FakePageMapper& mapper = backend.mapper;
  const std::shared_ptr<FakeTimeline> work = std::make_shared<FakeTimeline>();
  std::optional<Heap> heap;
  RangeSet taken;
  std::size_t moves = 0;
};

using HeapWithPages = HeapTest;
using HeapWithSlabs = HeapTest;

TEST_F(HeapWithPages, HolesStayWhileThereIsHeadroom) {
  Open(Backing::kAuto);
  for (const Range& hole : Alternate()) GiveBack(hole);
  EXPECT_EQ(Grow({2 * kBlock})->size(), 2 * kBlock);
  EXPECT_EQ(moves, 0u);
  EXPECT_EQ(heap->reserved_bytes(), 6 * kBlock);
}

TEST_F(HeapWithPages, IdlePagesPayWhenThereIsNone) {
  Open(Backing::kPages);
  for (const Range& hole : Alternate()) GiveBack(hole);
  EXPECT_EQ(Grow({2 * kBlock}, kNoHeadroom)->size(), 2 * kBlock);
  EXPECT_GT(moves, 0u);
  EXPECT_EQ(heap->peak_reserved_bytes(), 4 * kBlock);
  EXPECT_EQ(heap->idle().Largest(), 0u);
}

TEST_F(HeapWithPages, TheCallersBusyPagesPayAndStayMappedForItsWork) {
  Open(Backing::kPages);
  const Ranges holes = Alternate();
  Holdings holdings;
  holdings.free[kLargeZone] = holes;
  holdings.surrender = [&](Range granules, Zone) {
    taken.Erase(granules);
    return Points{Now(work)};
  };
  GiveBack(*Grow({2 * kBlock}, kNoHeadroom, holdings));
  EXPECT_EQ(heap->reserved_bytes(), 4 * kBlock);
  EXPECT_EQ(*Release(kUnlimited), 0u);
  EXPECT_TRUE(mapper.AnyMapped(holes[0]) && mapper.AnyMapped(holes[1]));

  work->FinishAll();
  EXPECT_EQ(*Release(kUnlimited), 2 * kBlock);
  EXPECT_FALSE(mapper.AnyMapped(holes[0]) || mapper.AnyMapped(holes[1]));
}

TEST_F(HeapWithPages, APageStaysIfItsHolderRefuses) {
  Open(Backing::kPages);
  Holdings holdings;
  holdings.free[kLargeZone] = Alternate();
  holdings.surrender = [](Range, Zone) { return std::nullopt; };
  const int calls = mapper.calls;
  EXPECT_TRUE(Grow({2 * kBlock}, kNoHeadroom, holdings)->empty());
  EXPECT_EQ(mapper.calls, calls);
}

TEST_F(HeapWithPages, AFullDeviceLeavesNoNewPages) {
  Open(Backing::kPages);
  mapper.capacity = 3 * kBlock;
  EXPECT_EQ(Grow({4 * kBlock}).code(), ErrorCode::kOutOfMemory);
  EXPECT_EQ(mapper.physical_bytes, 0u);
}

TEST_F(HeapWithPages, NoFailingCallLosesMemory) {
  Open(Backing::kPages);
  for (int call = 1;; ++call) {
    for (const Range& hole : Alternate()) GiveBack(hole);
    mapper.failing_call = mapper.calls + call;
    const Result<Range> grown = Grow({3 * kBlock}, kNoHeadroom);
    mapper.failing_call = 0;
    for (const Range& range : taken.Within({0, UINTPTR_MAX})) GiveBack(range);
    Release(kUnlimited).value();
    ASSERT_EQ(mapper.physical_bytes, 0u) << "call " << call;
    if (grown) break;
  }
}

TEST_F(HeapWithPages, ReleaseStopsAtItsGoalAndLeavesPagesInUse) {
  Open(Backing::kPages);
  const Range range = *Grow({4 * kBlock});
  GiveBack({range.begin + kGranule, range.end});
  EXPECT_EQ(*Release(kBlock), kBlock);
  Release(kUnlimited).value();
  EXPECT_EQ(mapper.pages.size(), 1u);
  EXPECT_TRUE(mapper.AnyMapped({range.begin, range.begin + 1}));
}

TEST_F(HeapWithPages, ASmallBlockGetsASmallPageOfItsOwn) {
  Open(Backing::kPages);
  Grow({kGiB}).value();
  const Range small = *Grow({256, 256, kSmallZone});
  EXPECT_EQ(small.size(), 2 * kMiB);
  EXPECT_EQ(heap->idle().ZoneOf(small), kSmallZone);
}

TEST_F(HeapTest, TheLimitIsFilledExactlyAndARefusalNamesTheShortfall) {
  for (const Backing backing : {Backing::kPages, Backing::kSlabs}) {
    Open(backing);
    const Allowance capped = {.limit = 40 * kMiB, .headroom = kUnlimited};
    const Range first = *Grow({32 * kMiB}, capped);
    const Result<Range> refused = Grow({10 * kMiB}, capped);
    EXPECT_EQ(refused.code(), ErrorCode::kOutOfMemory);
    EXPECT_EQ(refused.error().requested_bytes, 2 * kMiB);
    GiveBack(*Grow({8 * kMiB}, capped));
    GiveBack(first);
    EXPECT_EQ(*Release(kUnlimited), 40 * kMiB);
  }
}

TEST_F(HeapWithSlabs, TheyServeWhereNoAddressesCanBeReserved) {
  mapper.largest_reservation = 0;
  Open(Backing::kPages);
  EXPECT_EQ(Grow({kBlock}).code(), ErrorCode::kUnsupported);
  Open(Backing::kAuto);
  EXPECT_EQ(Grow({kBlock})->size(), kBlock);
  EXPECT_FALSE(heap->maps_pages());
}

TEST_F(HeapWithSlabs, TheyServeWherePagesAreNotRecommended) {
  mapper.is_recommended = false;
  Open(Backing::kAuto);
  const Range slab = *Grow({kBlock});
  EXPECT_EQ(heap->SlabAround(slab.end - 1), slab);
  EXPECT_EQ(mapper.calls, 0);
}

TEST_F(HeapWithSlabs, PinnedMemoryIsRoundedOnlyToAGranule) {
  Open(Backing::kAuto, Kind::kHost);
  EXPECT_EQ(Grow({1100 * kMiB + 1})->size(), 1100 * kMiB + kGranule);
}

TEST_F(HeapWithSlabs, OnlyWholeSlabsGoBackAndTheSmallestFirst) {
  Open(Backing::kSlabs);
  GiveBack(*Grow({3 * kBlock}));
  GiveBack(*Grow({2 * kBlock}));
  const Range used = *Grow({kBlock});
  GiveBack({used.begin + kGranule, used.end});
  EXPECT_EQ(*Release(1), 2 * kBlock);
  EXPECT_EQ(*Release(kUnlimited), 3 * kBlock);
}

TEST_F(HeapWithSlabs, AFreeThatWaitsForTheDeviceNeedsLeave) {
  backend.frees_wait = true;
  Open(Backing::kSlabs);
  const Range slab = *Grow({kBlock});
  EXPECT_FALSE(heap->release_would_wait());
  GiveBack(slab);
  EXPECT_TRUE(heap->release_would_wait());
  EXPECT_EQ(*Release(kUnlimited, /*may_wait=*/false), 0u);
}

TEST_F(HeapWithSlabs, ASlabThatTheDriverKeepsStaysIdleAndCounted) {
  Open(Backing::kSlabs);
  const Range slab = *Grow({kBlock});
  GiveBack(slab);
  backend.frees_fail = true;
  EXPECT_EQ(Release(kUnlimited).code(), ErrorCode::kDriver);
  EXPECT_EQ(heap->reserved_bytes(), kBlock);
  EXPECT_TRUE(heap->idle().Contains(slab));
}

TEST_F(HeapWithSlabs, TheyArePaddedOnceTheDriverHasMisalignedOne) {
  backend.next_slab += 256;
  Open(Backing::kSlabs);
  EXPECT_LT(Grow({kBlock})->size(), kBlock);
  EXPECT_GE(Grow({kBlock})->size(), kBlock);
}

}  // namespace
}  // namespace usmm::internal
