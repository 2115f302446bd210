#include "lib/base/intrusive_queue.h"

#include <gtest/gtest.h>

#include <array>
#include <set>
#include <thread>

namespace usmm::internal {
namespace {

struct Item {
  IntrusiveQueue<Item>::Link link{this};
};

TEST(IntrusiveQueue, AnItemKeepsItsPlaceIfItIsPushedAgain) {
  IntrusiveQueue<Item> queue;
  Item a;
  Item b;
  for (Item* item : {&a, &b, &a}) queue.Push(item->link);
  EXPECT_EQ(queue.size(), 2u);
  EXPECT_EQ(queue.Pop(), &a);
  EXPECT_FALSE(a.link.queued());
  queue.Push(a.link);
  EXPECT_EQ(queue.Pop(), &b);
  EXPECT_EQ(queue.Pop(), &a);
  EXPECT_EQ(queue.Pop(), nullptr);
  EXPECT_EQ(queue.size(), 0u);
}

TEST(IntrusiveQueue, AnyItemCanBeRemovedEvenTwice) {
  std::array<Item, 3> items;
  for (Item& removed : items) {
    IntrusiveQueue<Item> queue;
    for (Item& item : items) queue.Push(item.link);
    queue.Remove(removed.link);
    queue.Remove(removed.link);
    EXPECT_EQ(queue.size(), 2u);
    for (Item& item : items) {
      if (&item == &removed) continue;
      EXPECT_EQ(queue.Pop(), &item);
    }
  }
}

TEST(IntrusiveQueue, ThreadsThatRaceQueueEachItemOnce) {
  IntrusiveQueue<Item> queue;
  std::array<Item, 64> items;
  const auto churn = [&] {
    for (int round = 0; round < 1000; ++round) {
      for (int i = 0; i < 8; ++i) queue.Pop();
      for (Item& item : items) queue.Push(item.link);
    }
  };
  std::thread other(churn);
  churn();
  other.join();
  EXPECT_EQ(queue.size(), items.size());
  std::set<Item*> popped;
  while (Item* item = queue.Pop()) ASSERT_TRUE(popped.insert(item).second);
  EXPECT_EQ(popped.size(), items.size());
}

}  // namespace
}  // namespace usmm::internal
