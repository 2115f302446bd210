// What the CUDA and HIP backends promise the front end, on whichever simulated driver is loaded.
#include <dlfcn.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>

#include "tests/backends/fixture.h"

namespace usmm::internal {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

TEST_F(GpuBackend, AbilitiesFollowTheDriver) {
  EXPECT_EQ(backend_->captures() != nullptr, driver_.AtLeast(1000, 500));
  EXPECT_EQ(backend_->driver_pools() != nullptr, driver_.AtLeast(1102, 602));
  PageMapper* pages = backend_->page_mapper(Kind::kDevice);
  const bool leaks_pages = driver_.hip() && (driver_.version == 604 || driver_.version == 702);
  ASSERT_EQ(pages != nullptr, driver_.AtLeast(1002, 502) && !leaks_pages);
  EXPECT_EQ(pages != nullptr && pages->recommended(), driver_.cuda() && pages != nullptr);
}

TEST_F(GpuBackend, OpeningAndWaitingRetainNoContext) {
  sim::Configure({.devices = {{}, {}, {}}});  // No other test touches the third.
  const std::uint64_t before = sim::Calls(sim::Call::kRetainContext);
  const std::unique_ptr<Backend> unused = Open(2).value();
  EXPECT_GT(unused->Describe().local_mem_size, 0);
  EXPECT_TRUE(unused->streams().SynchronizeAll());
  EXPECT_FALSE(unused->captures() != nullptr && unused->captures()->MayBeCapturing(nullptr));
  EXPECT_EQ(sim::Calls(sim::Call::kRetainContext), before);
}

TEST_F(GpuBackend, ClosingLeavesThePrimaryContextAlive) {
  void* block = backend_->Allocate(Kind::kDevice, kMiB).value();
  backend_ = nullptr;
  EXPECT_TRUE(Open(1).value()->Free(Kind::kDevice, block, kMiB));
}

TEST_F(GpuBackend, AnotherDevicesContextAndStreamAreToldApart) {
  sim::Handle context = sim::RetainPrimaryContext(0);
  EXPECT_EQ(Open(1, context).code(), ErrorCode::kWrongDevice);
  const std::unique_ptr<Backend> other = Open(0, context).value();
  NativeStream stream = other->streams().Create().value();
  EXPECT_TRUE(other->streams().Owns(stream).value());
  EXPECT_EQ(streams().Owns(stream).value(), !driver_.AtLeast(902, 500));
  other->streams().Destroy(stream);
}

TEST_F(GpuBackend, EveryErrorHasItsCodeAndAName) {
  sim::Fail(sim::Call::kAllocate, {.status = sim::Status::kOutOfMemory});
  const Error full = backend_->Allocate(Kind::kDevice, kMiB).error();
  EXPECT_EQ(full.code, ErrorCode::kOutOfMemory);
  EXPECT_EQ(full.driver_name, driver_.cuda() ? "CUDA_ERROR_OUT_OF_MEMORY" : "hipErrorOutOfMemory");

  sim::Fail(sim::Call::kAllocate, {.status = static_cast<sim::Status>(987)});
  const Error unknown = backend_->Allocate(Kind::kDevice, kMiB).error();
  EXPECT_EQ(unknown.code, ErrorCode::kDriver);
  EXPECT_EQ(unknown.driver_code, 987);
  EXPECT_NE(unknown.driver_name, "");
  EXPECT_THAT(unknown.message, AllOf(HasSubstr(unknown.driver_name), HasSubstr("987")));
}

TEST_F(GpuBackend, OnlyCudaFrom12Point2GetsAPoolsCap) {
  EXPECT_EQ(backend_->CheckDriverCap().ok(), driver_.AtLeast(1202, 0));
  if (backend_->driver_pools() == nullptr) GTEST_SKIP() << "this driver has no pools";
  EXPECT_TRUE(backend_->driver_pools()->Create(0));
  const auto pool = backend_->driver_pools()->Create(64 * kMiB);
  if (driver_.AtLeast(1202, 0)) {
    EXPECT_EQ(sim::PoolMaxSize(pool.value()->native()), driver_.cuda() ? 64 * kMiB : 0);
  } else {
    EXPECT_EQ(pool.code(), ErrorCode::kUnsupported);
    EXPECT_THAT(pool.error().message, AllOf(HasSubstr("12.2"), HasSubstr("arena")));
  }
}

TEST_F(GpuBackend, AFailedMapLeavesNothingBehind) {
  PageMapper* pages = backend_->page_mapper(Kind::kDevice);
  if (pages == nullptr) GTEST_SKIP() << "this driver maps no pages";
  void* address = pages->Reserve(2 * kMiB, 1024 * kMiB).value();
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(address) % (1024 * kMiB), 0);
  const sim::Ledger before = sim::Held();
  sim::Fail(sim::Call::kCreatePage);
  EXPECT_EQ(pages->Create(2 * kMiB).code(), ErrorCode::kDriver);
  const PageMapper::Page page = pages->Create(2 * kMiB).value();
  for (const sim::Call call : {sim::Call::kMap, sim::Call::kSetAccess}) {
    sim::Fail(call);
    EXPECT_EQ(pages->Map(address, 2 * kMiB, page).code(), ErrorCode::kDriver);
    EXPECT_FALSE(sim::CanReach(1, address));
  }
  pages->Release(page, 2 * kMiB);
  EXPECT_EQ(sim::Held(), before);
  pages->Unreserve(address, 2 * kMiB);
  EXPECT_EQ(sim::Held().reserved_address_bytes, 0);
}

TEST_F(GpuBackend, ThePerThreadHandleHasAnIdForEachThread) {
  const StreamIdentity mine = streams().Identify(sim::kPerThreadStream).value();
  StreamIdentity theirs;
  std::jthread([&] { theirs = streams().Identify(sim::kPerThreadStream).value(); }).join();
  EXPECT_EQ(mine.role, StreamIdentity::Role::kPerThread);
  ASSERT_EQ(mine.id.has_value(), driver_.AtLeast(1200, 701));
  EXPECT_EQ(mine.id != theirs.id, mine.id.has_value());
  EXPECT_EQ(streams().Identify(sim::kLegacyStream)->id, streams().Identify(nullptr)->id);
}

TEST_F(GpuBackend, NoCallBreaksACaptureAndCapturedWorkRunsAtEachLaunch) {
  if (backend_->captures() == nullptr) GTEST_SKIP() << "this driver cannot capture";
  NativeStream stream = streams().Create().value();
  NativeFence fence = streams().CreateFence().value();
  streams().RecordFence(fence, stream).value();
  const auto runs = std::make_shared<std::atomic<int>>();

  sim::BeginCapture(stream);
  EXPECT_TRUE(backend_->captures()->MayBeCapturing(stream));
  EXPECT_TRUE(backend_->captures()->CaptureId(stream).value());
  EXPECT_FALSE(streams().Identify(stream)->id);
  EXPECT_TRUE(streams().QueryFence(fence));
  void* shared = backend_->Allocate(Kind::kShared, kMiB).value();
  EXPECT_TRUE(backend_->transfers().Prefetch(stream, shared, kMiB, Location::kDevice));
  EXPECT_EQ(streams().Enqueue(stream, [runs] { ++*runs; }).error().message, "");
  sim::Handle graph = sim::EndCapture(stream);
  ASSERT_NE(graph, nullptr);

  sim::Handle executable = sim::Instantiate(graph);
  sim::DestroyGraph(graph);
  for (int launch = 0; launch < 3; ++launch) sim::Launch(executable, stream);
  streams().Synchronize(stream).value();
  EXPECT_EQ(*runs, 3);
  sim::DestroyGraph(executable);
  streams().SynchronizeAll().value();
  EXPECT_EQ(runs.use_count(), TellsWhenGraphsDie() ? 1 : 2);

  backend_->Free(Kind::kShared, shared, kMiB).value();
  streams().DestroyFence(fence);
  streams().Destroy(stream);
}

TEST_F(GpuBackend, ADeviceFenceCoversADestroyedStreamAndBreaksACapture) {
  DeviceFences* fences = backend_->device_fences();
  ASSERT_EQ(fences != nullptr, driver_.cuda() && driver_.version >= 1205);
  if (fences == nullptr) return;
  NativeFence fence = streams().CreateFence().value();
  NativeStream stream = streams().Create().value();
  sim::Gate gate = sim::Stall(stream);
  streams().Destroy(stream);
  fences->Record(fence).value();
  stream = streams().Create().value();
  sim::Gate later = sim::Stall(stream);
  EXPECT_FALSE(streams().QueryFence(fence).value());
  gate.Open();
  EXPECT_TRUE(streams().QueryFence(fence).value());
  later.Open();

  sim::BeginCapture(stream, sim::CaptureMode::kRelaxed);
  EXPECT_EQ(fences->Record(fence).error().driver_code, 900);
  EXPECT_EQ(sim::EndCapture(stream), nullptr);
  streams().DestroyFence(fence);
  streams().Destroy(stream);
}

TEST_F(GpuBackend, AfterAKernelsFaultCallsGiveItsErrorAndWorkIsDropped) {
  NativeFence fence = streams().CreateFence().value();
  NativeStream stream = streams().Create().value();
  const auto runs = std::make_shared<std::atomic<int>>();
  sim::Gate gate = sim::Stall(stream);
  sim::FaultKernel(stream);
  streams().Enqueue(stream, [runs] { ++*runs; }).value();
  streams().RecordFence(fence, stream).value();
  gate.Open();
  EXPECT_EQ(streams().QueryFence(fence).error().driver_code, 700);
  EXPECT_EQ(streams().SynchronizeAll().error().driver_code, 700);
  EXPECT_EQ(backend_->Allocate(Kind::kDevice, kMiB).error().driver_code, 700);
  EXPECT_FALSE(backend_->WasReset());
  sim::ClearKernelFault(1);
  EXPECT_EQ(*runs, 0);
  EXPECT_EQ(runs.use_count(), 1);
  streams().DestroyFence(fence);
  streams().Destroy(stream);
}

TEST_F(GpuBackend, RowsOfAnyPitchAreSetAndCopied) {
  constexpr Extent2D kExtent = {8, 5};
  for (const std::size_t pitch : {std::size_t{8}, std::size_t{20}, 4096 * kMiB + 4}) {
    void* block = backend_->Allocate(Kind::kDevice, pitch * kExtent.height).value();
    for (const std::size_t value_size : {1, 2, 4}) {
      std::array<unsigned char, kExtent.width * kExtent.height> rows{};
      Transfers& transfers = backend_->transfers();
      transfers.Set(nullptr, block, pitch, 0x04030201, value_size, kExtent).value();
      transfers.Copy(nullptr, rows.data(), kExtent.width, block, pitch, kExtent).value();
      streams().Synchronize(nullptr).value();
      for (std::size_t i = 0; i < rows.size(); ++i) ASSERT_EQ(rows[i], 1 + i % value_size) << pitch;
    }
    backend_->Free(Kind::kDevice, block, pitch * kExtent.height).value();
  }
}

TEST_F(GpuBackend, ForeignMemoryHasTheSameKindOnEveryVersion) {
  ForeignMemory& foreign = *backend_->foreign_memory();
  for (const Kind kind : kAllKinds) {
    void* base = backend_->Allocate(kind, kMiB).value();
    const auto found = foreign.Query(static_cast<char*>(base) + 100).value();
    ASSERT_TRUE(found);
    EXPECT_EQ(found->kind, kind);
    EXPECT_EQ(found->base, base);
    EXPECT_EQ(found->size, kMiB);
    backend_->Free(kind, base, kMiB).value();
  }
  EXPECT_FALSE(foreign.Query(this).value());
}

TEST_F(GpuBackend, PeerAccessCanBeSetTwice) {
  const std::unique_ptr<Backend> peer = Open(0).value();
  void* block = backend_->Allocate(Kind::kDevice, kMiB).value();
  EXPECT_TRUE(peer->peers()->CanAccess(*backend_).value());
  for (const bool allowed : {true, true, false, false}) {
    EXPECT_TRUE(peer->peers()->SetAccess(*backend_, allowed));
    EXPECT_EQ(sim::CanReach(0, block), allowed);
  }
  backend_->Free(Kind::kDevice, block, kMiB).value();
}

TEST(InstalledHip, SaysWhyItHasNoDevice) {
  const Result<int> count = kHipBackend.count_devices();
  if (count) GTEST_SKIP() << "this machine has a HIP device";
  if (dlopen("libamdhip64.so", RTLD_NOW) == nullptr) GTEST_SKIP() << "HIP is not installed";
  EXPECT_EQ(count.code(), ErrorCode::kUnavailable);
  EXPECT_THAT(count.error().message, HasSubstr("hipErrorNoDevice"));
}

}  // namespace
}  // namespace usmm::internal
