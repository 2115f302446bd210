#include "lib/arena/live_ledger.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>

namespace usmm::internal {
namespace {

TEST(LiveLedger, ThePeakIsExactWhenAccountsTakeTurns) {
  std::mt19937 random(1);
  LiveLedger ledger;
  std::array<LiveLedger::Account, 5> accounts;
  for (LiveLedger::Account& account : accounts) account.Open(ledger);
  std::size_t live = 0;
  std::size_t peak = 0;
  for (int step = 0; step < 50'000; ++step) {
    LiveLedger::Account& account = accounts[random() % accounts.size()];
    live -= account.live();
    random() % 2 == 0 ? account.Add(random() % 1000)
                      : account.Subtract(std::min<std::size_t>(random() % 1000, account.live()));
    live += account.live();
    peak = std::max(peak, live);
    if (account.live() == 0) account.Close();
    if (step % 1000 == 0) {
      ledger.ResetPeak();
      peak = live;
    }
    ASSERT_EQ(ledger.peak(), peak) << "at step " << step;
  }
}

}  // namespace
}  // namespace usmm::internal
