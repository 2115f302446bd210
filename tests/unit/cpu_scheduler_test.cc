#include <gtest/gtest.h>

#include <future>

#include "backends/cpu/scheduler.h"

namespace usmm::internal::cpu {
namespace {

class CpuDeviceFence : public testing::Test {
 protected:
  ~CpuDeviceFence() override {
    scheduler_.Destroy(stream_);
    scheduler_.DestroyFence(fence_);
  }

  // The stream stands still until the promise is set.
  std::promise<void> Stall(NativeStream stream) {
    std::promise<void> go;
    scheduler_.Enqueue(stream, [gate = go.get_future().share()] { gate.wait(); }).value();
    return go;
  }
  bool Finished() { return *scheduler_.QueryFence(fence_); }

  Scheduler& scheduler_ = Scheduler::Get();
  NativeStream stream_ = *scheduler_.Create();
  NativeFence fence_ = *scheduler_.CreateFence();
};

TEST_F(CpuDeviceFence, CoversADestroyedStreamAndNoLaterWork) {
  NativeStream dropped = *scheduler_.Create();
  std::promise<void> earlier = Stall(dropped);
  scheduler_.Destroy(dropped);
  scheduler_.Record(fence_).value();
  std::promise<void> later = Stall(nullptr);
  EXPECT_FALSE(Finished());

  bool finished_first = false;
  scheduler_.WaitForFence(stream_, fence_).value();
  scheduler_.Enqueue(stream_, [&] { finished_first = Finished(); }).value();
  earlier.set_value();
  scheduler_.Synchronize(stream_).value();
  EXPECT_TRUE(finished_first);
  later.set_value();
}

TEST_F(CpuDeviceFence, LeavesOutOnlyTheCallersOwnPieceOfWork) {
  scheduler_.SynchronizeAll().value();
  EXPECT_EQ(scheduler_.CurrentWork(), 0);
  const auto others_finished = [&] {
    return scheduler_.RecordInsideWork(fence_, DeviceFences::Scope::kOtherWork) && Finished();
  };
  const auto work = [&] {
    EXPECT_NE(scheduler_.CurrentWork(), 0);
    EXPECT_FALSE(scheduler_.Record(fence_) && Finished());
    EXPECT_TRUE(others_finished());
    scheduler_.Enqueue(stream_, [] {}).value();
    EXPECT_FALSE(others_finished());
  };
  scheduler_.Enqueue(stream_, work).value();
  scheduler_.Synchronize(stream_).value();
  scheduler_.Synchronize(stream_).value();  // For the work that the first piece queued.
  EXPECT_TRUE(Finished());
}

}  // namespace
}  // namespace usmm::internal::cpu
