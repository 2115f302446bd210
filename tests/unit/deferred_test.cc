#include "lib/streams/deferred.h"

#include <gtest/gtest.h>

#include <memory>
#include <new>
#include <vector>

#include "tests/unit/fake_timeline.h"

namespace usmm::internal {
namespace {

using Items = std::vector<int>;

// Each item is its own count of bytes.
class DeferredTest : public testing::Test {
 protected:
  void Add(const Points& after, int item) { deferred.Add(after, item, item); }

  Items Collect() {
    Points awaited;
    deferred.ListAwaited(awaited);
    Poll(awaited);
    Items items;
    for (const auto& [key, batch] : deferred.Take(AllPassed)) {
      items.insert(items.end(), batch.items.begin(), batch.items.end());
    }
    return items;
  }

  const std::shared_ptr<FakeTimeline> a = std::make_shared<FakeTimeline>();
  const std::shared_ptr<FakeTimeline> b = std::make_shared<FakeTimeline>();
  Deferred<int> deferred;
};

TEST_F(DeferredTest, ItemsWithTheSamePointsShareABatch) {
  deferred.Add(a, 1, 1);
  deferred.Add(b, 2, 2);
  deferred.Add(a, 4, 4);
  auto node = NewNode<Deferred<int>::Batches>();
  node.mapped() = {{a->Step()}, {8}, 8};
  deferred.Add(std::move(node));
  deferred.Add(a, 16, 16);
  EXPECT_EQ(deferred.batches().size(), 3u);
  a->FinishUpTo(1);
  EXPECT_EQ(Collect(), (Items{1, 4, 8}));
  EXPECT_EQ(deferred.bytes(), 18u);
}

TEST_F(DeferredTest, AQueueEmptiesInTheOrderOfItsTicks) {
  const Points points = {a->Step(), a->Step(), a->Step()};
  for (const int i : {2, 0, 1}) Add({points[i]}, i + 1);
  a->FinishUpTo(points[1].tick);
  EXPECT_EQ(Collect(), (Items{1, 2}));
}

TEST_F(DeferredTest, AStalledTimelineHoldsOnlyWhatWaitsForIt) {
  Add({a->Step()}, 1);
  Add({a->Step(), b->Step()}, 2);
  Add({b->Step()}, 4);
  b->FinishAll();
  EXPECT_EQ(Collect(), Items{4});
  a->FinishAll();
  EXPECT_EQ(Collect().size(), 2u);
  EXPECT_EQ(deferred.bytes(), 0u);
}

TEST_F(DeferredTest, ALookAtThousandsOfBatchesCostsOneStepForEachQueue) {
  for (int i = 0; i < 5000; ++i) {
    Add({a->Step()}, 1);
    Add({a->Step(), b->Step()}, 1);
  }
  Points awaited;
  deferred.ListAwaited(awaited);
  EXPECT_LE(awaited.size(), 6u);
  Poll(awaited);
  EXPECT_EQ(a->polls + b->polls, 2);

  int looks = 0;
  const auto is_safe = [&](const Points& after) {
    ++looks;
    return after.size() == 1 && after[0].tick <= 20;
  };
  EXPECT_EQ(deferred.Take(is_safe).size(), 10u);
  EXPECT_EQ(looks, 10 + 2);
}

TEST_F(DeferredTest, ADrainThatThrowsKeepsThatItemAndTheRest) {
  for (const int item : {1, 2, 4}) Add({}, item);
  const auto take = [](int item, const Points&) -> std::size_t {
    if (item == 2) throw std::bad_alloc();
    return item;
  };
  EXPECT_THROW(deferred.Drain(AllPassed, take), std::bad_alloc);
  EXPECT_EQ(deferred.bytes(), 6u);
  EXPECT_EQ(Collect(), (Items{2, 4}));
}

TEST_F(DeferredTest, TakeOnePrefersTheLatestAndDropsAnEmptyBatch) {
  for (const int item : {2, 4, 5}) Add({a->Step()}, item);
  const auto if_even = [](const Points&, int item) { return item % 2 == 0 ? item : 0; };
  EXPECT_EQ(deferred.TakeOne(if_even), 4);
  EXPECT_EQ(deferred.TakeOne(if_even), 2);
  EXPECT_EQ(deferred.TakeOne(if_even), std::nullopt);
  EXPECT_EQ(deferred.batches().size(), 1u);
  EXPECT_EQ(deferred.bytes(), 5u);
}

TEST_F(DeferredTest, WhatWaitsForAGraphIsCountedApart) {
  const auto graph = std::make_shared<FakeTimeline>(Timeline::Source::kGraph);
  Add({a->Step()}, 1);
  Add({b->Step(), graph->Step()}, 2);
  EXPECT_EQ(deferred.graph_bytes(), 2u);
  b->FinishAll();
  graph->FinishAll();
  EXPECT_EQ(Collect(), Items{2});
  EXPECT_EQ(deferred.graph_bytes(), 0u);
}

}  // namespace
}  // namespace usmm::internal
