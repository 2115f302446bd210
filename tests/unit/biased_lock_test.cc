#include "lib/base/biased_lock.h"

#include <gtest/gtest.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <thread>
#include <vector>

namespace usmm::internal {
namespace {

// Each lock is new, so that it soon favours one thread and the other has to withdraw that.
void ExpectExclusion() {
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

TEST(BiasedLock, ExcludesWhileTheFavourComesAndGoes) { ExpectExclusion(); }

// Two threads take turns. Returns the share of the entries that were biased, once that has settled.
double BiasedShare(BiasedLock& lock, int entries_in_turn) {
  constexpr int kTurnsToSettle = 10;
  constexpr int kTurns = 40;
  std::atomic<int> turn = 0;
  int biased = 0;
  const auto play = [&](int first) {
    for (int mine = first; mine < kTurns; mine += 2) {
      while (turn != mine) std::this_thread::yield();
      for (int i = 0; i < entries_in_turn; ++i) {
        if (const BiasedLock::BiasedGuard favoured(lock); favoured) {
          biased += mine >= kTurnsToSettle;
        } else {
          const BiasedLock::Guard guard(lock);
        }
      }
      ++turn;
    }
  };
  std::thread other(play, 1);
  play(0);
  other.join();
  return static_cast<double>(biased) / (entries_in_turn * (kTurns - kTurnsToSettle));
}

TEST(BiasedLock, ThreadsThatTakeLongTurnsAreEachFavoured) {
  if (!system::HasProcessBarrier()) GTEST_SKIP() << "the kernel lacks membarrier";
  for (const int entries : {700, 5000}) {
    BiasedLock lock;
    EXPECT_GT(BiasedShare(lock, entries), 0.95) << "turns of " << entries;
  }
}

TEST(BiasedLock, ShortTurnsEndTheFavourAndLongOnesBringItBack) {
  if (!system::HasProcessBarrier()) GTEST_SKIP() << "the kernel lacks membarrier";
  for (const int entries : {700, 1200, 5000}) {
    BiasedLock lock;
    EXPECT_EQ(BiasedShare(lock, 300), 0);
    EXPECT_GT(BiasedShare(lock, entries), 0.95) << "turns of " << entries;
  }
}

// Makes a system call fail, for this thread and those that it starts.
void Deny(unsigned call) {
  std::array<sock_filter, 4> filter = {{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
                                        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
                                        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                                        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog program = {filter.size(), filter.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

bool FavoursThisThread(BiasedLock& lock) {
  for (int i = 0; i < 1000; ++i) const BiasedLock::Guard guard(lock);
  return static_cast<bool>(BiasedLock::BiasedGuard(lock));
}

void LoseTheBarrier(bool and_its_substitute) {
  std::array<BiasedLock, 3> locks;
  EXPECT_TRUE(std::ranges::all_of(locks, FavoursThisThread));
  Deny(SYS_membarrier);
  if (and_its_substitute) Deny(SYS_sched_setaffinity);
  std::thread([&] {
    cpu_set_t before = {};
    cpu_set_t after = {};
    sched_getaffinity(0, sizeof before, &before);
    const BiasedLock::Guard guard(locks[0]);
    sched_getaffinity(0, sizeof after, &after);
    EXPECT_TRUE(CPU_EQUAL(&before, &after));
  }).join();
  EXPECT_TRUE(std::ranges::none_of(locks, FavoursThisThread));
  ExpectExclusion();
  std::_Exit(testing::Test::HasFailure() ? 1 : 0);
}

TEST(BiasedLockDeathTest, OneDeniedBarrierEndsTheFavourOfEveryLock) {
  if (!system::HasProcessBarrier() || prctl(PR_GET_SECCOMP) < 0) {
    GTEST_SKIP() << "the kernel lacks membarrier or seccomp";
  }
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(LoseTheBarrier(false), testing::ExitedWithCode(0), "");
  EXPECT_EXIT(LoseTheBarrier(true), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace usmm::internal
