// Limits, large blocks and foreign memory on a real card. Only device memory is ever huge.
#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/strings/escaping.h"
#include "tests/hardware/driver.h"

namespace hardware {
namespace {

std::size_t FreeBytes() {
  std::size_t free = 0;
  std::size_t total = 0;
  CU(cuMemGetInfo, &free, &total);
  return free;
}

TEST_P(HardwareTest, LocalMemoryIsWhatABlockCanOptInTo) {
  int opt_in = 0;
  CU(cuDeviceGetAttribute, &opt_in, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 0);
  const usmm::DeviceInfo& info = device().info();
  EXPECT_EQ(info.local_mem_size, opt_in);
  if (info.name.find("H100") != std::string::npos) {
    EXPECT_EQ(info.local_mem_size, 232'448);
  }
}

TEST_P(HardwareTest, OneBlockOfSixtyGibibytes) {
  constexpr std::size_t kBytes = 60 * kGiB;
  if (FreeBytes() < kBytes + kGiB) GTEST_SKIP() << "the card has less than 61 GiB free";
  const usmm::Pool pool = NewPool();
  const usmm::Stream stream = NewStream();
  auto* block = static_cast<char*>(pool.AllocateAsync(kBytes, stream).value());
  for (const std::size_t offset : {std::size_t{0}, kBytes / 2 - 1, kBytes - kMiB}) {
    Set(Native(stream), block + offset, 7, kMiB);
    EXPECT_TRUE(Holds(Native(stream), block + offset, 7, kMiB));
  }
  usmm::FreeAsync(block, stream).value();
}

// At this size the backend maps the memory itself, and registers it.
TEST_P(HardwareTest, ALargePinnedBlockServesKernelsAndCopiesAtItsHostAddress) {
  constexpr std::size_t kBytes = 100 * kMiB + 4096 + 256;
  const usmm::Pool pool = NewPool(usmm::Kind::kHost);
  const usmm::Stream stream = NewStream();
  void* on_device = Scratch(kBytes);
  auto* block = static_cast<unsigned char*>(pool.Allocate(kBytes).value());
  unsigned type = 0;
  CU(cuPointerGetAttribute, &type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, Address(block + kBytes - 1));
  EXPECT_EQ(type, CU_MEMORYTYPE_HOST);

  // A copy to pageable memory would not return before the stream got to it.
  std::memset(block, 7, kBytes);
  Stall stall(Native(stream));
  Copy(Native(stream), on_device, block, kBytes);
  Set(Native(stream), block, 8, kBytes);
  Copy(Native(stream), block + kMiB, on_device, kBytes - kMiB);
  EXPECT_TRUE(stall.holding());
  stall.Release();
  stream.Synchronize().value();
  EXPECT_EQ(std::count(block, block + kMiB, 8), kMiB);
  EXPECT_EQ(block[kMiB], 7);
  EXPECT_EQ(std::memcmp(block + kMiB, block + kMiB + 1, kBytes - kMiB - 1), 0);

  if (RunsKernels()) {
    for (const std::size_t offset : {std::size_t{0}, kBytes / 2, kBytes - 1}) {
      Poke(Native(stream), block + offset);
      stream.Synchronize().value();
      EXPECT_EQ(block[offset], 1) << offset;
    }
  }

  // Memory that went back before this kernel wrote to it would fault the device.
  Delay(Native(stream), block, std::chrono::milliseconds(50));
  usmm::FreeAsync(block, stream).value();
  pool.Trim().value();
  device().Synchronize().value();
  pool.Trim().value();
  EXPECT_EQ(pool.stats().reserved_bytes, 0);
  EXPECT_THROW(CU(cuPointerGetAttribute, &type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, Address(block)),
               std::runtime_error);
}

TEST_P(HardwareTest, ATrimAfterThePeakGivesTheCardBack) {
  const std::size_t total = device().info().global_mem_size;
  if (FreeBytes() < total / 100 * 92) GTEST_SKIP() << "something else is using the card";
  const usmm::Pool pool = NewPool();
  const usmm::Stream stream = NewStream();
  std::vector<void*> blocks;
  void* kept = nullptr;
  for (int percent = 0; percent < 90; ++percent) {
    blocks.push_back(pool.AllocateAsync(total / 100, stream).value());
    if (percent == 45) kept = pool.AllocateAsync(256, stream).value();
  }
  for (void* block : blocks) usmm::FreeAsync(block, stream).value();
  stream.Synchronize().value();

  EXPECT_GE(pool.Trim().value(), total / 100 * 85);
  EXPECT_NO_THROW(Scratch(total / 100 * 85));
  usmm::FreeAsync(kept, stream).value();
}

TEST_P(HardwareTest, AFullCardIsOutOfMemoryAndThePoolGoesOn) {
  const usmm::Pool pool = NewPool();
  Scratch(kMiB);
  const usmm::Result<void*> refused = pool.Allocate(pool.max_alloc_size());
  EXPECT_EQ(refused.code(), usmm::ErrorCode::kOutOfMemory);
  EXPECT_EQ(refused.error().shortage, usmm::Shortage::kDeviceFull);
  usmm::FreeIdle(pool.Allocate(kMiB).value()).value();
}

TEST_P(HardwareTest, AShareableBlockOpensByAClassicHandleInAnotherProcess) {
  usmm::PoolOptions options;
  options.shareable = true;
  const usmm::Pool pool = NewPool(usmm::Kind::kDevice, options);
  void* first = pool.Allocate(4096).value();
  void* block = pool.Allocate(4096).value();
  Set(nullptr, block, 41, 1);
  CU(cuCtxSynchronize);

  // As an MPI library does, knowing nothing of usmm.
  CUdeviceptr base = 0;
  std::size_t size = 0;
  CU(cuMemGetAddressRange, &base, &size, Address(block));
  CUipcMemHandle handle{};
  CU(cuIpcGetMemHandle, &handle, base);

  const std::string hex = absl::BytesToHexString({handle.reserved, sizeof handle.reserved});
  const Child child = RunChild("visit " + hex + " " + std::to_string(Address(block) - base));
  EXPECT_EQ(child.exit_code, 0) << child.output;
  EXPECT_TRUE(Holds(nullptr, block, 42, 1));
  usmm::Free(first).value();
  usmm::Free(block).value();
}

// Fills rows with a pattern, copies them to pageable memory, and checks both
// the rows and the byte after each.
void CheckRows(const usmm::Pool& pool, const usmm::Stream& stream, std::size_t pitch,
               std::size_t height, std::size_t pattern_size) {
  SCOPED_TRACE(testing::Message() << "pitch " << pitch << ", pattern " << pattern_size);
  constexpr std::size_t kWidth = 12;
  constexpr std::array<unsigned char, 4> kPattern = {1, 2, 3, 4};
  constexpr unsigned char kGap = 9;
  void* block = pool.AllocateAsync(pitch * height, stream).value();
  usmm::Fill2D(block, pitch, {kWidth + 1, height}, &kGap, 1, stream).value();
  usmm::Fill2D(block, pitch, {kWidth, height}, kPattern.data(), pattern_size, stream).value();
  std::vector<unsigned char> rows((kWidth + 1) * height);
  usmm::Copy2D(rows.data(), kWidth + 1, block, pitch, {kWidth + 1, height}, stream).value();
  usmm::FreeAsync(block, stream).value();
  stream.Synchronize().value();
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const std::size_t column = i % (kWidth + 1);
    ASSERT_EQ(rows[i], column == kWidth ? kGap : kPattern[column % pattern_size]) << "at " << i;
  }
}

TEST_P(HardwareTest, RowsOfAnyPitchAndKindAreFilledAndCopied) {
  const usmm::Stream stream = NewStream();
  for (const usmm::Kind kind : usmm::kAllKinds) {
    SCOPED_TRACE(usmm::ToString(kind));
    const usmm::Pool pool = NewPool(kind);
    for (const std::size_t pattern_size : {1, 2, 4}) {
      CheckRows(pool, stream, 20, 70'001, pattern_size);
      if (kind != usmm::Kind::kDevice) continue;
      CheckRows(pool, stream, 100 * kMiB + 4, 5, pattern_size);  // Over several pages.
      CheckRows(pool, stream, 2 * kGiB + 4, 2, pattern_size);    // Past the driver's limit.
    }
  }
}

TEST_P(HardwareTest, TheDriverDescribesForeignMemory) {
  constexpr std::size_t kBytes = 4 * kMiB;
  void* pinned = nullptr;
  CU(cuMemHostAlloc, &pinned, kBytes, 0);
  CUdeviceptr managed = 0;
  CU(cuMemAllocManaged, &managed, kBytes, CU_MEM_ATTACH_GLOBAL);
  std::vector<char> registered(kBytes);
  CU(cuMemHostRegister, registered.data(), kBytes, 0);

  const std::array<std::pair<void*, usmm::Kind>, 4> cases = {{
      {Scratch(kBytes), usmm::Kind::kDevice},
      {pinned, usmm::Kind::kHost},
      {reinterpret_cast<void*>(managed), usmm::Kind::kShared},
      {registered.data(), usmm::Kind::kHost},
  }};
  for (const auto& [base, kind] : cases) {
    const auto info = usmm::QueryPointer(static_cast<char*>(base) + 100, device());
    ASSERT_TRUE(info && *info) << usmm::ToString(kind) << ": " << info.error().message;
    EXPECT_EQ((*info)->kind, kind);
    EXPECT_EQ((*info)->base, base);
    EXPECT_EQ((*info)->size, kBytes);
  }
  EXPECT_FALSE(usmm::QueryPointer(&managed, device()).value());
  CU(cuMemHostUnregister, registered.data());
  CU(cuMemFree, managed);
  CU(cuMemFreeHost, pinned);
}

}  // namespace
}  // namespace hardware
