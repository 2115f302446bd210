// Green contexts, foreign contexts and resets, as the backends meet them.
#include <cstdint>
#include <memory>

#include "tests/backends/fixture.h"

namespace usmm::internal {
namespace {

bool HasGreenContexts() {
  return sim::LoadedDriver().cuda() && sim::LoadedDriver().version >= 1204;
}

TEST_F(GpuBackend, HandleZeroIsTheStreamOfTheCurrentGreenContext) {
  if (!HasGreenContexts()) GTEST_SKIP() << "this driver has no green contexts";
  NativeFence fence = streams().CreateFence().value();
  void* block = backend_->Allocate(Kind::kDevice, kMiB).value();
  const StreamIdentity own = streams().Identify(nullptr).value();
  sim::Handle green = sim::CreateGreenContext(1);
  sim::SetCurrentContext(green);
  const auto finishes = [&](NativeStream stream) {
    streams().RecordFence(fence, stream).value();
    return streams().QueryFence(fence).value();
  };

  sim::Gate gate = sim::Stall(nullptr);
  EXPECT_FALSE(finishes(nullptr));
  EXPECT_FALSE(finishes(sim::kLegacyStream));
  EXPECT_TRUE(finishes(streams().own_default()));
  EXPECT_TRUE(finishes(sim::kPerThreadStream));  // A green context has none of its own.
  unsigned char seen = 0;
  backend_->transfers().Set(nullptr, block, 0, 7, 1, {1, 1}).value();
  backend_->transfers().Copy(nullptr, &seen, 0, block, 0, {1, 1}).value();
  EXPECT_EQ(seen, 0);
  gate.Open();
  streams().Synchronize(nullptr).value();
  EXPECT_EQ(seen, 7);

  const StreamIdentity identity = streams().Identify(nullptr).value();
  EXPECT_EQ(own.subcontext, 0);
  EXPECT_NE(identity.subcontext, 0);
  EXPECT_NE(identity.id, own.id);
  EXPECT_EQ(streams().Identify(streams().own_default())->subcontext, 0);
  EXPECT_EQ(streams().Identify(streams().own_default())->id, own.id);
  EXPECT_TRUE(backend_->captures()->MayBeDiverted(nullptr));
  EXPECT_FALSE(backend_->captures()->MayBeDiverted(streams().own_default()));
  EXPECT_EQ(sim::CurrentContext(), green);

  sim::DestroyContext(green);
  green = sim::CreateGreenContext(1);
  sim::SetCurrentContext(green);
  EXPECT_GT(streams().Identify(nullptr)->subcontext, identity.subcontext);
  sim::DestroyContext(green);
  backend_->Free(Kind::kDevice, block, kMiB).value();
  streams().DestroyFence(fence);
}

TEST_F(GpuBackend, AGreenContextsStreamIsOwnedAndItsFenceOutlivesIt) {
  if (!HasGreenContexts()) GTEST_SKIP() << "this driver has no green contexts";
  sim::Handle green = sim::CreateGreenContext(1);
  sim::SetCurrentContext(green);
  NativeStream stream = sim::CreateStream();
  sim::BeginCapture(stream);
  EXPECT_NE(streams().Identify(nullptr)->subcontext, 0);
  EXPECT_TRUE(streams().Owns(stream).value());
  EXPECT_FALSE(Open(0).value()->streams().Owns(stream).value());
  sim::DestroyGraph(sim::EndCapture(stream));

  NativeFence fence = streams().CreateFence().value();
  NativeFence all = streams().CreateFence().value();
  sim::Gate gate = sim::Stall(stream);
  streams().RecordFence(fence, stream).value();
  sim::DestroyStream(stream);
  sim::DestroyContext(green);
  backend_->device_fences()->Record(all).value();
  for (NativeFence each : {fence, all}) EXPECT_FALSE(streams().QueryFence(each).value());
  gate.Open();
  for (NativeFence each : {fence, all}) {
    EXPECT_TRUE(streams().QueryFence(each).value());
    streams().DestroyFence(each);
  }
}

TEST_F(GpuBackend, HandleZeroOfAForeignContextIsRefusedAndOfAnotherDeviceIsOurs) {
  if (!driver_.cuda()) GTEST_SKIP() << "HIP has one context for each device";
  const auto diverted = [&] {
    return backend_->captures() != nullptr && backend_->captures()->MayBeDiverted(nullptr);
  };
  for (sim::Handle context :
       {sim::RetainPrimaryContext(1), sim::RetainPrimaryContext(0), sim::Handle()}) {
    sim::SetCurrentContext(context);
    EXPECT_FALSE(diverted());
    EXPECT_EQ(streams().Identify(nullptr)->subcontext, 0);
  }

  sim::Handle foreign = sim::CreateContext(1);
  sim::SetCurrentContext(foreign);
  NativeStream blocking = sim::CreateStream(/*blocking=*/true);
  sim::BeginCapture(blocking, sim::CaptureMode::kRelaxed);
  EXPECT_EQ(diverted(), backend_->captures() != nullptr);
  EXPECT_EQ(streams().Identify(nullptr).code(), ErrorCode::kWrongDevice);
  EXPECT_TRUE(streams().Identify(streams().own_default()));
  sim::Handle graph = sim::EndCapture(blocking);
  ASSERT_NE(graph, nullptr);
  sim::DestroyGraph(graph);
  EXPECT_TRUE(Open(1, foreign).value()->streams().Identify(nullptr));
  sim::DestroyContext(foreign);
}

TEST_F(GpuBackend, AHitOnCudaMakesOneDriverCall) {
  if (!driver_.cuda() || driver_.version < 1200) GTEST_SKIP() << "this driver has no context ids";
  sim::SetCurrentContext(sim::RetainPrimaryContext(1));
  NativeStream created = streams().Create().value();
  for (NativeStream stream : {created, NativeStream(), streams().own_default()}) {
    const std::uint64_t before = sim::Calls();
    EXPECT_FALSE(backend_->captures()->MayBeDiverted(stream));
    EXPECT_EQ(sim::Calls(), before + 1);
  }
  streams().Destroy(created);
}

// The simulation aborts at a dead handle.
TEST_F(GpuBackend, AfterAResetItWindsDownAndANewOneWorks) {
  for (const bool program_goes_on : {false, true}) {
    sim::Handle context = sim::RetainPrimaryContext(1);
    backend_ = Open(1).value();
    streams().SynchronizeAll().value();
    const sim::Ledger before = sim::Held();
    const std::uint64_t stale_queries = sim::Totals().reset_stream_queries;
    NativeStream stream = streams().Create().value();
    NativeFence fence = streams().CreateFence().value();
    PerKind<void*> blocks{};
    for (const Kind kind : kAllKinds) blocks[kind] = backend_->Allocate(kind, kMiB).value();
    PageMapper* pages = backend_->page_mapper(Kind::kDevice);
    void* address = pages != nullptr ? pages->Reserve(2 * kMiB, 0).value() : nullptr;
    const PageMapper::Page page = pages != nullptr ? pages->Create(2 * kMiB).value() : 0;
    if (pages != nullptr) pages->Map(address, 2 * kMiB, page).value();
    std::unique_ptr<DriverPool> pool;
    if (backend_->driver_pools() != nullptr) pool = backend_->driver_pools()->Create(0).value();
    void* pooled = pool ? pool->Allocate(kMiB, stream).value() : nullptr;
    const sim::Gate gate = sim::Stall(stream);
    streams().RecordFence(fence, stream).value();
    EXPECT_FALSE(backend_->WasReset());

    sim::SetCurrentContext(context);
    sim::ResetDevice(1);
    if (program_goes_on) sim::RetainPrimaryContext(1);

    EXPECT_TRUE(streams().QueryFence(fence).value());
    EXPECT_TRUE(backend_->WasReset());
    if (Captures* captures = backend_->captures()) {
      EXPECT_TRUE(captures->MayBeDiverted(stream));
      EXPECT_TRUE(captures->MayBeDiverted(nullptr));
      EXPECT_FALSE(captures->MayBeCapturing(stream));
      EXPECT_EQ(captures->CaptureId(stream).code(), ErrorCode::kDriverGone);
    }
    for (const ErrorCode code :
         {backend_->Allocate(Kind::kDevice, kMiB).code(), streams().Create().code(),
          streams().Identify(stream).code(), streams().Identify(nullptr).code(),
          streams().Owns(stream).code(), streams().RecordFence(fence, stream).code(),
          streams().WaitForFence(stream, fence).code(), streams().Enqueue(stream, [] {}).code(),
          streams().Synchronize(stream).code(), streams().SynchronizeAll().code(),
          backend_->transfers().Set(stream, blocks.device, 0, 0, 1, {1, 1}).code()}) {
      EXPECT_EQ(code, ErrorCode::kDriverGone);
    }

    for (const Kind kind : kAllKinds) EXPECT_TRUE(backend_->Free(kind, blocks[kind], kMiB));
    if (pages != nullptr) {
      EXPECT_TRUE(pages->Unmap(address, 2 * kMiB));
      pages->Release(page, 2 * kMiB);
      pages->Unreserve(address, 2 * kMiB);
    }
    if (pool) {
      EXPECT_EQ(pool->Allocate(kMiB, stream).code(), ErrorCode::kDriverGone);
      EXPECT_TRUE(pool->Free(pooled, stream));
      EXPECT_TRUE(pool->Trim(0));
      pool = nullptr;
    }
    streams().DestroyFence(fence);
    streams().Destroy(stream);

    const std::unique_ptr<Backend> fresh = Open(1).value();
    EXPECT_TRUE(fresh->Free(Kind::kDevice, fresh->Allocate(Kind::kDevice, kMiB).value(), kMiB));
    EXPECT_FALSE(fresh->WasReset());
    EXPECT_TRUE(backend_->WasReset());
    backend_ = nullptr;
    EXPECT_EQ(sim::ToString(sim::Held()), sim::ToString(before));
    EXPECT_EQ(sim::Totals().reset_stream_queries, stale_queries);
  }
}

TEST_F(GpuBackend, AHitIsDivertedByAResetThatNoOtherCallHasSeen) {
  if (backend_->captures() == nullptr) GTEST_SKIP() << "this driver cannot capture";
  for (const bool on_default : {true, false}) {
    sim::SetCurrentContext(sim::RetainPrimaryContext(1));
    backend_ = Open(1).value();
    NativeStream created = streams().Create().value();
    sim::ResetDevice(1);
    sim::RetainPrimaryContext(1);
    EXPECT_TRUE(backend_->captures()->MayBeDiverted(on_default ? nullptr : created));
    streams().Destroy(created);
  }
}

TEST_F(GpuBackend, AResetSparesOtherDevicesOtherContextsAndUnusedBackends) {
  sim::RetainPrimaryContext(1);
  const std::unique_ptr<Backend> other = Open(0).value();
  sim::Handle context = driver_.cuda() ? sim::CreateContext(1) : nullptr;
  std::unique_ptr<Backend> apart = Open(driver_.cuda() ? 1 : 0, context).value();
  const std::unique_ptr<Backend> given = Open(1, sim::RetainPrimaryContext(1)).value();
  for (Backend* each : {other.get(), apart.get(), given.get()}) ASSERT_TRUE(each->FreeBytes());
  sim::ResetDevice(1);
  EXPECT_TRUE(given->WasReset());
  for (Backend* each : {other.get(), apart.get(), backend_.get()}) {
    EXPECT_FALSE(each->WasReset());
    EXPECT_TRUE(each->FreeBytes());
  }
  apart = nullptr;
  if (context != nullptr) sim::DestroyContext(context);
}

}  // namespace
}  // namespace usmm::internal
