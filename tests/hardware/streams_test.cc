// Reuse of blocks while real work is stalled.
#include <chrono>
#include <cstring>
#include <thread>

#include "tests/hardware/driver.h"

namespace hardware {
namespace {

TEST_P(HardwareTest, RecordedUseOnAStalledStreamReadsTheOriginalData) {
  for (const usmm::Kind kind : {usmm::Kind::kDevice, usmm::Kind::kHost}) {
    SCOPED_TRACE(usmm::ToString(kind));
    const usmm::Pool pool = NewPool(kind);
    const usmm::Stream a = NewStream();
    const usmm::Stream b = NewStream();
    void* seen = Scratch(kMiB);
    void* block = pool.AllocateAsync(kMiB, a).value();
    Set(Native(a), block, 1, kMiB);
    a.Synchronize().value();

    Stall stall(Native(b));
    Copy(Native(b), seen, block, kMiB);
    usmm::RecordUse(block, b).value();
    usmm::FreeAsync(block, a).value();
    void* next = pool.AllocateAsync(kMiB, a).value();
    if (kind == usmm::Kind::kHost) std::memset(next, 2, kMiB);
    Set(Native(a), next, 2, kMiB);
    EXPECT_TRUE(stall.holding());
    stall.Release();

    EXPECT_TRUE(Holds(Native(b), seen, 1, kMiB));
    usmm::FreeAsync(next, a).value();
  }
}

TEST_P(HardwareTest, AStreamFinishesWhileAnotherIsStalled) {
  const usmm::Pool pool = NewPool();
  const usmm::Stream a = NewStream();
  const usmm::Stream b = NewStream();
  void* block = pool.AllocateAsync(256 * kMiB, a).value();
  Stall stall(Native(a));
  usmm::FreeAsync(block, a).value();

  void* other = pool.AllocateAsync(256 * kMiB, b).value();
  Set(Native(b), other, 1, kMiB);
  b.Synchronize().value();
  EXPECT_TRUE(stall.holding());
  usmm::FreeAsync(other, b).value();
}

TEST_P(HardwareTest, TheOnlyFittingBlockIsWaitedFor) {
  constexpr std::size_t kBytes = 48 * kMiB;
  usmm::PoolOptions options;
  options.max_size = 64 * kMiB;
  const usmm::Pool pool = NewPool(usmm::Kind::kDevice, options);
  const usmm::Stream a = NewStream();
  const usmm::Stream b = NewStream();
  void* block = pool.AllocateAsync(kBytes, a).value();
  Stall stall(Native(a));
  Set(Native(a), block, 1, kBytes);
  usmm::FreeAsync(block, a).value();

  const std::jthread later([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    stall.Release();
  });
  void* next = pool.AllocateAsync(kBytes, b).value();
  Set(Native(b), next, 2, kBytes);
  a.Synchronize().value();
  EXPECT_TRUE(Holds(Native(b), next, 2, kBytes));
  usmm::FreeAsync(next, b).value();
}

TEST_P(HardwareTest, PlainFreeSparesAStreamThatUsmmNeverSaw) {
  const usmm::Pool pool = NewPool();
  const usmm::Stream writer = NewStream();
  CUstream unseen = CreateStream();
  void* seen = Scratch(kMiB);
  void* block = pool.Allocate(kMiB).value();
  Set(unseen, block, 1, kMiB);
  CU(cuStreamSynchronize, unseen);

  Stall stall(unseen);
  Copy(unseen, seen, block, kMiB);
  // Free may wait for the whole device, so this thread cannot be the one to release it.
  const std::jthread later([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    stall.Release();
  });
  for (int round = 0; round < 2000; ++round) {
    usmm::Free(block).value();
    block = pool.Allocate(kMiB).value();
    Set(Native(writer), block, 2, kMiB);
  }
  EXPECT_TRUE(Holds(unseen, seen, 1, kMiB));
  usmm::Free(block).value();
  CU(cuStreamDestroy, unseen);
}

// Leaves `stream` stalled, with a read of a freed block still to come.
class PendingRead {
 public:
  PendingRead(const usmm::Device& device, const usmm::Pool& pool, CUstream stream, void* to) {
    void* block = pool.AllocateAsync(kMiB, device.Borrow(stream)).value();
    Set(stream, block, 1, kMiB);
    CU(cuStreamSynchronize, stream);
    stall_.emplace(stream);
    Copy(stream, to, block, kMiB);
    usmm::FreeAsync(block, device.Borrow(stream)).value();
  }

  // Overwrites whatever the pool gives to `stream`, and only then lets the read go on.
  void RaceWith(const usmm::Device& device, const usmm::Pool& pool, CUstream stream) {
    void* block = pool.AllocateAsync(kMiB, device.Borrow(stream)).value();
    Set(stream, block, 2, kMiB);
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    EXPECT_TRUE(stall_->holding());
    stall_->Release();
    CU(cuCtxSynchronize);
    usmm::FreeAsync(block, device.Borrow(stream)).value();
  }

 private:
  std::optional<Stall> stall_;
};

TEST_P(HardwareTest, ANewStreamInheritsNothingFromADestroyedOne) {
  const usmm::Pool pool = NewPool();
  void* seen = Scratch(kMiB);
  CUstream first = CreateStream();
  PendingRead read(device(), pool, first, seen);
  CU(cuStreamDestroy, first);

  CUstream second = CreateStream();
  RecordProperty("handle_was_reused", second == first);
  read.RaceWith(device(), pool, second);
  EXPECT_TRUE(Holds(second, seen, 1, kMiB));
  CU(cuStreamDestroy, second);
}

TEST_P(HardwareTest, ThePerThreadHandleIsAnotherStreamInEachThread) {
  const usmm::Pool pool = NewPool();
  void* seen = Scratch(kMiB);
  std::optional<PendingRead> read;
  std::jthread([&] {
    UsePrimaryContext();
    read.emplace(device(), pool, CU_STREAM_PER_THREAD, seen);
  }).join();

  read->RaceWith(device(), pool, CU_STREAM_PER_THREAD);
  EXPECT_TRUE(Holds(CU_STREAM_PER_THREAD, seen, 1, kMiB));
}

TEST_P(HardwareTest, ShortLivedStreamsStrandNothing) {
  const usmm::Pool pool = NewPool();
  for (int round = 0; round < 10'000; ++round) {
    CUstream stream = CreateStream();
    void* block = pool.AllocateAsync(kMiB, device().Borrow(stream)).value();
    Set(stream, block, 1, 256);
    usmm::FreeAsync(block, device().Borrow(stream)).value();
    CU(cuStreamDestroy, stream);
  }
  EXPECT_LE(pool.stats().peak_reserved_bytes, kGiB);
  device().Synchronize().value();
  pool.Trim().value();
  EXPECT_EQ(pool.stats().reserved_bytes, 0);
}

TEST_P(HardwareTest, AThreadWithNoContextIsLeftWithNone) {
  std::jthread([&] {
    const usmm::Stream stream = NewStream();
    for (const usmm::Kind kind : usmm::kAllKinds) {
      const usmm::Pool pool = NewPool(kind);
      usmm::FreeAsync(pool.AllocateZeroedAsync(kMiB, stream).value(), stream).value();
      usmm::FreeAsync(pool.AllocateAsync(kMiB, device().Borrow(nullptr)).value(),
                      device().Borrow(stream.native()))
          .value();
      stream.Synchronize().value();
      pool.Trim().value();
    }
    CUcontext current = nullptr;
    CU(cuCtxGetCurrent, &current);
    EXPECT_EQ(current, nullptr);
  }).join();
}

}  // namespace
}  // namespace hardware
