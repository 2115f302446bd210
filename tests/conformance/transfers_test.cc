// Copies, fills, hints and registered memory.

#include "fixture.h"

namespace usmm::conformance {
namespace {

Bytes Counting(std::size_t count) {
  Bytes bytes(count);
  for (std::size_t i = 0; i < count; ++i) bytes[i] = static_cast<unsigned char>(i % 251 + 1);
  return bytes;
}

TEST_P(Conformance, AFillRepeatsAPatternOfAnyLength) {
  for (const Kind kind : Kinds()) {
    void* block = *MakePool(kind).AllocateAsync(64 * kKiB, stream_);
    for (const std::size_t length : {1, 2, 3, 4, 8, 10, 16, 32, 256, 1001}) {
      for (const std::size_t offset : {4, 5}) {
        const Bytes pattern = Counting(length);
        const std::size_t bytes = 37 * length;
        Bytes expected(offset + bytes + 4, 0);
        for (std::size_t i = 0; i < bytes; ++i) expected[offset + i] = pattern[i % length];
        Write(block, expected.size(), 0, stream_);
        EXPECT_OK(Fill(At(block, offset), bytes, Bytes(pattern).data(), length, stream_));
        EXPECT_EQ(Read(block, expected.size(), stream_), expected) << length << " at " << offset;
      }
    }
    EXPECT_OK(FreeAsync(block, stream_));
  }
}

TEST_P(Conformance, AFillIn2DRunsOnFromRowToRowAndSparesThePadding) {
  constexpr std::size_t kPitch = 64;
  constexpr Extent2D kExtent = {24, 10};
  void* block = *MakePool().AllocateAsync(kPitch * kExtent.height, stream_);
  for (const std::size_t length : {1, 4, 8, 16, 120}) {
    const Bytes pattern = Counting(length);
    Bytes expected(kPitch * kExtent.height, 0);
    for (std::size_t i = 0; i < kExtent.width * kExtent.height; ++i) {
      expected[i / kExtent.width * kPitch + i % kExtent.width] = pattern[i % length];
    }
    Write(block, expected.size(), 0, stream_);
    EXPECT_OK(Fill2D(block, kPitch, kExtent, pattern.data(), length, stream_));
    EXPECT_EQ(Read(block, expected.size(), stream_), expected) << length;
  }
  EXPECT_OK(FreeAsync(block, stream_));
}

TEST_P(Conformance, CopiesGoBetweenAllKindsAndAfterOtherStreams) {
  const Bytes data = Counting(5000);
  const Stream other = MakeStream();
  for (const Kind from_kind : Kinds()) {
    for (const Kind to_kind : Kinds()) {
      void* from = *MakePool(from_kind).AllocateAsync(data.size(), other);
      void* to = *MakePool(to_kind).AllocateAsync(data.size(), stream_);
      EXPECT_OK(Copy(from, data.data(), data.size(), other));
      EXPECT_OK(stream_.WaitFor(other));
      EXPECT_OK(Copy(to, from, data.size(), stream_));
      EXPECT_EQ(Read(to, data.size(), stream_), data);
      EXPECT_OK(FreeIdle(from));
      EXPECT_OK(FreeIdle(to));
    }
  }
}

TEST_P(Conformance, ACopyIn2DMovesOnlyItsRows) {
  const Bytes data = Counting(5 * 10);
  void* block = *MakePool().AllocateAsync(5 * 32, stream_);
  Write(block, 5 * 32, 0, stream_);
  EXPECT_OK(Copy2D(block, 32, data.data(), 10, {8, 5}, stream_));
  EXPECT_OK(Copy2D(At(block, 16), 32, block, 32, {8, 5}, stream_));  // Interleaved, yet disjoint.
  Bytes expected(5 * 32, 0);
  for (std::size_t i = 0; i < 8 * 5; ++i) {
    expected[i / 8 * 32 + i % 8] = expected[i / 8 * 32 + i % 8 + 16] = data[i / 8 * 10 + i % 8];
  }
  EXPECT_EQ(Read(block, 5 * 32, stream_), expected);
  EXPECT_OK(FreeAsync(block, stream_));
}

TEST_P(Conformance, NothingRunsPastABlock) {
  Bytes host(1000);
  for (const Kind kind : Kinds()) {
    const Pool pool = MakePool(kind);
    void* block = *pool.AllocateAsync(100, stream_);
    for (const auto& [offset, bytes] : {std::pair{0, 101}, {60, 41}, {99, 2}}) {
      void* start = At(block, offset);
      EXPECT_CODE(Copy(start, host.data(), bytes, stream_), kOutOfBounds);
      EXPECT_CODE(Copy(host.data(), start, bytes, stream_), kOutOfBounds);
      EXPECT_CODE(Fill(start, bytes, host.data(), 1, stream_), kOutOfBounds);
      EXPECT_CODE(Prefetch(start, bytes, Location::kDevice, stream_), kOutOfBounds);
      EXPECT_CODE(Advise(start, bytes, Advice::kSetReadMostly), kOutOfBounds);
    }
    EXPECT_CODE(Fill(block, SIZE_MAX, host.data(), 1, stream_), kOutOfBounds);
    EXPECT_OK(Fill2D(block, 30, {10, 4}, host.data(), 1, stream_));
    EXPECT_CODE(Fill2D(block, 30, {11, 4}, host.data(), 1, stream_), kOutOfBounds);
    EXPECT_CODE(Copy2D(host.data(), 11, block, 30, {11, 4}, stream_), kOutOfBounds);
    EXPECT_OK(FreeAsync(block, stream_));
    if (pool.strategy() == Strategy::kArena) {
      EXPECT_CODE(Fill(block, 1, host.data(), 1, stream_), kAlreadyFreed);
    }
  }
}

TEST_P(Conformance, MalformedTransfersAreRefused) {
  void* block = *MakePool().AllocateAsync(1000, stream_);
  const Bytes host(1000);
  EXPECT_CODE(Copy(block, host.data(), 0, stream_), kInvalidSize);
  EXPECT_CODE(Copy(nullptr, block, 1, stream_), kInvalidArgument);
  EXPECT_CODE(Copy(block, nullptr, 1, stream_), kInvalidArgument);
  EXPECT_CODE(Copy(At(block, 9), block, 10, stream_), kInvalidArgument);
  EXPECT_CODE(Copy2D(block, 9, host.data(), 10, {10, 2}, stream_), kInvalidSize);
  EXPECT_CODE(Copy2D(block, 10, host.data(), 10, {10, 0}, stream_), kInvalidSize);
  EXPECT_CODE(Fill2D(block, SIZE_MAX, {1, 2}, host.data(), 1, stream_), kInvalidSize);
  EXPECT_CODE(Fill(block, 0, host.data(), 1, stream_), kInvalidSize);
  EXPECT_CODE(Fill(block, 10, host.data(), 0, stream_), kInvalidSize);
  EXPECT_CODE(Fill(block, 10, host.data(), 4, stream_), kInvalidSize);
  EXPECT_CODE(Fill(block, 10, host.data(), 20, stream_), kInvalidSize);
  EXPECT_CODE(Fill(block, 10, nullptr, 1, stream_), kInvalidArgument);
  EXPECT_CODE(Prefetch(block, 0, Location::kHost, stream_), kInvalidSize);
  EXPECT_CODE(Prefetch(nullptr, 1, Location::kHost, stream_), kInvalidArgument);
  EXPECT_CODE(Prefetch(block, 1, Location{9}, stream_), kInvalidArgument);
  EXPECT_CODE(Advise(block, 0, Advice::kSetReadMostly), kInvalidSize);
  EXPECT_CODE(Advise(block, 1, Advice{99}), kInvalidArgument);
  EXPECT_OK(FreeAsync(block, stream_));
}

TEST_P(Conformance, HintsAreTakenOrIgnoredAndKeepTheData) {
  for (const Kind kind : Kinds()) {
    void* block = *MakePool(kind).AllocateAsync(kMiB, stream_);
    Write(block, kMiB, 3, stream_);
    for (int advice = 0; advice <= static_cast<int>(Advice::kClearNonCoherent); ++advice) {
      EXPECT_OK(Advise(block, kMiB, static_cast<Advice>(advice)));
    }
    EXPECT_OK(Prefetch(block, kMiB, Location::kDevice, stream_));
    EXPECT_OK(Prefetch(At(block, 100), 100, Location::kHost, stream_));
    EXPECT_EQ(Read(block, kMiB, stream_), Bytes(kMiB, 3));
    EXPECT_OK(FreeAsync(block, stream_));
  }
}

TEST_P(Conformance, RegisteredMemoryIsABlockWithNoPool) {
  struct alignas(64 * kKiB) Page {
    unsigned char bytes[64 * kKiB];
  };
  std::vector<Page> pages(2);
  void* memory = pages.data();
  const Result<void> registered = device_.RegisterHostMemory(memory, sizeof(Page));
  if (registered.code() == ErrorCode::kUnsupported) GTEST_SKIP() << registered.error().message;
  ASSERT_OK(registered);

  const PointerInfo info = QueryPointer(At(memory, 5)).value();
  EXPECT_EQ(info.base, memory);
  EXPECT_EQ(info.kind, Kind::kHost);
  EXPECT_FALSE(info.pool);
  Write(memory, sizeof(Page), 4, stream_);
  EXPECT_OK(stream_.Synchronize());
  EXPECT_EQ(pages[0].bytes[1000], 4);
  EXPECT_CODE(Fill(memory, sizeof(Page) + 1, memory, 1, stream_), kOutOfBounds);
  EXPECT_CODE(Free(memory), kForeignPointer);
  EXPECT_CODE(device_.RegisterHostMemory(memory, 2 * sizeof(Page)), kInvalidArgument);
  EXPECT_CODE(device_.RegisterHostMemory(&pages[1], 0), kInvalidSize);
  EXPECT_OK(device_.UnregisterHostMemory(memory));
  EXPECT_CODE(device_.UnregisterHostMemory(memory), kForeignPointer);
  EXPECT_FALSE(QueryPointer(memory));
}

}  // namespace
}  // namespace usmm::conformance
