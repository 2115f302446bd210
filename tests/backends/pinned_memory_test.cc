// Large pinned allocations, which the CUDA backend maps itself and registers.
#include <gmock/gmock.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <future>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "backends/common/processors.h"
#include "tests/backends/fixture.h"

namespace usmm::internal {
namespace {

constexpr std::size_t kLarge = 32 * kMiB;

// The bytes of the range that are in memory, or -1 if it is not mapped.
std::ptrdiff_t ResidentBytes(void* base, std::size_t bytes) {
  const std::size_t page = getpagesize();
  std::vector<unsigned char> pages((bytes + page - 1) / page);
  if (mincore(base, bytes, pages.data()) != 0) return -1;
  const auto resident = std::ranges::count_if(pages, [](unsigned char each) { return each & 1; });
  return resident * getpagesize();
}

class PinnedMemory : public GpuBackend {
 protected:
  void SetUp() override {
    if (!driver_.cuda()) GTEST_SKIP() << "HIP keeps to the runtime's own call";
    Reopen({});
  }

  void Reopen(sim::Config config) {
    backend_ = nullptr;
    config.devices.assign(2, {.host_pointers_for_registered_memory = true});
    sim::Configure(config);
    backend_ = Open(1).value();
    before_ = sim::Held();
  }

  Result<void*> Pin(std::size_t bytes) { return backend_->Allocate(Kind::kHost, bytes); }
  Result<void> Unpin(void* base, std::size_t bytes) {
    return backend_->Free(Kind::kHost, base, bytes);
  }
  std::size_t Pinned() const { return sim::Held().pinned_bytes - before_.pinned_bytes; }
  std::size_t Registered() const { return sim::Held().foreign_ranges - before_.foreign_ranges; }

  sim::Ledger before_;
};

TEST_F(GpuBackend, LargePinnedMemoryIsTheDriversOwnIfRegisteredMemoryHasAnotherAddress) {
  const std::uint64_t registrations = sim::Calls(sim::Call::kRegister);
  void* base = backend_->Allocate(Kind::kHost, kLarge).value();
  EXPECT_EQ(sim::Calls(sim::Call::kRegister), registrations);
  backend_->Free(Kind::kHost, base, kLarge).value();
}

TEST_F(PinnedMemory, OnlyLargeAllocationsAreRegisteredAndAtTheirExactSize) {
  void* small = Pin(kLarge - 1).value();
  EXPECT_EQ(Registered(), 0);
  Unpin(small, kLarge - 1).value();

  const std::size_t bytes = kLarge + 256;
  void* base = Pin(bytes).value();
  EXPECT_EQ(Registered(), 1);
  EXPECT_EQ(Pinned(), bytes);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(base) % (2 * kMiB), 0);
  EXPECT_EQ(ResidentBytes(base, bytes), kLarge + getpagesize());
  EXPECT_TRUE(sim::CanReach(1, base));
  Unpin(base, bytes).value();
  EXPECT_EQ(ResidentBytes(static_cast<char*>(base) + kLarge, 1), -1);
  EXPECT_EQ(Pinned(), 0);
}

TEST_F(PinnedMemory, AFreeWaitsForQueuedWork) {
  NativeStream stream = streams().Create().value();
  void* base = Pin(kLarge).value();
  sim::SetCurrentContext(sim::RetainPrimaryContext(1));
  sim::Gate gate = sim::Stall(stream);
  sim::Set(stream, base, 7, kLarge);
  auto freed = std::async(std::launch::async, [&] { return Unpin(base, kLarge); });
  EXPECT_EQ(freed.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
  gate.Open();
  EXPECT_TRUE(freed.get());
  EXPECT_EQ(Pinned(), 0);
  streams().Destroy(stream);
  sim::ReleasePrimaryContext(1);
}

TEST_F(PinnedMemory, AFreeThatFailsLeavesTheMemoryForAnotherTry) {
  void* base = Pin(kLarge).value();
  for (const sim::Call call : {sim::Call::kSynchronizeContext, sim::Call::kUnregister}) {
    sim::Fail(call);
    EXPECT_EQ(Unpin(base, kLarge).code(), ErrorCode::kDriver);
    EXPECT_EQ(ResidentBytes(base, kLarge), kLarge);
    EXPECT_EQ(Registered(), 1);
  }
  Unpin(base, kLarge).value();
  EXPECT_EQ(Pinned(), 0);
}

TEST_F(PinnedMemory, TheDriversLimitIsOutOfMemoryWithNoSecondAttempt) {
  Reopen({.max_pinned_bytes = sim::Held().pinned_bytes + kLarge + kMiB});
  void* base = Pin(kLarge).value();
  const std::uint64_t allocations = sim::Calls(sim::Call::kAllocate);
  EXPECT_EQ(Pin(kLarge).code(), ErrorCode::kOutOfMemory);
  EXPECT_EQ(sim::Calls(sim::Call::kAllocate), allocations);
  Unpin(base, kLarge).value();
  Unpin(Pin(kLarge).value(), kLarge).value();
}

TEST_F(PinnedMemory, MoreThanTheHostHasIsRefusedUntouched) {
  // Too large to map as well, so that a broken check cannot exhaust the machine.
  for (const std::size_t bytes : {std::size_t{1} << 60, SIZE_MAX}) {
    const Result<void*> refused = Pin(bytes);
    EXPECT_EQ(refused.code(), ErrorCode::kOutOfMemory);
    EXPECT_THAT(refused.error().message, testing::HasSubstr("the host has"));
  }
}

TEST_F(PinnedMemory, AnyOtherRefusalFallsBackToTheDriverAndOnlyNotSupportedIsRemembered) {
  for (const sim::Status status : {sim::Status::kInvalidValue, sim::Status::kNotSupported}) {
    sim::Fail(sim::Call::kRegister, {.status = status});
    void* first = Pin(kLarge).value();
    EXPECT_EQ(Registered(), 0);
    void* second = Pin(kLarge).value();
    EXPECT_EQ(Registered(), status == sim::Status::kNotSupported ? 0 : 1);
    EXPECT_EQ(Pinned(), 2 * kLarge);
    for (void* base : {first, second}) Unpin(base, kLarge).value();
    EXPECT_EQ(Pinned(), 0);
  }
}

TEST_F(PinnedMemory, PinningLeavesACaptureValid) {
  if (driver_.version < 1001) GTEST_SKIP() << "this driver has no capture modes";
  NativeStream stream = streams().Create().value();
  sim::BeginCapture(stream);
  void* base = Pin(kLarge).value();
  sim::Handle graph = sim::EndCapture(stream);
  ASSERT_NE(graph, nullptr);
  EXPECT_EQ(Registered(), 1);
  sim::DestroyGraph(graph);
  Unpin(base, kLarge).value();
  streams().Destroy(stream);
}

TEST_F(PinnedMemory, AfterAResetAFreeGivesBackTheMemoryAndKeepsTheAddresses) {
  void* base = Pin(kLarge).value();
  sim::ResetDevice(1);
  EXPECT_EQ(Pin(kLarge).code(), ErrorCode::kDriverGone);
  const std::uint64_t calls = sim::Calls(sim::Call::kUnregister);
  Unpin(base, kLarge).value();
  EXPECT_EQ(sim::Calls(sim::Call::kUnregister), calls);
  EXPECT_EQ(ResidentBytes(base, kLarge), 0);
}

TEST_F(PinnedMemory, AForkedChildDoesNotInheritIt) {
  void* base = Pin(kLarge).value();
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  unsigned char resident = 0;
  if (child == 0) _exit(mincore(base, 1, &resident) == 0 ? 1 : 0);
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  Unpin(base, kLarge).value();
}

TEST_F(PinnedMemory, WithNoThreadToBeHadTheCallerDoesItAllAndKeepsItsSignals) {
  // No thread can have a stack as large as this.
  pthread_attr_t usual;
  pthread_attr_t impossible;
  ASSERT_EQ(pthread_getattr_default_np(&usual), 0);
  ASSERT_EQ(pthread_attr_init(&impossible), 0);
  ASSERT_EQ(pthread_attr_setstacksize(&impossible, std::size_t{1} << 60), 0);
  ASSERT_EQ(pthread_setattr_default_np(&impossible), 0);
  const absl::Cleanup restore = [&] {
    pthread_setattr_default_np(&usual);
    pthread_attr_destroy(&usual);
    pthread_attr_destroy(&impossible);
  };
  void* base = Pin(kLarge).value();
  EXPECT_EQ(ResidentBytes(base, kLarge), kLarge);
  sigset_t blocked;
  ASSERT_EQ(pthread_sigmask(SIG_SETMASK, nullptr, &blocked), 0);
  EXPECT_EQ(sigismember(&blocked, SIGTERM), 0);
  Unpin(base, kLarge).value();
}

TEST(Processors, TheTightestQuotaOfAnyAncestorBindsAndIsRoundedUp) {
  const std::string root = testing::TempDir() + "usmm-processors-" + std::to_string(getpid());
  const absl::Cleanup remove = [&] { std::filesystem::remove_all(root); };
  const auto write = [&](const std::string& file, const char* text) {
    std::filesystem::create_directories(std::filesystem::path(root + file).parent_path());
    std::ofstream(root + file) << text;
  };
  cpu_set_t affinity;
  ASSERT_EQ(sched_getaffinity(0, sizeof affinity, &affinity), 0);
  const std::size_t all = CPU_COUNT(&affinity);
  EXPECT_EQ(UsableProcessors(root), all);

  write("/proc/self/cgroup", "0::/a/b\n");
  write("/sys/fs/cgroup/a/b/cpu.max", "max 100000\n");
  EXPECT_EQ(UsableProcessors(root), all);
  write("/sys/fs/cgroup/a/cpu.max", "150000 100000\n");
  EXPECT_EQ(UsableProcessors(root), std::min<std::size_t>(all, 2));
  write("/sys/fs/cgroup/cpu.max", "50000 100000\n");
  EXPECT_EQ(UsableProcessors(root), 1);

  write("/proc/self/cgroup", "3:cpuset:/b\n2:cpu,cpuacct:/a\n");
  for (const std::string group : {"/sys/fs/cgroup/cpu/a", "/sys/fs/cgroup/cpu/b"}) {
    write(group + "/cpu.cfs_period_us", "100000\n");
    write(group + "/cpu.cfs_quota_us", group.ends_with('a') ? "-1\n" : "100000\n");
  }
  EXPECT_EQ(UsableProcessors(root), all);
  write("/sys/fs/cgroup/cpu/a/cpu.cfs_quota_us", "100000\n");
  EXPECT_EQ(UsableProcessors(root), 1);
}

}  // namespace
}  // namespace usmm::internal
