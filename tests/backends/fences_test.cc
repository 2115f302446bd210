// Fences and streams are safe to use at any time, though ROCm's events and streams are not.
#include <dlfcn.h>

#include <array>
#include <cstdint>
#include <memory>

#include "tests/backends/fixture.h"

namespace usmm::internal {
namespace {

TEST_F(GpuBackend, AFenceOutlivesItsStream) {
  sim::SetCurrentContext(sim::RetainPrimaryContext(1));
  NativeStream stream = sim::CreateStream();
  NativeFence fence = streams().CreateFence().value();
  sim::Gate gate = sim::Stall(stream);
  streams().RecordFence(fence, stream).value();
  sim::DestroyStream(stream);
  EXPECT_FALSE(streams().QueryFence(fence).value());
  streams().WaitForFence(nullptr, fence).value();
  EXPECT_FALSE(sim::IsIdle(nullptr));
  gate.Open();
  EXPECT_TRUE(streams().QueryFence(fence).value());
  streams().DestroyFence(fence);
}

TEST_F(GpuBackend, AFenceCanBeUsedWhileItsStreamCaptures) {
  NativeStream stream = streams().Create().value();
  NativeStream other = streams().Create().value();
  NativeFence fence = streams().CreateFence().value();
  sim::Gate gate = sim::Stall(stream);
  streams().RecordFence(fence, stream).value();
  sim::BeginCapture(stream, sim::CaptureMode::kRelaxed);
  EXPECT_FALSE(streams().QueryFence(fence).value());
  EXPECT_TRUE(streams().WaitForFence(other, fence));
  EXPECT_FALSE(sim::IsIdle(other));
  sim::Handle graph = sim::EndCapture(stream);
  ASSERT_NE(graph, nullptr);
  sim::DestroyGraph(graph);
  gate.Open();
  streams().DestroyFence(fence);
  for (NativeStream each : {stream, other}) streams().Destroy(each);
}

TEST_F(GpuBackend, AFenceWaitsForItsOwnStreamOnly) {
  NativeStream stalled = streams().Create().value();
  NativeFence behind = streams().CreateFence().value();
  NativeFence fence = streams().CreateFence().value();
  sim::Gate gate = sim::Stall(stalled);
  streams().RecordFence(behind, stalled).value();
  std::array<NativeStream, 50> others{};
  for (NativeStream& other : others) other = streams().Create().value();
  const std::size_t before = sim::Held().streams;
  for (NativeStream other : others) {
    streams().RecordFence(fence, other).value();
    EXPECT_TRUE(streams().QueryFence(fence).value());
  }
  EXPECT_FALSE(streams().QueryFence(behind).value());
  EXPECT_LE(sim::Held().streams, before + 1);
  gate.Open();
  for (NativeStream other : others) streams().Destroy(other);
  for (NativeFence each : {behind, fence}) streams().DestroyFence(each);
  streams().Destroy(stalled);
}

TEST_F(GpuBackend, AFenceCreatesNoContextUntilItCoversWork) {
  if (!driver_.cuda()) GTEST_SKIP() << "HIP's contexts always exist";
  sim::Configure({.devices = {{}, {}, {}, {}}});  // No other test touches the fourth.
  const std::unique_ptr<Backend> unused = Open(3).value();
  const std::uint64_t before = sim::ContextsEverCreated(3);
  NativeFence fence = unused->streams().CreateFence().value();
  if (DeviceFences* fences = unused->device_fences()) {
    fences->Record(fence).value();
  }
  EXPECT_TRUE(unused->streams().QueryFence(fence).value());
  EXPECT_TRUE(streams().WaitForFence(nullptr, fence));
  EXPECT_EQ(sim::ContextsEverCreated(3), before);

  sim::SetCurrentContext(sim::RetainPrimaryContext(3));
  sim::Gate gate = sim::Stall(nullptr);
  if (DeviceFences* fences = unused->device_fences()) {
    fences->Record(fence).value();
  } else {
    unused->streams().RecordFence(fence, nullptr).value();
  }
  EXPECT_FALSE(unused->streams().QueryFence(fence).value());
  gate.Open();
  EXPECT_TRUE(unused->streams().QueryFence(fence).value());
  unused->streams().DestroyFence(fence);
  EXPECT_EQ(sim::Held(3).events, 0);
}

TEST_F(GpuBackend, AStreamForkedIntoACaptureFollowsItAndAddsNothing) {
  Captures* captures = backend_->captures();
  if (captures == nullptr) GTEST_SKIP() << "this driver cannot capture";
  NativeStream stream = streams().Create().value();
  NativeStream forked = streams().Create().value();
  NativeFence fence = streams().CreateFence().value();
  sim::BeginCapture(stream);
  streams().RecordFence(fence, stream).value();
  streams().WaitForFence(forked, fence).value();
  streams().DestroyFence(fence);
  EXPECT_TRUE(captures->MayBeCapturing(forked));
  sim::Handle graph = sim::EndCapture(stream);
  ASSERT_NE(graph, nullptr);
  EXPECT_EQ(sim::NodeCount(graph), 0);
  EXPECT_FALSE(captures->MayBeCapturing(forked));
  sim::DestroyGraph(graph);
  for (NativeStream each : {stream, forked}) streams().Destroy(each);
}

TEST_F(GpuBackend, NeitherDestroyingABusyStreamNorClosingWaits) {
  const std::size_t before = sim::Held().streams;
  NativeStream stream = streams().Create().value();
  NativeFence fence = streams().CreateFence().value();
  sim::Gate gate = sim::Stall(stream);
  streams().RecordFence(fence, stream).value();
  streams().DestroyFence(fence);
  streams().Destroy(stream);
  backend_ = nullptr;
  gate.Open();
  Open(1).value()->streams().SynchronizeAll().value();
  EXPECT_EQ(sim::Held().streams, before);
}

TEST_F(GpuBackend, TheApplicationsPendingHipErrorStaysAndOursGoes) {
  if (driver_.cuda() || driver_.version < 700) GTEST_SKIP() << "any call replaces the last error";
  const auto hip = [](const char* name, auto... args) {
    return reinterpret_cast<int (*)(decltype(args)...)>(dlsym(RTLD_DEFAULT, name))(args...);
  };
  ASSERT_NE(dlopen("libamdhip64.so.7", RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL), nullptr);
  NativeFence fence = streams().CreateFence().value();
  NativeStream stream = streams().Create().value();
  sim::Gate gate = sim::Stall(stream);
  streams().RecordFence(fence, stream).value();

  ASSERT_EQ(hip("hipSetDevice", 99), 101);
  EXPECT_FALSE(streams().QueryFence(fence).value());
  streams().Destroy(stream);
  EXPECT_EQ(hip("hipGetLastError"), 101);

  EXPECT_FALSE(backend_->Allocate(Kind::kDevice, SIZE_MAX / 2));
  EXPECT_EQ(hip("hipGetLastError"), 0);

  // The runtime has replaced its code by ours, but the application still learns of a failure.
  ASSERT_EQ(hip("hipSetDevice", 99), 101);
  EXPECT_FALSE(backend_->Allocate(Kind::kDevice, SIZE_MAX / 2));
  EXPECT_NE(hip("hipGetLastError"), 0);
  gate.Open();
  streams().DestroyFence(fence);
}

TEST_F(GpuBackend, SaysWhetherAWaitBreaksAnotherDevicesCapture) {
  if (backend_->captures() == nullptr) GTEST_SKIP() << "this driver cannot capture";
  sim::RetainPrimaryContext(1);
  sim::SetCurrentContext(sim::RetainPrimaryContext(0));
  NativeStream stream = sim::CreateStream();
  sim::BeginCapture(stream);
  const bool broken = !streams().SynchronizeAll();
  if (sim::Handle graph = sim::EndCapture(stream)) sim::DestroyGraph(graph);
  sim::DestroyStream(stream);
  EXPECT_EQ(broken, driver_.hip() && driver_.version >= 602);
  EXPECT_EQ(backend_->captures()->waits_break_all_captures(), driver_.hip());
}

}  // namespace
}  // namespace usmm::internal
