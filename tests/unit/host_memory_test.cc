#include "lib/base/host_memory.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>

#include "lib/base/range.h"

namespace usmm::internal {
namespace {

constexpr std::size_t kPhysical = 64 * kGiB;

class Cgroups : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root_); }

  void Put(const std::string& path, const std::string& text) {
    std::filesystem::create_directories((root_ / path).parent_path());
    std::ofstream(root_ / path) << text << '\n';
  }
  HostMemory Query() const { return QueryHostMemory(kPhysical, root_); }

  const std::filesystem::path root_ = testing::TempDir() + "usmm-root-" + std::to_string(getpid());
};

TEST_F(Cgroups, WithNoFilesTheLimitIsPhysicalMemory) { EXPECT_EQ(Query().total, kPhysical); }

TEST_F(Cgroups, Version2TakesTheTightestNumberOnTheWayUp) {
  Put("proc/self/cgroup", "0::/jobs/mine");
  Put("sys/fs/cgroup/jobs/mine/memory.max", "max");
  EXPECT_EQ(Query().total, kPhysical);
  Put("sys/fs/cgroup/jobs/mine/memory.max", "8000");
  EXPECT_EQ(Query().total, 8000U);
  Put("sys/fs/cgroup/jobs/memory.max", "5000");
  EXPECT_EQ(Query().total, 5000U);
  Put("sys/fs/cgroup/memory.max", "0");
  EXPECT_EQ(Query().total, 5000U);
}

TEST_F(Cgroups, Version1IgnoresItsUnlimitedValue) {
  Put("proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/docker/abc");
  Put("sys/fs/cgroup/memory/docker/abc/memory.limit_in_bytes", "9223372036854771712");
  EXPECT_EQ(Query().total, kPhysical);
  Put("sys/fs/cgroup/memory/memory.limit_in_bytes", "7000");  // As a container sees its own.
  EXPECT_EQ(Query().total, 7000U);
}

TEST_F(Cgroups, AvailableMemoryCountsReclaimableFilePages) {
  Put("proc/meminfo", "MemTotal: 99 kB\nMemAvailable: 20 kB");
  EXPECT_EQ(Query().available, 20 * kKiB);
  Put("proc/self/cgroup", "0::/");
  Put("sys/fs/cgroup/memory.max", "8000");
  Put("sys/fs/cgroup/memory.current", "6000");
  Put("sys/fs/cgroup/memory.stat", "anon 1\ninactive_file 500");
  EXPECT_EQ(Query().available, 2500U);
}

}  // namespace
}  // namespace usmm::internal
