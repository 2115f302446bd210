#include "lib/diagnostics/leak_list.h"

#include <algorithm>
#include <cstdio>

#include "absl/strings/str_format.h"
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

void LeakList::Add(Leak block) {
  const Lock lock(mutex_);
  void* base = block.base;
  live_[base] = std::move(block);
}

void LeakList::Remove(void* block) {
  const Lock lock(mutex_);
  live_.erase(block);
}

void LeakList::Report() {
  std::vector<Leak> leaks;
  {
    const Lock lock(mutex_);
    for (const auto& [base, leak] : live_) leaks.push_back(leak);
  }
  std::stable_sort(leaks.begin(), leaks.end(),
                   [](const Leak& a, const Leak& b) { return a.size > b.size; });
  if (!leaks.empty()) receiver_(leaks);
}

}  // namespace usmm::internal
