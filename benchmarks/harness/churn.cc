// Churn: keeps some blocks live, and replaces a random one at each step.
#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <barrier>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <fstream>
#include <memory>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "benchmarks/harness/common.h"
#include "benchmarks/harness/job.h"
#include "benchmarks/harness/player.h"

namespace usmm::bench {
namespace {

constexpr int kRounds = 3;
constexpr double kWarmUpRounds = 6;  // The warm-up's time limit, in rounds.

// One set of live blocks, and the scripts that change it. The seed is fixed, so every allocator
// meets the same requests.
class Lane {
 public:
  Lane(const Job& job, unsigned seed)
      : job_(job),
        random_(seed),
        log_size_(std::log(job.min_bytes), std::log(job.max_bytes)),
        slots_(job.live),
        frees_(job.live) {}

  void** slots() { return slots_.data(); }
  const Script& frees() const { return frees_; }

  Script Fill(std::uint32_t thread) {
    Script script;
    script.reserve(job_.live);
    for (std::uint32_t slot = 0; slot < job_.live; ++slot) script.push_back(Allocate(slot, thread));
    return script;
  }

  Script Steps(std::size_t count, std::uint32_t thread) {
    const bool query = job_.pattern == "query";
    const bool in_turn = job_.pattern == "other-thread";
    const bool other_stream = job_.pattern == "other-stream";
    Script script;
    script.reserve(2 * count);
    for (std::size_t step = 0; step < count; ++step) {
      const auto slot = static_cast<std::uint32_t>((in_turn ? step : random_()) % job_.live);
      Call free = frees_[slot];
      if (query) {
        script.push_back({random_() % free.bytes, slot, 0, Call::kQuery});
        continue;
      }
      if (other_stream) free.stream = 1;
      script.push_back(free);
      script.push_back(Allocate(slot, thread));
    }
    return script;
  }

 private:
  Call Allocate(std::uint32_t slot, std::uint32_t thread) {
    const auto bytes = static_cast<std::size_t>(std::llround(std::exp(log_size_(random_))));
    const auto stream = static_cast<std::uint16_t>(thread * job_.streams + slot % job_.streams);
    frees_[slot] = {bytes, slot, stream, Call::kFree};
    return {bytes, slot, stream, Call::kAllocate};
  }

  const Job& job_;
  std::mt19937_64 random_;
  std::uniform_real_distribution<double> log_size_;
  std::vector<void*> slots_;
  Script frees_;  // The call that would free each slot.
};

// Counts what an allocator takes from malloc and what it maps itself.
double ResidentBytes() {
  malloc_trim(0);
  double pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * static_cast<double>(sysconf(_SC_PAGESIZE));
}

// Every thread runs the same steps in lockstep, so that they contend for the whole of each round.
class Churn {
 public:
  explicit Churn(const Job& job)
      : job_(job),
        player_(MakePlayer({job, job.threads * job.streams + (job.pattern == "other-stream")})),
        barrier_(job.threads),
        seconds_(job.threads),
        call_times_(job.threads) {
    for (unsigned seed = 0; seed < job.threads; ++seed) lanes_.emplace_back(job, seed);
  }

  Figures Run() {
    {
      std::vector<std::jthread> others;
      for (std::uint32_t i = 1; i < job_.threads; ++i) others.emplace_back([this, i] { Work(i); });
      Work(0);
    }
    std::vector<float> all;
    for (const auto& times : call_times_) all.insert(all.end(), times.begin(), times.end());
    figures_.p999_ns = Percentile999(std::move(all));
    for (Lane& lane : lanes_) CleanUp(*player_, lane.frees(), lane.slots());
    return figures_;
  }

 private:
  struct Worker {
    std::uint32_t thread;
    std::uint32_t lane;
  };

  void Work(std::uint32_t thread) {
    Worker worker = {thread, thread};
    player_->Synchronize();  // Also makes the device's context current in this thread.
    const bool weigh = job_.pattern == "weigh";
    const double resident = weigh ? ResidentBytes() : 0;
    player_->Play(lanes_[thread].Fill(thread), lanes_[thread].slots());

    const std::size_t steps = WarmUp(worker);
    for (int round = 0; round < kRounds; ++round) {
      const double seconds = Round(worker, steps);
      if (thread == 0) figures_.ns_per_pair.push_back(1e9 * seconds / static_cast<double>(steps));
    }
    if (weigh) figures_.host_bytes_per_block = (ResidentBytes() - resident) / job_.live;
    Round(worker, steps, &call_times_[thread]);
  }

  // Runs long enough to replace most blocks, or until the time limit. Returns the steps that fit in
  // a round, so that a slow peer takes no longer than a fast one and no round has to read the
  // clock.
  std::size_t WarmUp(Worker& worker) {
    const std::size_t wanted = std::max<std::size_t>(job_.steps, 2 * job_.live);
    double spent = 0;
    std::size_t batch = 16;
    for (std::size_t done = 0; done < wanted && spent < kWarmUpRounds * job_.seconds;) {
      const double seconds = Round(worker, batch);
      spent += seconds;
      done += batch;
      if (seconds < job_.seconds / 2) batch = std::min(2 * batch, job_.steps);
      if (seconds > job_.seconds * 2) batch = std::max<std::size_t>(batch / 2, 16);
    }
    return batch;
  }

  // Returns the slowest thread's seconds, or 0 if it was asked for the time of each call.
  double Round(Worker& worker, std::size_t steps, std::vector<float>* call_times = nullptr) {
    // To free each other's blocks, threads replace every block of a lane once and then swap lanes.
    const bool swap = job_.pattern == "other-thread";
    const std::size_t turn = swap ? job_.live : steps;
    double total = 0;
    for (std::size_t done = 0; done < steps; done += turn) {
      barrier_.arrive_and_wait();
      if (swap) worker.lane = (worker.lane + 1) % job_.threads;
      Lane& lane = lanes_[worker.lane];
      const Script script = lane.Steps(std::min(turn, steps - done), worker.thread);
      if (worker.thread == 0) player_->Synchronize();
      barrier_.arrive_and_wait();
      if (call_times != nullptr) {
        const std::vector<float> times = player_->PlayTimingEach(script, lane.slots());
        call_times->insert(call_times->end(), times.begin(), times.end());
        continue;
      }
      seconds_[worker.thread] = player_->Play(script, lane.slots());
      barrier_.arrive_and_wait();
      total += *std::max_element(seconds_.begin(), seconds_.end());
    }
    return total;
  }

  const Job& job_;
  std::unique_ptr<Player> player_;
  std::vector<Lane> lanes_;
  std::barrier<> barrier_;
  std::vector<double> seconds_;
  std::vector<std::vector<float>> call_times_;
  Figures figures_;
};

}  // namespace

Figures MeasureChurn(const Job& job) { return Churn(job).Run(); }

}  // namespace usmm::bench
