// What involves the whole process, on the CPU: settings, sharing of devices, fork, exit, and other
// processes.

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <thread>

#include "usmm/usmm.h"

namespace usmm {
namespace {

#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
constexpr bool kSanitized = true;
#else
constexpr bool kSanitized = false;
#endif
constexpr const char* kCannotFork = "a sanitizer's own heap is not safe across a fork with threads";

class Setting {
 public:
  Setting(const char* name, const char* value) : name_(name) { setenv(name, value, 1); }
  ~Setting() { unsetenv(name_); }

 private:
  const char* name_;
};

// Runs `body` in a child, which is killed if it hangs.
bool SucceedsInChild(const std::function<bool()>& body) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    _exit(body() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

TEST(Open, GivesTheSameDeviceForTheSameRequest) {
  const Device device = *Device::Open("cpu");
  EXPECT_EQ(*Device::Open(" CPU "), device);
  DeviceOptions lower;
  lower.max_alloc_size = 1000;
  EXPECT_NE(*Device::Open("cpu", lower), device);
}

TEST(Open, NamesADeviceThatItCannotFind) {
  for (const char* id : {"gpu", "cuda:x", "cuda:-1", "cpu:"}) {
    EXPECT_EQ(Device::Open(id).code(), ErrorCode::kInvalidArgument) << id;
    EXPECT_NE(Device::Open(id).error().message.find(id), std::string::npos);
  }
  EXPECT_EQ(Device::Open("cpu:1").code(), ErrorCode::kUnavailable);
  EXPECT_EQ(Device::Open("cuda:999").code(), ErrorCode::kUnavailable);
  EXPECT_THROW(Device::Open("gpu").value(), Exception);
}

TEST(Open, FollowsTheSettings) {
  const Setting settings[] = {{"USMM_DEVICE", "cpu"},      {"USMM_MAX_ALLOC_SIZE", "1m"},
                              {"USMM_STRATEGY", "driver"}, {"USMM_MAX_SIZE", "2m"},
                              {"USMM_SHAREABLE", "1"},     {"USMM_MAX_LOCAL_MEM_SIZE", "1k"}};
  const Device device = *Device::Open();
  const Pool& pool = device.pool(Kind::kDevice);
  EXPECT_EQ(device.info().local_mem_size, 1024U);
  EXPECT_EQ(pool.Allocate((1 << 20) + 1).code(), ErrorCode::kInvalidSize);
  EXPECT_EQ(pool.strategy(), Strategy::kDriver);
  EXPECT_EQ(pool.max_size(), 2U << 20);
  EXPECT_TRUE(Export(Buffer<char>::Create(pool, 10)->data()));

  const Setting mistake("USMM_STRATEGIE", "arena");
  EXPECT_EQ(Device::Open().code(), ErrorCode::kInvalidSetting);
}

TEST(Cpu, APoolStaysWithinTheHostsMemory) {
  DeviceOptions small;
  small.host_memory_size = 64 << 20;
  const Pool pool = Device::Open("cpu", small)->pool(Kind::kShared);
  const Result<Buffer<char>> held = Buffer<char>::Create(pool, 40 << 20);
  EXPECT_EQ(pool.Allocate(40 << 20).error().shortage, Shortage::kDeviceFull);
}

TEST(Cpu, WorkThatWaitsForItsOwnStreamGetsAnError) {
  const Stream stream = *Device::Open("cpu")->CreateStream();
  ErrorCode code = ErrorCode::kOk;
  stream.Enqueue([&] { code = stream.Synchronize().code(); }).value();
  stream.Synchronize().value();
  EXPECT_EQ(code, ErrorCode::kInvalidArgument);
}

TEST(Fork, AChildCanUseTheCpuWhateverOtherThreadsWereDoing) {
  if (kSanitized) GTEST_SKIP() << kCannotFork;
  const Device device = *Device::Open("cpu");
  const Pool& pool = device.pool(Kind::kDevice);
  const Stream stream = *device.CreateStream();
  const auto use = [&](std::size_t bytes) {
    void* block = *pool.AllocateAsync(bytes, stream);
    const bool used = Fill(block, bytes, "x", 1, stream) && stream.Synchronize();
    return used && FreeAsync(block, *device.CreateStream()) && Free(*pool.Allocate(bytes)) &&
           pool.Trim();
  };
  const auto churn = [&](const std::stop_token& stop) {
    while (!stop.stop_requested()) EXPECT_TRUE(use(10'000));
  };
  const std::jthread first(churn);
  const std::jthread second(churn);
  for (int i = 0; i < 20; ++i) {
    void* inherited = *pool.AllocateAsync(100, stream);
    EXPECT_TRUE(SucceedsInChild([&] { return FreeAsync(inherited, stream) && use(3 << 20); }));
    EXPECT_TRUE(Free(inherited));
  }
}

TEST(ForkDeathTest, AChildCanRepeatWhatAnotherThreadWasDoingForTheFirstTime) {
  if (kSanitized) GTEST_SKIP() << kCannotFork;
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto race = [](std::chrono::microseconds delay) {
    const Pool pool = Device::Open("cpu")->pool(Kind::kDevice);
    const auto use = [&] { return FreeIdle(*pool.Allocate(100)).ok(); };
    const std::jthread first_user(use);
    std::this_thread::sleep_for(delay);
    return SucceedsInChild(use);
  };
  // In a new process, whose children each meet a library that no request has touched.
  const auto sweep = [&] {
    for (std::chrono::microseconds delay(0); delay.count() < 200; ++delay) {
      if (!SucceedsInChild([&] { return race(delay); })) std::exit(1);
    }
    std::exit(0);
  };
  EXPECT_EXIT(sweep(), testing::ExitedWithCode(0), "");
}

TEST(Sharing, AnotherProcessOpensABlockByHandleAndOffset) {
  const Device device = *Device::Open("cpu");
  for (const Strategy strategy : {Strategy::kArena, Strategy::kDriver}) {
    PoolOptions options;
    options.shareable = true;
    options.strategy = strategy;
    const Pool pool = *device.CreatePool(Kind::kDevice, options);
    const Buffer<char> neighbour = *Buffer<char>::Create(pool, 1000);
    const Buffer<char> text = *Buffer<char>::Create(pool, 6);
    std::memcpy(text.data(), "hello", 6);
    const ExportedBlock ticket = *Export(text.data());

    EXPECT_TRUE(SucceedsInChild([&] {
      auto* view = static_cast<char*>(*Import(device, ticket));
      view[0] = 'j';
      return view != text.data() && *Import(device, ticket) == view &&
             Fill(view, 7, "x", 1, device.default_stream()).code() == ErrorCode::kOutOfBounds &&
             CloseImport(view) && CloseImport(view) && !CloseImport(view);
    }));
    EXPECT_STREQ(text.data(), "jello");
  }
  const Buffer<char> closed = *Buffer<char>::Create(device.pool(Kind::kDevice), 1);
  EXPECT_EQ(Export(closed.data()).code(), ErrorCode::kUnsupported);
  EXPECT_EQ(Import(device, ExportedBlock{{}, 0, 1}).code(), ErrorCode::kInvalidArgument);
}

// Made before usmm starts, and so destroyed after its exit handlers have run.
std::optional<Device> g_device;
Buffer<char> g_buffer;

TEST(ExitDeathTest, HandlesInStaticsGoSilentlyAndLeaksAreListedOnRequest) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run = [] {
    g_device = *Device::Open("cpu");
    const ScopedTag tag("cache");
    g_buffer = *Buffer<char>::Create(g_device->pool(Kind::kDevice), 10, *g_device->CreateStream());
    g_device->pool(Kind::kHost).Allocate(2048).value();
    std::exit(0);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "^$");
  const Setting leaks("USMM_LEAKS", "1");
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "host memory on cpu closed .*: 1\n.*2 KiB  cache");
}

TEST(Process, TheOperatorsCapIsACeilingForDefaultPools) {
  constexpr std::size_t kCap = std::size_t{64} << 20;
  const Setting setting("USMM_MAX_SIZE", "64MiB");
  const Device device = *Device::Open("cpu");
  const Pool& pool = device.pool(Kind::kDevice);
  for (const std::size_t asked : {2 * kCap, std::size_t{0}, kUnlimited}) {
    pool.SetMaxSize(kCap / 2).value();
    EXPECT_EQ(pool.max_size(), kCap / 2);
    pool.SetMaxSize(asked).value();
    EXPECT_EQ(pool.max_size(), kCap);
    EXPECT_EQ(pool.Allocate(kCap + 1).error().shortage, Shortage::kCap);
  }
}

TEST(Process, AForkedChildCannotTouchAShareablePool) {
  if (kSanitized) GTEST_SKIP() << kCannotFork;
  const Setting setting("USMM_SHAREABLE", "1");
  const Device device = *Device::Open("cpu");
  const Stream stream = *device.CreateStream();
  PoolOptions guarded;
  guarded.shareable = true;
  guarded.guard = true;
  for (const Pool& pool : {device.pool(Kind::kDevice), *device.CreatePool(Kind::kHost, guarded)}) {
    for (int i = 0; i < 200; ++i) FreeAsync(*pool.AllocateAsync(64, stream), stream).value();
    auto* block = static_cast<char*>(*pool.Allocate(64));
    *block = 'p';
    EXPECT_TRUE(SucceedsInChild([&] {
      const bool refused = pool.Allocate(64).code() == ErrorCode::kDriverGone &&
                           pool.AllocateAsync(64, stream).code() == ErrorCode::kDriverGone &&
                           Fill(block, 64, "c", 1, stream).code() == ErrorCode::kDriverGone &&
                           Copy(block, "c", 1, stream).code() == ErrorCode::kDriverGone &&
                           Export(block).code() == ErrorCode::kDriverGone;
      const Device reopened = *Device::Open("cpu");
      *static_cast<char*>(*reopened.pool(Kind::kDevice).Allocate(64)) = 'c';
      return refused && FreeIdle(block).ok();
    }));
    EXPECT_EQ(*block, 'p');
    FreeIdle(block).value();
  }
}

}  // namespace
}  // namespace usmm
