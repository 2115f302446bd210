#include "backends/common/processors.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "lib/base/range.h"
#include "lib/base/system.h"

namespace usmm::internal {
namespace {

std::string ReadText(const std::string& file) { return system::ReadFile(file.c_str(), kMiB); }

std::size_t ProcessorsInAffinity() {
  std::array<cpu_set_t, 8> mask = {};  // Room for the most processors that Linux supports.
  if (sched_getaffinity(0, sizeof mask, mask.data()) != 0) return 1;
  return static_cast<std::size_t>(CPU_COUNT_S(sizeof mask, mask.data()));
}

// One group's quota in processors, rounded up. With no quota, the files say "max" or -1.
std::size_t ProcessorsInQuota(const std::string& folder, bool version_2) {
  const std::string text = version_2 ? ReadText(folder + "/cpu.max")
                                     : absl::StrCat(ReadText(folder + "/cpu.cfs_quota_us"), " ",
                                                    ReadText(folder + "/cpu.cfs_period_us"));
  const std::vector<absl::string_view> words =
      absl::StrSplit(text, absl::ByAnyChar(" \n"), absl::SkipEmpty());
  std::size_t quota = 0;
  std::size_t period = 0;
  if (words.size() != 2 || !absl::SimpleAtoi(words[0], &quota) ||
      !absl::SimpleAtoi(words[1], &period) || period == 0) {
    return SIZE_MAX;
  }
  return (quota + period - 1) / period;
}

}  // namespace

std::size_t UsableProcessors(const std::string& root) {
  std::size_t count = ProcessorsInAffinity();
  const std::string groups = ReadText(root + "/proc/self/cgroup");
  for (const absl::string_view line : absl::StrSplit(groups, '\n')) {
    // "hierarchy:controllers:path", where version 2 lists no controllers.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const bool version_2 = fields[1].empty();
    const std::vector<absl::string_view> controllers = absl::StrSplit(fields[1], ',');
    if (!version_2 && std::ranges::count(controllers, "cpu") == 0) continue;
    const std::string mount = root + (version_2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu");
    // A quota on any ancestor binds too. In a container, the mount is the process's own group.
    for (std::string group = fields[2];; group.resize(group.rfind('/'))) {
      count = std::min(count, ProcessorsInQuota(mount + group, version_2));
      if (group.find('/') == std::string::npos) break;
    }
  }
  return std::max<std::size_t>(count, 1);
}

}  // namespace usmm::internal
