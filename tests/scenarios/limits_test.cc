// Requests at and beyond a device's limits, and devices that misreport them.
#include <algorithm>
#include <utility>

#include "tests/scenarios/scenario.h"

namespace usmm::scenarios {
namespace {

SCENARIO_SUITE(Limits, true);
SCENARIO_SUITE(DeviceLimits, v.on_device());
using Sizes = Simulated;

TEST_P(Limits, HugeSizesAreInvalidBeforeAnyAllocationAndChangeNothing) {
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  const std::uint64_t calls = sim::Calls();
  for (const std::size_t bytes : {SIZE_MAX, SIZE_MAX - 255, std::size_t{1} << 63}) {
    for (const std::size_t alignment : {std::size_t{0}, 2 * kMiB}) {
      for (const Result<void*>& refused :
           {pool.Allocate(bytes, alignment), pool.AllocateAsync(bytes, stream, alignment)}) {
        EXPECT_EQ(refused.code(), ErrorCode::kInvalidSize);
        EXPECT_EQ(refused.error().requested_bytes, bytes);
        EXPECT_EQ(refused.error().limit_bytes, pool.max_alloc_size());
      }
    }
  }
  EXPECT_EQ(sim::Calls(), calls);
  EXPECT_EQ(pool.stats().allocations + pool.stats().peak_reserved_bytes, 0);
}

TEST_P(Limits, OddAlignmentsAreInvalid) {
  const Pool pool = NewPool();
  for (const std::size_t alignment : {std::size_t{3}, std::size_t{24}, std::size_t{96}, SIZE_MAX}) {
    EXPECT_EQ(pool.Allocate(64, alignment).code(), ErrorCode::kInvalidAlignment);
    EXPECT_EQ(pool.AllocateAsync(64, NewStream(), alignment).code(), ErrorCode::kInvalidAlignment);
  }
}

// The simulated driver refuses to free anything but its own base, which the ledger would show.
TEST_P(Limits, LargeAlignmentsHoldOnADriverThatAlignsTo256) {
  config.least_alignment = true;
  const Pool pool = NewPool();
  const Stream stream = NewStream();
  std::vector<std::pair<char*, std::size_t>> blocks;
  for (const std::size_t alignment : {4 * kKiB, 64 * kKiB, 2 * kMiB}) {
    for (const std::size_t bytes : {std::size_t{1}, 4 * kKiB + 1, 2 * kMiB - 1, 64 * kMiB + 3}) {
      for (void* block :
           {*pool.Allocate(bytes, alignment), *pool.AllocateAsync(bytes, stream, alignment)}) {
        EXPECT_EQ(Address(block) % alignment, 0);
        sim::Write(stream.native(), block, bytes);
        blocks.emplace_back(static_cast<char*>(block), bytes);
      }
    }
  }
  std::ranges::sort(blocks);
  for (std::size_t i = 1; i < blocks.size(); ++i) {
    EXPECT_LE(Address(blocks[i - 1].first) + blocks[i - 1].second, Address(blocks[i].first));
  }
  for (const auto& [block, bytes] : blocks) FreeAsync(block, stream).value();
}

TEST_P(Limits, NothingStopsAt32Bits) {
  for (const std::size_t total : {16 * kGiB, 32 * kGiB, 64 * kGiB, 80 * kGiB}) {
    config.devices[0].total_bytes = total;
    {
      const Pool pool = NewPool();
      const Stream stream = NewStream();
      EXPECT_EQ(device().info().global_mem_size, total);
      EXPECT_EQ(device().info().max_alloc_size.device, total);
      for (const std::size_t bytes : {kGiB + 1, 4 * kGiB + 1, total / 4 * 3}) {
        auto* block = static_cast<char*>(*pool.AllocateAsync(bytes, stream));
        sim::Write(stream.native(), block, bytes);
        sim::Set(stream.native(), block + bytes - 1, 7, 1);
        EXPECT_EQ(Peek(block + bytes - 1, stream.native()), 7);
        EXPECT_EQ(QueryPointer(block + bytes - 1).value().size, bytes);
        FreeAsync(block, stream).value();
      }
    }
    CloseAndCheck();
  }
}

TEST_P(DeviceLimits, ADriverThatRefusesWhatItReportsIsNamed) {
  config.devices[0].total_bytes = 30 * kGiB;
  config.devices[0].granted_bytes = 19 * kGiB;
  const Pool pool = NewPool();
  const Result<void*> refused = pool.Allocate(25 * kGiB);
  EXPECT_EQ(refused.code(), ErrorCode::kOutOfMemory);
  EXPECT_EQ(refused.error().shortage, Shortage::kDeviceFull);
  EXPECT_EQ(refused.error().driver_code, 2);
  EXPECT_EQ(refused.error().driver_name,
            sim::LoadedDriver().cuda() ? "CUDA_ERROR_OUT_OF_MEMORY" : "hipErrorOutOfMemory");
  EXPECT_TRUE(Contains(refused.error().message, refused.error().driver_name));
  EXPECT_EQ(HeldBytes(), 0) << "a refused call changes nothing";
  Free(*pool.Allocate(18 * kGiB)).value();
}

TEST_P(DeviceLimits, ReportedFreeMemoryIsNoLimit) {
  config.devices[0].total_bytes = 40 * kGiB;
  config.devices[0].reported_free_bytes = kGiB;
  EXPECT_EQ(device().QueryMemory()->free_bytes, kGiB);
  Free(*NewPool().Allocate(20 * kGiB)).value();
}

TEST_P(Limits, OnlyHostMemoryExceedsASmallDevice) {
  config.devices[0].total_bytes = 8 * kGiB;
  options.host_memory_size = 64 * kGiB;
  const Result<void*> block = NewPool().Allocate(16 * kGiB);
  EXPECT_EQ(block.code(), variant().kind == Kind::kHost ? ErrorCode::kOk : ErrorCode::kInvalidSize);
  if (block) Free(*block).value();
}

TEST_P(Limits, OversubscriptionRaisesTheSharedLimitOnly) {
  config.devices[0].total_bytes = 8 * kGiB;
  options.host_memory_size = 64 * kGiB;
  options.oversubscribe_shared = true;
  const Pool pool = NewPool();
  EXPECT_EQ(pool.max_alloc_size(), variant().on_device() ? 8 * kGiB : 64 * kGiB);
  const Result<void*> block = pool.Allocate(16 * kGiB);
  EXPECT_EQ(block.code(), variant().on_device() ? ErrorCode::kInvalidSize : ErrorCode::kOk);
  if (block) Free(*block).value();
}

TEST_F(Sizes, ASharedPoolAsAWholeStaysWithinTheDevice) {
  config.devices[0].total_bytes = 8 * kGiB;
  for (const Strategy strategy : {Strategy::kArena, Strategy::kDriver}) {
    PoolOptions pool_options;
    pool_options.strategy = strategy;
    const Pool pool = *device().CreatePool(Kind::kShared, pool_options);
    void* first = *pool.Allocate(5 * kGiB);
    EXPECT_EQ(pool.Allocate(5 * kGiB).code(), ErrorCode::kOutOfMemory);
    FreeIdle(first).value();
  }
}

TEST_F(Sizes, OversubscriptionIsAnErrorWhereTheDeviceLacksIt) {
  config.devices[0].oversubscription = false;
  EXPECT_FALSE(device().info().abilities.oversubscription);
  options.oversubscribe_shared = true;
  EXPECT_EQ(Device::Open(DeviceId(0), options).code(), ErrorCode::kUnsupported);
}

TEST_F(Sizes, ADeviceWithoutManagedMemorySaysSo) {
  config.devices[0].managed_memory = false;
  EXPECT_EQ(device().info().max_alloc_size.shared, 0);
  EXPECT_EQ(device().pool(Kind::kShared).Allocate(1).code(), ErrorCode::kUnsupportedKind);
}

TEST_F(Sizes, LocalMemoryIsWhatABlockCanOptInTo) {
  const std::size_t bytes = sim::LoadedDriver().cuda() ? 232448 : 65536;
  EXPECT_EQ(device().info().local_mem_size, bytes);
  EXPECT_EQ(device().CheckLocalMemory(bytes).code(), ErrorCode::kOk);
  EXPECT_EQ(device().CheckLocalMemory(bytes + 1).code(), ErrorCode::kOutOfLocalMemory);
}

}  // namespace
}  // namespace usmm::scenarios
