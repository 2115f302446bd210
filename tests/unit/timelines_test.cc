#include <gtest/gtest.h>

#include <cstdint>
#include <map>
#include <memory>

#include "lib/streams/capture_group.h"
#include "lib/streams/stream_timeline.h"
#include "tests/unit/fake_backend.h"
#include "tests/unit/fake_timeline.h"

namespace usmm::internal {
namespace {

// One stream as its driver sees it. Its recordings are numbered from 1.
struct FakeStream {
  void FinishAll() { finished = recordings; }

  int recordings = 0;
  int finished = 0;
  std::map<Fences::Fence, int> fences;  // To the latest recording of each.
  bool capturing = false;
  bool capture_begins_in_record = false;
  bool queries_fail = false;
};

class FakeFences final : public Fences {
 public:
  explicit FakeFences(FakeStream& stream) : stream_(stream) {}

  Timeline::Source source() const override { return Timeline::Source::kStream; }
  Result<bool> WouldBeCaptured(NativeStream) override { return stream_.capturing; }
  Result<Fence> Record(NativeStream, std::optional<Fence> reused) override {
    stream_.capturing |= stream_.capture_begins_in_record;
    const Fence fence = reused.value_or(stream_.recordings);
    stream_.fences[fence] = ++stream_.recordings;
    return fence;
  }
  Result<bool> IsDone(Fence fence) override {
    if (stream_.queries_fail) return Error(ErrorCode::kDriver, "injected");
    return stream_.fences.at(fence) <= stream_.finished;
  }
  void Release(Fence fence) override { EXPECT_EQ(stream_.fences.erase(fence), 1u); }

 private:
  FakeStream& stream_;
};

bool PassesAtAPoll(Timeline& timeline, Tick tick) {
  timeline.Poll(tick).value();
  return timeline.Passed(tick);
}

class TimelineTest : public testing::Test {
 protected:
  ~TimelineTest() override { EXPECT_TRUE(stream.fences.empty()); }

  FakeStream stream;
  const std::shared_ptr<FakeBackend> backend = std::make_shared<FakeBackend>();
  const std::shared_ptr<FakeTimeline> device =
      std::make_shared<FakeTimeline>(Timeline::Source::kDevice);
};

class LazyTimelineTest : public TimelineTest {
 protected:
  LazyTimeline timeline{backend, std::make_unique<FakeFences>(stream), nullptr};
};

TEST_F(LazyTimelineTest, ATickGetsOneFenceWhenItIsFirstAskedAbout) {
  const Tick tick = timeline.now();
  EXPECT_EQ(stream.recordings, 0);
  for (int i = 0; i < 3; ++i) EXPECT_FALSE(PassesAtAPoll(timeline, tick));
  EXPECT_EQ(stream.recordings, 1);
  stream.FinishAll();
  EXPECT_TRUE(PassesAtAPoll(timeline, tick));
  EXPECT_FALSE(timeline.Passed(timeline.now()));
}

TEST_F(LazyTimelineTest, TicksPassOneByOneOnAStreamThatIsBehind) {
  for (int i = 0; i < 50; ++i) timeline.Poll(timeline.now()).value();
  stream.finished = 20;
  EXPECT_TRUE(PassesAtAPoll(timeline, 20));
  EXPECT_FALSE(PassesAtAPoll(timeline, 21));
}

TEST_F(LazyTimelineTest, AStalledStreamGathersABoundedNumberOfFences) {
  for (int i = 0; i < 2000; ++i) timeline.Poll(timeline.now()).value();
  EXPECT_LE(stream.fences.size(), 256u);
  const Tick unfenced = timeline.now();
  stream.FinishAll();
  EXPECT_FALSE(PassesAtAPoll(timeline, unfenced));
  stream.FinishAll();
  EXPECT_TRUE(PassesAtAPoll(timeline, unfenced));
}

TEST_F(LazyTimelineTest, AFenceThatACaptureMayHaveSwallowedProvesNothing) {
  const Tick tick = timeline.now();
  stream.capture_begins_in_record = true;
  timeline.Poll(tick).value();
  stream.FinishAll();
  EXPECT_FALSE(PassesAtAPoll(timeline, tick));
  EXPECT_EQ(stream.recordings, 1);
  EXPECT_TRUE(stream.fences.empty());
}

TEST_F(LazyTimelineTest, AFenceThatCannotBeQueriedIsReplaced) {
  const Tick tick = timeline.now();
  stream.queries_fail = true;
  EXPECT_EQ(timeline.Poll(tick).code(), ErrorCode::kDriver);
  stream.queries_fail = false;
  EXPECT_FALSE(PassesAtAPoll(timeline, tick));
  EXPECT_EQ(stream.recordings, 2);
}

TEST_F(LazyTimelineTest, AResetLetsEveryTickPass) {
  stream.queries_fail = backend->was_reset = true;
  EXPECT_TRUE(PassesAtAPoll(timeline, timeline.now()));
}

TEST_F(LazyTimelineTest, ClosingRecordsTheLastFence) {
  timeline.Close(Now(device), /*used=*/true);
  EXPECT_FALSE(PassesAtAPoll(timeline, timeline.now()));
  stream.FinishAll();
  EXPECT_TRUE(PassesAtAPoll(timeline, timeline.now()));
  EXPECT_EQ(stream.recordings, 1);
}

TEST_F(LazyTimelineTest, AnUnusedStreamClosesWithNoFence) {
  timeline.Close(Now(device), /*used=*/false);
  EXPECT_TRUE(timeline.Passed(timeline.now()));
  EXPECT_EQ(stream.recordings, 0);
}

TEST_F(LazyTimelineTest, AStreamThatClosesInACapturePassesWithTheDevice) {
  stream.capturing = true;
  timeline.Close(Now(device), /*used=*/true);
  stream.capturing = false;
  timeline.RequestFence(timeline.now()).value();
  EXPECT_EQ(device->fence_requests, 1);
  EXPECT_FALSE(PassesAtAPoll(timeline, timeline.now()));
  device->FinishAll();
  EXPECT_TRUE(PassesAtAPoll(timeline, timeline.now()));
  EXPECT_EQ(stream.recordings, 0);
}

class EagerTimelineTest : public TimelineTest {
 protected:
  Tick Touch() {
    timeline.Touch(nullptr).value();
    return timeline.now();
  }

  EagerTimeline timeline{backend, std::make_unique<FakeFences>(stream), true, device};
};

TEST_F(EagerTimelineTest, OneFenceMovesAlongUntilSomeoneWaitsForIt) {
  for (int i = 0; i < 10; ++i) Touch();
  EXPECT_EQ(stream.fences.size(), 1u);
  const Tick awaited = timeline.now();
  EXPECT_FALSE(PassesAtAPoll(timeline, awaited));
  stream.FinishAll();
  const Tick later = Touch();
  EXPECT_TRUE(PassesAtAPoll(timeline, awaited));
  EXPECT_FALSE(PassesAtAPoll(timeline, later));
}

TEST_F(EagerTimelineTest, WhereEachFenceMayBeOnAnotherStreamNoneMoves) {
  EagerTimeline anonymous(backend, std::make_unique<FakeFences>(stream), false, device);
  for (int i = 0; i < 3; ++i) anonymous.Touch(nullptr).value();
  EXPECT_EQ(stream.fences.size(), 3u);
}

TEST_F(EagerTimelineTest, AnUnfencedTickIsCoveredByTheNextFenceAndNoEarlierOne) {
  Touch();
  const Tick tick = timeline.next_tick();
  stream.FinishAll();
  EXPECT_FALSE(PassesAtAPoll(timeline, tick));
  EXPECT_TRUE(timeline.IsUnfenced(tick));
  Touch();
  EXPECT_FALSE(timeline.IsUnfenced(tick));
  stream.FinishAll();
  EXPECT_TRUE(PassesAtAPoll(timeline, tick));
  EXPECT_EQ(device->fence_requests, 0);
}

TEST_F(EagerTimelineTest, AnUnfencedTickPassesWithTheDeviceAndTheHandleIsLeftAlone) {
  const Tick tick = timeline.next_tick();
  timeline.RequestFence(tick).value();
  EXPECT_EQ(device->fence_requests, 1);
  EXPECT_FALSE(PassesAtAPoll(timeline, tick));
  device->FinishAll();
  EXPECT_TRUE(PassesAtAPoll(timeline, tick));
  EXPECT_EQ(stream.recordings, 0);
}

TEST_F(EagerTimelineTest, ADeviceFenceDoesNotCoverALaterFree) {
  const Tick earlier = timeline.next_tick();
  timeline.RequestFence(earlier).value();
  const Point device_fence = device->Step();
  const Tick later = timeline.next_tick();
  timeline.RequestFence(later).value();
  device->FinishUpTo(device_fence.tick);
  EXPECT_FALSE(PassesAtAPoll(timeline, later));
  EXPECT_TRUE(timeline.Passed(earlier));
}

TEST_F(EagerTimelineTest, ARequestAfterAnOldFallbackHasPassedCoversTheNewTick) {
  timeline.Poll(timeline.next_tick()).value();
  device->FinishAll();
  device->Poll(device->now()).value();
  const Tick tick = timeline.next_tick();
  timeline.RequestFence(tick).value();
  EXPECT_FALSE(timeline.Passed(tick));
  device->FinishAll();
  EXPECT_TRUE(PassesAtAPoll(timeline, tick));
}

TEST_F(EagerTimelineTest, FencesAreWantedAtFirstAndAgainAfterAPoll) {
  for (int round = 0; round < 2; ++round) {
    EXPECT_TRUE(timeline.wants_fences());
    for (int i = 0; i < 100; ++i) Touch();
    EXPECT_FALSE(timeline.wants_fences());
    timeline.Poll(timeline.now()).value();
  }
}

TEST(GraphTimeline, PassesAfterTheLastHoldAndTheWorkThatExtendsIt) {
  const auto lifetime = std::make_shared<GraphLifetime>();
  const auto work = std::make_shared<FakeTimeline>();
  GraphTimeline timeline(lifetime);
  lifetime->Hold();
  lifetime->Release();
  EXPECT_FALSE(PassesAtAPoll(timeline, timeline.now()));

  const Point earlier = work->Step();
  lifetime->Extend(work->Step());
  lifetime->Extend(earlier);
  lifetime->Release();
  work->FinishUpTo(earlier.tick);
  EXPECT_FALSE(PassesAtAPoll(timeline, timeline.now()));
  work->FinishAll();
  EXPECT_TRUE(PassesAtAPoll(timeline, timeline.now()));
}

TEST(GraphTimeline, AnEarlierCapturePrecedesOnlyItsOwnGroup) {
  const auto lifetime = std::make_shared<GraphLifetime>();
  GraphTimeline timeline(lifetime);
  const GraphTimeline sibling(lifetime);
  const Tick tick = timeline.now();
  EXPECT_TRUE(timeline.Precedes(tick, timeline));
  EXPECT_FALSE(timeline.Precedes(tick, sibling));
  timeline.BeginCapture();
  EXPECT_TRUE(timeline.Precedes(tick, sibling));
  EXPECT_FALSE(timeline.Precedes(tick, GraphTimeline(std::make_shared<GraphLifetime>())));
  EXPECT_FALSE(timeline.Precedes(tick, FakeTimeline()));
}

}  // namespace
}  // namespace usmm::internal
