#include "lib/arena/lane.h"

#include <gtest/gtest.h>

#include <memory>
#include <vector>

#include "lib/arena/arena.h"
#include "lib/streams/device_streams.h"
#include "tests/unit/fake_backend.h"
#include "tests/unit/fake_timeline.h"

namespace usmm::internal {
namespace {

constexpr Range kLoan = {kGiB, kGiB + 4 * kGranule};

// An ordered lane with four granules in its small zone. The arena only gives it a name.
class LaneTest : public testing::Test {
 protected:
  struct TestStream {
    explicit TestStream(DeviceStreams& device)
        : state(std::make_shared<StreamState>(StreamState::Type::kNative, device, work)) {
      resolved.state = state.get();
    }
    Request Ask(std::size_t bytes) const { return {bytes, 256, &resolved}; }
    void Finish() const {
      work->FinishAll();
      work->Poll(work->now()).value();
    }

    const std::shared_ptr<FakeTimeline> work = std::make_shared<FakeTimeline>();
    const std::shared_ptr<StreamState> state;
    ResolvedStream resolved;
  };

  LaneTest() {
    commons.arena = &arena;
    commons.rounding.unit = 256;
    lane = &Lane::Open(commons, {own.state, /*ordered=*/true, /*allows_hits=*/true});
    lane->Add({kLoan}, kSmallZone, /*tick=*/0);
  }

  ~LaneTest() override {
    std::vector<Block> live;
    lane->List(Allocator::Listing::kLive, live);
    for (const Block& block : live) Free(block.range.begin, {});
    lane->AcceptPending([](const Points&) { return true; }, 0);
    EXPECT_EQ(lane->free_bytes(), lane->held_bytes());
    lane->Recycle();
  }

  Address Allocate(std::size_t bytes) { return lane->Allocate(&arena, own.Ask(bytes), kSmallZone); }
  std::size_t Free(Address block, Points after) { return lane->Free(block, after, false); }
  Deferred<Range>::Batch Recall() {
    Deferred<Range>::Batch batch;
    lane->Recall(kSmallZone, batch);
    return batch;
  }

  const std::shared_ptr<FakeBackend> backend = std::make_shared<FakeBackend>();
  const std::shared_ptr<DeviceStreams> device =
      std::make_shared<DeviceStreams>(backend, "fake", nullptr);
  const Arena arena{*device, {}};
  const TestStream own{*device};
  const TestStream other{*device};
  Lane::Commons commons;
  Lane* lane = nullptr;
};

TEST_F(LaneTest, ItServesOnlyItsOwnArenaAndStream) {
  EXPECT_EQ(lane->TryAllocate(nullptr, own.state->key, 256), 0u);
  EXPECT_EQ(lane->TryAllocate(&arena, other.state->key, 256), 0u);
  EXPECT_EQ(lane->Allocate(&arena, other.Ask(256), kSmallZone), 0u);
  EXPECT_TRUE(kLoan.Contains(lane->TryAllocate(&arena, own.state->key, 256)));
}

TEST_F(LaneTest, ItsOwnStreamReusesAFreeAtOnce) {
  const Address block = Allocate(kLoan.size());
  EXPECT_TRUE(lane->TryFreeOn(*own.state, block));
  EXPECT_FALSE(lane->TryFreeOn(*own.state, block));
  EXPECT_EQ(Allocate(kLoan.size()), block);
  EXPECT_EQ(own.work->polls, 0);
}

TEST_F(LaneTest, AFreeOnAnotherStreamWaitsInTheInbox) {
  const Address block = Allocate(kLoan.size());
  EXPECT_TRUE(lane->TryFreeOn(*other.state, block));
  EXPECT_EQ(Free(block, {}), 0u);
  EXPECT_FALSE(lane->Collect());
  EXPECT_EQ(lane->pending_bytes(), kLoan.size());
  EXPECT_EQ(Allocate(256), 0u);
  EXPECT_EQ(Recall().items, Ranges());

  other.work->FinishAll();
  EXPECT_TRUE(lane->Collect());
  EXPECT_EQ(Recall().after, Points{Now(own.work)}) << "the allocating stream may still use it";
}

TEST_F(LaneTest, ARecallTakesWholeFreeGranulesAndNamesTheLastFree) {
  const Address survivor = Allocate(256);
  ASSERT_EQ(survivor, kLoan.begin);
  const Point freed = own.work->Step();
  Free(Allocate(2 * kGranule), {freed});

  const Deferred<Range>::Batch batch = Recall();
  EXPECT_EQ(batch.items, (Ranges{{kLoan.begin + kGranule, kLoan.end}}));
  EXPECT_EQ(batch.bytes, 3 * kGranule);
  EXPECT_EQ(batch.after, Points{freed});
  EXPECT_EQ(lane->held_bytes(), kGranule);
  EXPECT_EQ(Allocate(kGranule), 0u);
  EXPECT_EQ(lane->Locate(survivor).state, Block::State::kLive);
}

TEST_F(LaneTest, ItSurrendersOnlyFreeGranules) {
  const Address block = Allocate(kGranule + 256);
  const Range second = {block + kGranule, block + 2 * kGranule};
  EXPECT_FALSE(lane->Surrender(second, kSmallZone, /*only_idle=*/false));
  const Point freed = own.work->Step();
  Free(block, {freed});
  EXPECT_EQ(lane->Surrender(second, kSmallZone, /*only_idle=*/false), Points{freed});
  EXPECT_FALSE(lane->Surrender(second, kSmallZone, /*only_idle=*/false));
  EXPECT_EQ(lane->held_bytes(), 3 * kGranule);
  EXPECT_EQ(Allocate(3 * kGranule), 0u);
}

TEST_F(LaneTest, AskedForIdleMemoryItKeepsWhatItsStreamMayUse) {
  Free(Allocate(kGranule), {Now(own.work)});
  EXPECT_FALSE(lane->Surrender(kLoan, kSmallZone, /*only_idle=*/true));
  own.Finish();
  EXPECT_TRUE(lane->Surrender(kLoan, kSmallZone, /*only_idle=*/true));
}

TEST_F(LaneTest, AGuestGetsOnlyAnIdleHole) {
  const Point freed = own.work->Step();
  Free(Allocate(256), {freed});
  Points busy;
  EXPECT_EQ(lane->AllocateGuest(other.Ask(256), busy), 0u);
  EXPECT_EQ(busy, Points{freed});
  own.Finish();
  const Address guest = lane->AllocateGuest(other.Ask(256), busy);
  EXPECT_EQ(lane->Locate(guest).stream, other.state);
}

TEST_F(LaneTest, AGuestIsNotFreedByAHitAndLeavesNoTrace) {
  Points busy;
  const Address guest = lane->AllocateGuest(other.Ask(kLoan.size()), busy);
  EXPECT_FALSE(lane->TryFreeOn(*own.state, guest));
  EXPECT_EQ(Free(guest, {Now(other.work)}), kLoan.size());
  EXPECT_EQ(Allocate(256), 0u);
  other.work->FinishAll();
  EXPECT_TRUE(lane->Collect());
  EXPECT_EQ(lane->Locate(Allocate(kLoan.size())).stream, own.state);
}

TEST_F(LaneTest, AFreeOffersItAsADonorOnce) {
  const Address first = Allocate(256);
  const Address second = Allocate(256);
  EXPECT_EQ(commons.donors.Pop(), lane);
  Free(first, {});
  Free(second, {});
  EXPECT_EQ(commons.donors.Pop(), lane);
  EXPECT_EQ(commons.donors.Pop(), nullptr);
}

TEST_F(LaneTest, AParkedBlockIsPendingUntilItsFree) {
  const Address block = Allocate(kLoan.size());
  EXPECT_TRUE(lane->Park(block));
  EXPECT_EQ(lane->pending_bytes(), kLoan.size());
  EXPECT_EQ(Free(block, {}), 0u);
  Points none;
  EXPECT_EQ(lane->Free(block, none, /*parked=*/true), kLoan.size());
  EXPECT_EQ(Allocate(kLoan.size()), block);
}

}  // namespace
}  // namespace usmm::internal
