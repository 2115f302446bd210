// Forces pages to move while kernels run. Large blocks are freed between survivors, and then larger
// ones are asked for, which fit in none of the holes.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <iostream>
#include <optional>
#include <random>
#include <thread>
#include <vector>

#include "absl/flags/declare.h"
#include "absl/flags/flag.h"
#include "tests/hardware/driver.h"
#include "tests/sim/sim.h"

ABSL_DECLARE_FLAG(double, stress_seconds);

namespace hardware {
namespace {

constexpr std::size_t kFragmenterBytes = 1536 * kMiB;  // The most that one thread has live.
constexpr std::size_t kMostFragmenters = 4;

struct MoveTotals {
  std::atomic<std::size_t> checked_blocks = 0;
  std::atomic<std::size_t> corrupt_blocks = 0;
  std::atomic<std::size_t> larger_blocks = 0;  // Those that fitted in no hole.
  std::atomic<std::size_t> refusals = 0;
};

// One thread, with three streams. A block is freed while the copy that checks it still waits behind
// a kernel. So a page that is reused too early shows as a wrong byte, and an address that is
// unmapped too early as a fault of the device.
class Fragmenter {
 public:
  Fragmenter(const usmm::Device& device, MoveTotals& totals, unsigned seed)
      : totals_(totals), random_(seed) {
    for (int i = 0; i < 3; ++i) streams_.push_back(device.CreateStream().value());
    CU(cuMemHostAlloc, &samples_, kSampleRoom, 0);
    CU(cuMemAlloc, &poked_, 1);
  }
  Fragmenter(const Fragmenter&) = delete;
  Fragmenter& operator=(const Fragmenter&) = delete;
  ~Fragmenter() {
    EXPECT_NO_THROW(CU(cuMemFree, poked_));
    EXPECT_NO_THROW(CU(cuMemFreeHost, samples_));
  }

  // The larger blocks go to the stream that made the holes, or in odd rounds to another.
  void Run(const usmm::Pool& pool) {
    for (std::size_t round = 0; round < kRounds; ++round) {
      const usmm::Stream& first = streams_[round % 3];
      const usmm::Stream& second = streams_[(round + round % 2) % 3];
      const usmm::Stream& reader = streams_[(round + 2) % 3];
      std::vector<Block> smaller = AllocateAll(pool, first, 96 * kMiB, 160 * kMiB);
      std::vector<Block> survivors;
      Occupy(first);
      for (std::size_t i = 0; i < smaller.size(); ++i) {
        if (i % 2 == 0) {
          SampleAndFree(smaller[i], first);
        } else {
          survivors.push_back(smaller[i]);
        }
      }
      const std::vector<Block> larger = AllocateAll(pool, second, 200 * kMiB, 320 * kMiB);
      totals_.larger_blocks += larger.size();
      Occupy(reader);
      for (const Block& block : survivors) SampleAndFree(block, reader);
      Occupy(second);
      for (const Block& block : larger) SampleAndFree(block, second);
    }
    CheckSamples();
  }

 private:
  static constexpr std::size_t kRounds = 4;
  // A sample is a few bytes of each mebibyte, and so of every page.
  static constexpr std::size_t kSampleWidth = 64;
  static constexpr std::size_t kSampleRoom = kRounds * 2 * kFragmenterBytes / kMiB * kSampleWidth;

  struct Block {
    void* base;
    std::size_t bytes;
    unsigned char value;
    const usmm::Stream* written_on;

    std::size_t rows() const { return bytes / kMiB; }
  };

  // Long enough for the host to move dozens of pages meanwhile.
  void Occupy(const usmm::Stream& stream) const {
    Delay(Native(stream), reinterpret_cast<void*>(poked_), std::chrono::milliseconds(5));
  }

  // Allocates and writes blocks until this thread's share, or the pool, is full.
  std::vector<Block> AllocateAll(const usmm::Pool& pool, const usmm::Stream& stream,
                                 std::size_t least, std::size_t most) {
    std::vector<Block> blocks;
    for (;;) {
      const std::size_t bytes = std::uniform_int_distribution(least, most)(random_);
      if (live_bytes_ + bytes > kFragmenterBytes) return blocks;
      const usmm::Result<void*> base = pool.AllocateAsync(bytes, stream);
      if (base.code() == usmm::ErrorCode::kOutOfMemory) {
        ++totals_.refusals;
        return blocks;
      }
      live_bytes_ += bytes;
      const Block block = {base.value(), bytes, static_cast<unsigned char>(random_()), &stream};
      if (RunsKernels()) {
        Set(Native(stream), block.base, block.value, bytes);
      } else {
        // The simulated driver counts this as a write of the gaps too, and needs no RAM for them.
        CU(cuMemsetD2D8Async, Address(block.base), kMiB, block.value, kSampleWidth, block.rows(),
           Native(stream));
      }
      blocks.push_back(block);
    }
  }

  void SampleAndFree(const Block& block, const usmm::Stream& stream) {
    if (&stream != block.written_on) stream.WaitFor(*block.written_on).value();
    CUDA_MEMCPY2D copy{};
    copy.srcMemoryType = CU_MEMORYTYPE_DEVICE;
    copy.srcDevice = Address(block.base);
    copy.srcPitch = kMiB;
    copy.dstMemoryType = CU_MEMORYTYPE_HOST;
    copy.dstHost = static_cast<char*>(samples_) + sampled_bytes_;
    copy.dstPitch = kSampleWidth;
    copy.WidthInBytes = kSampleWidth;
    copy.Height = block.rows();
    CU(cuMemcpy2DAsync, &copy, Native(stream));
    sampled_bytes_ += block.rows() * kSampleWidth;
    sampled_.push_back(block);
    usmm::FreeAsync(block.base, stream).value();
    live_bytes_ -= block.bytes;
  }

  void CheckSamples() {
    for (const usmm::Stream& stream : streams_) CU(cuStreamSynchronize, Native(stream));
    const auto* next = static_cast<const unsigned char*>(samples_);
    for (const Block& block : sampled_) {
      const unsigned char* end = next + block.rows() * kSampleWidth;
      if (std::count(next, end, block.value) != end - next) ++totals_.corrupt_blocks;
      next = end;
    }
    totals_.checked_blocks += sampled_.size();
    sampled_.clear();
    sampled_bytes_ = 0;
  }

  MoveTotals& totals_;
  std::mt19937 random_;
  std::vector<usmm::Stream> streams_;
  void* samples_ = nullptr;  // Pinned.
  CUdeviceptr poked_ = 0;
  std::vector<Block> sampled_;
  std::size_t sampled_bytes_ = 0;
  std::size_t live_bytes_ = 0;
};

// A page that never moves is mapped once. Only a simulated driver counts, so on a card this is 0.
std::int64_t MovesSoFar() {
  return static_cast<std::int64_t>(sim::Calls(sim::Call::kMap) -
                                   sim::Calls(sim::Call::kCreatePage));
}

// A layout settles, so each episode has a new pool.
void RunMoveEpisode(const usmm::Device& device, bool capped, std::size_t threads, unsigned seed,
                    MoveTotals& totals) {
  usmm::PoolOptions options;
  options.strategy = usmm::Strategy::kArena;
  options.backing = usmm::Backing::kPages;
  options.max_size = capped ? threads * kFragmenterBytes / 100 * 103 : 0;
  const usmm::Pool pool = device.CreatePool(usmm::Kind::kDevice, options).value();
  // Made and destroyed outside the threads, because the driver's frees wait for the device.
  std::vector<std::optional<Fragmenter>> fragmenters(threads);
  for (auto& fragmenter : fragmenters) fragmenter.emplace(device, totals, seed++);
  std::vector<std::jthread> running;
  running.reserve(threads);
  for (auto& fragmenter : fragmenters) {
    running.emplace_back([&] {
      UsePrimaryContext();
      EXPECT_NO_THROW(fragmenter->Run(pool));
    });
  }
  running.clear();
  EXPECT_EQ(pool.stats().live_bytes, 0);
  if (capped) {
    EXPECT_LE(pool.stats().peak_reserved_bytes, options.max_size);
  }
  device.Synchronize().value();
}

void StressPageMoves(const usmm::Device& device, bool capped) {
  if (!device.info().abilities.page_mapping) GTEST_SKIP() << "the device cannot map pages";
  // With no cap, each of a thread's streams may hold a share that unfinished work still uses.
  const std::size_t needed = (capped ? 2 : 4) * kMostFragmenters * kFragmenterBytes;
  if (device.info().global_mem_size < needed) GTEST_SKIP() << "the card is too small";

  const std::int64_t moves_before = MovesSoFar();
  const auto end = std::chrono::steady_clock::now() +
                   std::chrono::duration<double>(absl::GetFlag(FLAGS_stress_seconds));
  MoveTotals totals;
  unsigned episodes = 0;
  while (episodes < 2 || std::chrono::steady_clock::now() < end) {
    const std::size_t threads = episodes % 2 == 0 ? 1 : kMostFragmenters;
    RunMoveEpisode(device, capped, threads, episodes++ * kMostFragmenters, totals);
  }

  std::cout << totals.checked_blocks << " blocks checked in " << episodes << " pools, "
            << totals.larger_blocks << " of them larger than the holes, " << totals.refusals
            << " requests refused\n";
  EXPECT_GE(totals.larger_blocks, episodes);
  EXPECT_EQ(totals.corrupt_blocks, 0);
  if (!capped) {
    EXPECT_EQ(totals.refusals, 0);
  }
  if (sim::LoadedDriver().cuda()) {
    EXPECT_GE(MovesSoFar() - moves_before, episodes) << "too few pages moved";
  }
}

TEST_P(HardwareTest, PagesThatMoveUnderRunningKernelsAtACapCorruptNoByte) {
  if (GetParam().strategy != usmm::Strategy::kArena) GTEST_SKIP() << "only an arena moves pages";
  StressPageMoves(device(), /*capped=*/true);
}

TEST_P(HardwareTest, PagesThatMoveUnderRunningKernelsWithNoCapCorruptNoByte) {
  if (GetParam().strategy != usmm::Strategy::kArena) GTEST_SKIP() << "only an arena moves pages";
  StressPageMoves(device(), /*capped=*/false);
}

}  // namespace
}  // namespace hardware
