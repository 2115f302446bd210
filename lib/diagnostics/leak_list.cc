#include "lib/diagnostics/leak_list.h"

#include <algorithm>
#include <cstdio>

#include "absl/strings/str_format.h"
#include "lib/base/host_heap.h"
#include "usmm/text.h"

namespace usmm::internal {

LeakList::Receiver LeakList::Printer(std::string pool_name) {
  return [pool_name = std::move(pool_name)](const std::vector<Leak>& leaks) {
    constexpr std::size_t kMostLines = 50;
    absl::FPrintF(stderr, "usmm: %s closed with live blocks: %d\n", pool_name, leaks.size());
    for (std::size_t i = 0; i < std::min(leaks.size(), kMostLines); ++i) {
      absl::FPrintF(stderr, "  %p %12s  %s\n", leaks[i].base, FormatSize(leaks[i].size),
                    leaks[i].tag);
    }
    if (leaks.size() > kMostLines)
      absl::FPrintF(stderr, "  and %d more\n", leaks.size() - kMostLines);
  };
}

LeakList::Entry LeakList::Prepare(std::size_t bytes, std::string tag) {
  Entry entry = NewNode<Live>();
  entry.mapped() = {nullptr, bytes, std::move(tag)};
  const Lock lock(mutex_);
  ReserveFor(report_, live_.size() + 1);
  return entry;
}

void LeakList::Add(Entry entry, void* block) {
  if (entry.empty()) return;
  entry.key() = entry.mapped().base = block;
  const Lock lock(mutex_);
  live_.insert(std::move(entry));
}

LeakList::Entry LeakList::Remove(void* block) {
  const Lock lock(mutex_);
  return live_.extract(block);
}

void LeakList::Report() {
  IfHeapAllows([&] {
    const Lock lock(mutex_);
    for (auto& [base, leak] : live_) report_.push_back(std::move(leak));
  });
  std::sort(report_.begin(), report_.end(), [](const Leak& a, const Leak& b) {
    return a.size != b.size ? a.size > b.size : a.base < b.base;
  });
  if (!report_.empty()) IfHeapAllows([&] { receiver_(report_); });
}

}  // namespace usmm::internal
