#include "lib/streams/stream_key.h"

#include <gtest/gtest.h>

#include <atomic>
#include <set>
#include <thread>
#include <vector>

namespace usmm::internal {
namespace {

constexpr std::uint64_t kCollidingStep = 1 << 20;

StreamKey SlotOf(StreamKey key) { return key % (StreamKey{1} << kStreamSlotBits); }

TEST(StreamKey, LivingStreamsHaveSlotsOfTheirOwn) {
  std::vector<StreamKey> keys;
  std::set<StreamKey> slots = {SlotOf(kNoStream)};
  for (std::uint64_t serial = 1; serial <= 2000; ++serial) {
    EXPECT_TRUE(slots.insert(SlotOf(keys.emplace_back(AcquireStreamKey(serial)))).second);
  }
  for (const StreamKey key : keys) ReleaseStreamKey(key);
}

TEST(StreamKey, ASlotIsReusedUnderANewKey) {
  const StreamKey first = AcquireStreamKey(1);
  ReleaseStreamKey(first);
  const StreamKey second = AcquireStreamKey(2);
  EXPECT_EQ(SlotOf(second), SlotOf(first));
  EXPECT_NE(second, first);
  ReleaseStreamKey(second);
}

TEST(BareKeyCache, AnIdIsKnownUntilItIsClearedOrDisplaced) {
  BareKeyCache cache;
  EXPECT_EQ(cache.Find(0), kNoStream);
  cache.Set(7, 70);
  cache.Set(8, 80);
  EXPECT_EQ(cache.Find(7), 70u);
  EXPECT_EQ(cache.Find(7 + kCollidingStep), kNoStream);
  cache.Set(7 + kCollidingStep, 71);
  EXPECT_EQ(cache.Find(7), kNoStream);
  EXPECT_EQ(cache.Find(8), 80u);
  cache.Set(8, kNoStream);
  EXPECT_EQ(cache.Find(8), kNoStream);
}

TEST(BareKeyCache, AReaderNeverGetsAnotherIdsKey) {
  BareKeyCache cache;
  std::atomic<bool> done = false;
  std::thread writer([&] {
    for (int i = 0; i < 50'000; ++i) {
      cache.Set(7, 70);
      cache.Set(7 + kCollidingStep, 71);
    }
    done = true;
  });
  int wrong = 0;
  while (!done) wrong += cache.Find(7) == 71;
  writer.join();
  EXPECT_EQ(wrong, 0);
}

}  // namespace
}  // namespace usmm::internal
