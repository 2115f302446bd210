#include "lib/base/host_memory.h"

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "lib/base/range.h"
#include "lib/base/system.h"

namespace usmm::internal {
namespace {

// Paths are plain strings here, as libstdc++'s path crashes if the heap fails while it is joined.
using absl::StrCat;

struct CgroupLayout {
  const char* mount;
  const char* limit;
  const char* usage;
  const char* reclaimable;  // A key of memory.stat.
};
constexpr CgroupLayout kVersion1 = {"/sys/fs/cgroup/memory", "memory.limit_in_bytes",
                                    "memory.usage_in_bytes", "total_inactive_file"};
constexpr CgroupLayout kVersion2 = {"/sys/fs/cgroup", "memory.max", "memory.current",
                                    "inactive_file"};

std::string Read(const std::string& file) { return system::ReadFile(file.c_str(), kMiB); }

// The number that follows `key` in a file, or with no key, its first word.
std::optional<std::size_t> ReadNumber(const std::string& file, const std::string& key = "") {
  const std::string text = Read(file);
  bool next = key.empty();
  for (const absl::string_view word :
       absl::StrSplit(text, absl::ByAnyChar(" \t\n"), absl::SkipEmpty())) {
    if (std::size_t number = 0; next) {
      return absl::SimpleAtoi(word, &number) ? std::optional(number) : std::nullopt;
    }
    next = word == key;
  }
  return std::nullopt;
}

// A limit on any ancestor binds too. In a container, the mount itself is the process's own group.
void ApplyGroupAndAncestors(const std::string& root, const CgroupLayout& layout, std::string group,
                            HostMemory& memory) {
  for (;; group.resize(group.rfind('/'))) {
    const std::string folder = StrCat(root, layout.mount, group, "/");
    if (const std::size_t limit = ReadNumber(folder + layout.limit).value_or(0); limit > 0) {
      const std::size_t used =
          SaturatingSub(ReadNumber(folder + layout.usage).value_or(0),
                        ReadNumber(folder + "memory.stat", layout.reclaimable).value_or(0));
      memory.total = std::min(memory.total, limit);
      memory.available = std::min(memory.available, SaturatingSub(limit, used));
    }
    if (group.find('/') == std::string::npos) return;
  }
}

}  // namespace

HostMemory QueryHostMemory(std::size_t physical, const std::string& root) {
  HostMemory memory = {physical, physical};
  if (const auto kib = ReadNumber(root + "/proc/meminfo", "MemAvailable:")) {
    memory.available = std::min(physical, *kib * kKiB);
  }
  const std::string groups = Read(root + "/proc/self/cgroup");
  for (const absl::string_view line : absl::StrSplit(groups, '\n')) {
    // "hierarchy:controllers:path", where version 2 lists no controllers.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    if (fields[1].empty() || absl::StrContains(fields[1], "memory")) {
      ApplyGroupAndAncestors(root, fields[1].empty() ? kVersion2 : kVersion1,
                             fields[2] == "/" ? "" : fields[2], memory);
    }
  }
  return memory;
}

}  // namespace usmm::internal
