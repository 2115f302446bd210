#include "lib/base/biased_lock.h"

#include <gtest/gtest.h>

#include <atomic>
#include <thread>
#include <vector>

namespace usmm::internal {
namespace {

// Each lock is new, so that it soon favours one thread and the other has to withdraw that.
TEST(BiasedLock, ExcludesWhileTheFavourComesAndGoes) {
  constexpr int kEntries = 20'000;
  struct Counter {
    BiasedLock lock;
    volatile int value = 0;
  };
  std::vector<Counter> counters(100);
  std::atomic<int> arrived = 0;
  const auto count = [&] {
    int round = 0;
    for (Counter& counter : counters) {
      round += 2;
      for (++arrived; arrived < round;) std::this_thread::yield();
      for (int i = 0; i < kEntries; ++i) {
        const BiasedLock::Guard guard(counter.lock);
        counter.value = counter.value + 1;
      }
    }
  };
  std::thread other(count);
  count();
  other.join();
  for (const Counter& counter : counters) EXPECT_EQ(counter.value, 2 * kEntries);
}

}  // namespace
}  // namespace usmm::internal
