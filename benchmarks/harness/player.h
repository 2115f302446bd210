// The timed loop. Every workload is written out beforehand as a script of calls, and every
// allocator plays it through the one loop below, with its own calls inlined.
#ifndef USMM_BENCHMARKS_HARNESS_PLAYER_H_
#define USMM_BENCHMARKS_HARNESS_PLAYER_H_

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "benchmarks/harness/job.h"

namespace usmm::bench {

struct Call {
  enum Op : std::uint8_t { kAllocate, kFree, kQuery };

  std::size_t bytes;   // The block's size, or for kQuery an offset into it.
  std::uint32_t slot;  // Where the caller keeps the block's address.
  std::uint16_t stream;
  Op op;
};

using Script = std::vector<Call>;
using Clock = std::chrono::steady_clock;

inline double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

struct Setup {
  const Job& job;
  std::size_t streams = 1;
  std::size_t cap = 0;  // 0 means none.
};

// An allocator with a fresh pool, and its streams. Every failure is an exception.
class Player {
 public:
  virtual ~Player() = default;

  // Returns the seconds that the calls took. Threads may play at once, on different slots.
  virtual double Play(std::span<const Call> script, void** slots) = 0;
  // The same calls, with the nanoseconds of each one.
  virtual std::vector<float> PlayTimingEach(std::span<const Call> script, void** slots) = 0;
  // The same calls, with a fill queued on each new block. Returns the seconds until all has run.
  virtual double PlayFilling(std::span<const Call> script, void** slots) = 0;
  virtual void Synchronize() = 0;
  // 0 if the allocator cannot tell.
  virtual std::size_t PeakReserved() = 0;
};

// Each file in allocators/ is one worker program, and defines these two.
std::unique_ptr<Player> MakePlayer(const Setup& setup);
std::string DescribeWorker(const std::string& device);  // The version, for the report.

// An Allocator is built from a Setup, and has
//   void* Allocate(std::size_t bytes, std::size_t stream);
//   void Free(void* block, std::size_t bytes, std::size_t stream);
// and optionally Fill(block, bytes, stream), Query(address), Synchronize() and PeakReserved().
template <typename Allocator>
class PlayerOf final : public Player {
 public:
  explicit PlayerOf(const Setup& setup) : allocator_(setup), touch_(setup.job.touch) {}

  double Play(std::span<const Call> script, void** slots) override {
    const Clock::time_point start = Clock::now();
    Loop(script, slots, [](const Call&) {});
    return SecondsSince(start);
  }

  std::vector<float> PlayTimingEach(std::span<const Call> script, void** slots) override {
    std::vector<float> times(script.size());
    float* next = times.data();
    Clock::time_point before = Clock::now();
    Loop(script, slots, [&](const Call&) {
      const Clock::time_point now = Clock::now();
      *next++ = std::chrono::duration<float, std::nano>(now - before).count();
      before = now;
    });
    return times;
  }

  double PlayFilling(std::span<const Call> script, void** slots) override {
    if constexpr (requires { allocator_.Fill(*slots, 0, 0); }) {
      const Clock::time_point start = Clock::now();
      Loop(script, slots, [&](const Call& call) {
        if (call.op == Call::kAllocate) allocator_.Fill(slots[call.slot], call.bytes, call.stream);
      });
      Synchronize();
      return SecondsSince(start);
    }
    throw std::runtime_error("this allocator's worker cannot queue a fill");
  }

  void Synchronize() override {
    if constexpr (requires { allocator_.Synchronize(); }) allocator_.Synchronize();
  }

  std::size_t PeakReserved() override {
    if constexpr (requires { allocator_.PeakReserved(); }) return allocator_.PeakReserved();
    return 0;
  }

 private:
  template <typename AfterCall>
  void Loop(std::span<const Call> script, void** slots, AfterCall after_call) {
    // With many live blocks, a miss on the harness's own array would cost as much as the call.
    constexpr std::size_t kAhead = 8;
    for (std::size_t i = 0; i < script.size(); ++i) {
      if (i + kAhead < script.size()) {
        __builtin_prefetch(static_cast<const void*>(slots + script[i + kAhead].slot));
      }
      const Call& call = script[i];
      void*& block = slots[call.slot];
      if (call.op == Call::kAllocate) {
        block = allocator_.Allocate(call.bytes, call.stream);
        if (touch_) *static_cast<volatile char*>(block) = 1;
      } else if (call.op == Call::kFree) {
        allocator_.Free(block, call.bytes, call.stream);
      } else if constexpr (requires { allocator_.Query(block); }) {
        allocator_.Query(static_cast<char*>(block) + call.bytes);
      } else {
        throw std::runtime_error("this allocator has no pointer query");
      }
      after_call(call);
    }
  }

  Allocator allocator_;
  const bool touch_;
};

}  // namespace usmm::bench

#endif  // USMM_BENCHMARKS_HARNESS_PLAYER_H_
