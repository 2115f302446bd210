#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <thread>

#include "tools/trace/reader.h"
#include "usmm/usmm.h"

namespace usmm {
namespace {

using ::testing::ExitedWithCode;
using ::testing::HasSubstr;
using trace::Trace;

const Pool& CpuPool() {
  static const Device device = Device::Open("cpu").value();
  return device.pool(Kind::kDevice);
}

void AllocateAndFree(int count, std::size_t bytes = 100) {
  for (int i = 0; i < count; ++i) FreeIdle(CpuPool().Allocate(bytes).value()).value();
}

class RecorderTest : public ::testing::Test {
 protected:
  RecorderTest() { std::filesystem::create_directory(folder_); }
  ~RecorderTest() override { std::filesystem::remove_all(folder_); }

  Trace Stop() const {
    StopTrace().value();
    return trace::Read(path_).value();
  }

  const std::string folder_ = ::testing::TempDir() + "usmm-recorder-" + std::to_string(getpid());
  const std::string path_ = folder_ + "/run.csv";
};

TEST_F(RecorderTest, RecordsEachKindOfRequest) {
  const Device device = Device::Open("cpu").value();
  const Pool pool = device.CreatePool(Kind::kShared).value();
  const Stream stream = device.CreateStream().value();
  void* older = pool.Allocate(5).value();
  StartTrace(path_).value();
  FreeIdle(older).value();
  void* freed = pool.AllocateAsync(1000, stream, 4096).value();
  void* kept = pool.Allocate(24).value();
  EXPECT_FALSE(pool.Allocate(SIZE_MAX));
  FreeAsync(freed, stream).value();
  const Trace trace = Stop();

  ASSERT_EQ(trace.events.size(), 3);
  EXPECT_FALSE(trace.cut_short);
  EXPECT_EQ(trace.peak_live_bytes, 1024);
  EXPECT_EQ(trace.events[0].stream, 0);
  EXPECT_EQ(trace.events[1].stream, trace::kNoStream);
  EXPECT_EQ(trace.blocks[0].kind, Kind::kShared);
  EXPECT_EQ(trace.blocks[0].alignment, 4096);
  EXPECT_EQ(trace.layout.addresses.at(1), reinterpret_cast<std::uintptr_t>(kept));
  EXPECT_EQ(trace.layout.reserved_bytes.back(), pool.stats().reserved_bytes);
  EXPECT_EQ(trace.nanoseconds.size(), 3);
  ASSERT_EQ(trace.refusals.size(), 1);
  EXPECT_EQ(trace.refusals[0].bytes, SIZE_MAX);
  EXPECT_THAT(trace.refusals[0].reason, HasSubstr("invalid size"));
  FreeIdle(kept).value();
}

TEST_F(RecorderTest, TagsNestAndStayText) {
  const std::vector<std::string> tags = {"=1+1", "@a",    "-b",       "'=c", "'",     " d ",
                                         "e,f;", "\"g\"", "h\r\ni\n", "<b>", "\u00e9"};
  StartTrace(path_).value();
  for (const std::string& tag : tags) {
    const ScopedTag outer(tag);
    {
      const ScopedTag inner("x");
      AllocateAndFree(1);
    }
    AllocateAndFree(1);
  }
  PopTag();  // One too many does nothing.
  AllocateAndFree(1);
  const Trace trace = Stop();

  for (std::size_t i = 0; i < tags.size(); ++i) {
    EXPECT_EQ(trace.tags[trace.blocks.at(2 * i).tag], tags[i] + "/x");
    EXPECT_EQ(trace.tags[trace.blocks.at(2 * i + 1).tag], tags[i]);
  }
  EXPECT_EQ(trace.blocks.back().tag, 0);
  std::ifstream file(path_);
  EXPECT_THAT(std::string(std::istreambuf_iterator<char>(file), {}), HasSubstr(",\"'=1+1\","));
}

TEST_F(RecorderTest, ThreadsThatFreeEachOthersBlocksLeaveAPossibleOrder) {
  constexpr int kThreads = 4;
  constexpr int kEach = 3000;
  std::atomic<void*> mailbox = nullptr;
  StartTrace(path_).value();
  {
    std::vector<std::jthread> threads(kThreads);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int i = 1; i <= kEach; ++i) {
          FreeIdle(mailbox.exchange(CpuPool().Allocate(i).value())).value();
        }
      });
    }
  }
  FreeIdle(mailbox).value();
  const Trace trace = Stop();
  EXPECT_EQ(trace.events.size(), 2 * kThreads * kEach);
  EXPECT_TRUE(std::is_sorted(trace.nanoseconds.begin(), trace.nanoseconds.end()));
}

TEST_F(RecorderTest, MisuseIsAnError) {
  EXPECT_EQ(StopTrace().code(), ErrorCode::kInvalidArgument);
  EXPECT_THAT(StartTrace(folder_ + "/none/a.csv").error().message, HasSubstr("No such file"));
  EXPECT_EQ(StartTrace("/dev/null").code(), ErrorCode::kIo);
  StartTrace(path_).value();
  AllocateAndFree(1);
  EXPECT_EQ(StartTrace(path_).code(), ErrorCode::kInvalidArgument);
  EXPECT_EQ(Stop().events.size(), 2);
}

TEST_F(RecorderTest, AForkedChildLeavesTheTraceAlone) {
  StartTrace(path_).value();
  AllocateAndFree(1);
  EXPECT_EXIT(
      {
        AllocateAndFree(50);
        std::exit(StartTrace(path_).code() == ErrorCode::kIo ? 0 : 1);
      },
      ExitedWithCode(0), "");
  AllocateAndFree(1);
  const Trace trace = Stop();
  EXPECT_EQ(trace.events.size(), 4);
  EXPECT_FALSE(trace.cut_short);
}

TEST_F(RecorderTest, UnderTheSettingAForkedChildRecordsBesideItsParent) {
  const auto record = [](int count) {
    const Device device = Device::Open("cpu").value();
    AllocateAndFree(count);
    StopTrace().value();
  };
  const auto parent = [&] {
    setenv("USMM_TRACE", path_.c_str(), 1);
    record(1);
    if (fork() == 0) record(3);
    wait(nullptr);
    _exit(0);
  };
  EXPECT_EXIT(parent(), ExitedWithCode(0), "");
  ASSERT_EQ(std::distance(std::filesystem::directory_iterator(folder_), {}), 2);
  for (const auto& file : std::filesystem::directory_iterator(folder_)) {
    EXPECT_EQ(trace::Read(file.path()).value().blocks.size(), file.path() == path_ ? 1 : 3);
  }
}

TEST_F(RecorderTest, EveryRequestSurvivesAKill) {
  EXPECT_EXIT(
      {
        StartTrace(path_).value();
        AllocateAndFree(5000);
        std::raise(SIGKILL);
      },
      ::testing::KilledBySignal(SIGKILL), "");
  const Trace trace = trace::Read(path_).value();
  EXPECT_EQ(trace.events.size(), 10000);
  EXPECT_TRUE(trace.cut_short);
}

TEST_F(RecorderTest, ExitFinishesTheTraceAfterStaticsHaveFreed) {
  EXPECT_EXIT(
      {
        const Pool& pool = CpuPool();
        static Buffer<int> buffer;
        StartTrace(path_).value();
        buffer = Buffer<int>::Create(pool, 10).value();
        std::exit(0);
      },
      ExitedWithCode(0), "");
  const Trace trace = trace::Read(path_).value();
  EXPECT_EQ(trace.events.size(), 2);
  EXPECT_FALSE(trace.cut_short);
}

TEST_F(RecorderTest, AFailedWriteStopsOnlyTheTraceAndIsReported) {
  const auto fill_the_disk = [&] {
    const rlimit limit = {300'000, 300'000};
    setrlimit(RLIMIT_FSIZE, &limit);
    StartTrace(path_).value();
    AllocateAndFree(5000);
    std::fputs(StopTrace().error().message.c_str(), stderr);
    std::exit(0);
  };
  EXPECT_EXIT(fill_the_disk(), ExitedWithCode(0), "cannot write the trace .* too large");
  const Trace trace = trace::Read(path_).value();
  EXPECT_GT(trace.events.size(), 1000);
  EXPECT_TRUE(trace.cut_short);
}

TEST_F(RecorderTest, AnOlderTraceStaysIfThereIsNoRoomToStart) {
  std::ofstream(path_) << "older";
  const auto start_on_a_full_disk = [&] {
    const rlimit limit = {1000, 1000};
    setrlimit(RLIMIT_FSIZE, &limit);
    std::exit(StartTrace(path_).code() == ErrorCode::kIo ? 0 : 1);
  };
  EXPECT_EXIT(start_on_a_full_disk(), ExitedWithCode(0), "");
  std::ifstream file(path_);
  EXPECT_EQ(std::string(std::istreambuf_iterator<char>(file), {}), "older");
}

}  // namespace
}  // namespace usmm
