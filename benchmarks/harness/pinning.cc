// Times one large allocation that no pool can serve from memory that it already holds.
#include <cstddef>
#include <memory>

#include "benchmarks/harness/common.h"
#include "benchmarks/harness/job.h"
#include "benchmarks/harness/player.h"

namespace usmm::bench {

Figures MeasurePinning(const Job& job) {
  constexpr int kRounds = 3;
  // Too much pinned memory can hang a machine, so each pool has room for little but its block.
  constexpr std::size_t kSpareBytes = std::size_t{64} << 20;
  Figures figures;
  for (int round = 0; round < kRounds; ++round) {
    const std::unique_ptr<Player> player = MakePlayer({job, 1, job.max_bytes + kSpareBytes});
    const Script allocate = {{job.max_bytes, 0, 0, Call::kAllocate}};
    void* block = nullptr;
    player->Synchronize();
    figures.pin_ms.push_back(1e3 * player->Play(allocate, &block));
    CleanUp(*player, {{job.max_bytes, 0, 0, Call::kFree}}, &block);
  }
  return figures;
}

}  // namespace usmm::bench
