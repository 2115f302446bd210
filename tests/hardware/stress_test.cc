// Sixteen threads write, hand over, check and free blocks across their streams, near a cap.
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstring>
#include <deque>
#include <iostream>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

#include "absl/flags/flag.h"
#include "tests/hardware/driver.h"

ABSL_FLAG(double, stress_seconds, 1, "How long each run of the stress test lasts");

namespace hardware {
namespace {

constexpr int kThreads = 16;
constexpr std::size_t kCap = 64 * kMiB;
constexpr std::size_t kLargestBlock = kMiB;
constexpr std::size_t kInboxBytes = 4 * kMiB;

struct Parcel {
  void* block;
  std::size_t bytes;
  unsigned char value;
  const usmm::Stream* written_on;
};

// What the threads share. Parcels wait here until they fill most of the cap.
struct Exchange {
  std::mutex mutex;
  std::deque<Parcel> parcels;
  std::size_t bytes = 0;

  std::atomic<std::size_t> checked_blocks = 0;
  std::atomic<std::size_t> checked_bytes = 0;
  std::atomic<std::size_t> corrupt_blocks = 0;
  std::atomic<std::size_t> refusals = 0;
};

// One thread. It frees each block while the copy that checks it is still queued, so a reuse that
// comes too early shows as a wrong byte.
class Worker {
 public:
  Worker(const usmm::Pool& pool, const usmm::Stream& stream, Exchange& exchange,
         unsigned char* inbox, int seed)
      : pool_(pool), stream_(stream), exchange_(exchange), inbox_(inbox), random_(seed) {}

  void RunUntil(std::chrono::steady_clock::time_point end) {
    while (std::chrono::steady_clock::now() < end) {
      Produce();
      while (Consume(kCap / 8 * 7)) continue;
      if (random_() % 1024 == 0) pool_.Trim().value();
    }
    while (Consume(0)) continue;
    CheckInbox();
  }

 private:
  void Produce() {
    const double exponent = std::uniform_real_distribution(0.0, std::log2(kLargestBlock))(random_);
    const auto bytes = static_cast<std::size_t>(std::exp2(exponent));
    const usmm::Result<void*> block = pool_.AllocateAsync(bytes, stream_);
    if (block.code() == usmm::ErrorCode::kOutOfMemory) {
      ++exchange_.refusals;
      // Making way for only one block would let tiny ones take over the pool.
      while (Consume(kCap / 2)) continue;
      return;
    }
    const Parcel parcel = {block.value(), bytes, static_cast<unsigned char>(random_()), &stream_};
    Set(Native(stream_), parcel.block, parcel.value, bytes);
    const std::lock_guard lock(exchange_.mutex);
    exchange_.parcels.push_back(parcel);
    exchange_.bytes += bytes;
    std::swap(exchange_.parcels.back(), exchange_.parcels[random_() % exchange_.parcels.size()]);
  }

  // False if no more than `bytes_to_leave` are waiting.
  bool Consume(std::size_t bytes_to_leave) {
    std::unique_lock lock(exchange_.mutex);
    if (exchange_.bytes <= bytes_to_leave) return false;
    const Parcel parcel = exchange_.parcels.front();
    exchange_.parcels.pop_front();
    exchange_.bytes -= parcel.bytes;
    lock.unlock();

    if (inbox_used_ + parcel.bytes > kInboxBytes) CheckInbox();
    stream_.WaitFor(*parcel.written_on).value();
    Copy(Native(stream_), inbox_ + inbox_used_, parcel.block, parcel.bytes);
    inbox_used_ += parcel.bytes;
    unchecked_.push_back(parcel);
    if (random_() % 2 == 0) {
      usmm::FreeAsync(parcel.block, stream_).value();
    } else {
      usmm::RecordUse(parcel.block, stream_).value();
      usmm::FreeAsync(parcel.block, *parcel.written_on).value();
    }
    return true;
  }

  void CheckInbox() {
    CU(cuStreamSynchronize, Native(stream_));
    const unsigned char* data = inbox_;
    for (const Parcel& parcel : unchecked_) {
      if (data[0] != parcel.value || std::memcmp(data, data + 1, parcel.bytes - 1) != 0) {
        ++exchange_.corrupt_blocks;
      }
      data += parcel.bytes;
    }
    exchange_.checked_blocks += unchecked_.size();
    exchange_.checked_bytes += inbox_used_;
    unchecked_.clear();
    inbox_used_ = 0;
  }

  const usmm::Pool& pool_;
  const usmm::Stream& stream_;
  Exchange& exchange_;
  unsigned char* const inbox_;  // Pinned.
  std::size_t inbox_used_ = 0;
  std::vector<Parcel> unchecked_;
  std::mt19937 random_;
};

TEST_P(HardwareTest, SixteenThreadsNearACapCorruptNoByte) {
  usmm::PoolOptions options;
  options.max_size = kCap;
  const usmm::Pool pool = NewPool(usmm::Kind::kDevice, options);
  void* inboxes = nullptr;
  CU(cuMemHostAlloc, &inboxes, kThreads * kInboxBytes, 0);
  std::vector<usmm::Stream> streams;
  streams.reserve(kThreads);
  for (int i = 0; i < kThreads; ++i) streams.push_back(NewStream());

  Exchange exchange;
  const auto end =
      std::chrono::steady_clock::now() +
      std::chrono::milliseconds(std::lround(absl::GetFlag(FLAGS_stress_seconds) * 1e3));
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int i = 0; i < kThreads; ++i) {
    threads.emplace_back([&, i] {
      UsePrimaryContext();
      auto* inbox = static_cast<unsigned char*>(inboxes) + i * kInboxBytes;
      EXPECT_NO_THROW(Worker(pool, streams[i], exchange, inbox, i).RunUntil(end));
    });
  }
  threads.clear();
  CU(cuMemFreeHost, inboxes);

  std::cout << exchange.checked_blocks << " blocks and " << usmm::FormatSize(exchange.checked_bytes)
            << " checked, " << exchange.refusals << " requests refused, peak live "
            << usmm::FormatSize(pool.stats().peak_live_bytes) << '\n';
  EXPECT_GT(exchange.checked_blocks, 0);
  EXPECT_EQ(exchange.corrupt_blocks, 0);
  EXPECT_EQ(pool.stats().live_bytes, 0);
  const bool caps_reserved = pool.strategy() == usmm::Strategy::kArena;
  EXPECT_LE(caps_reserved ? pool.stats().peak_reserved_bytes : pool.stats().peak_live_bytes, kCap);
}

}  // namespace
}  // namespace hardware
