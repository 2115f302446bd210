#include "backends/cpu/address_sanitizer.h"

#include <algorithm>
#include <cstddef>
#include <vector>

#include "backends/cpu/scheduler.h"
#include "lib/base/at_load.h"
#include "lib/base/host_heap.h"
#include "lib/base/mutex.h"
#include "lib/base/range.h"

extern "C" {
[[gnu::weak, gnu::visibility("default")]] void __asan_poison_memory_region(const volatile void*,
                                                                           std::size_t);
[[gnu::weak, gnu::visibility("default")]] void __asan_unpoison_memory_region(const volatile void*,
                                                                             std::size_t);
}

namespace usmm::internal::cpu {
namespace {

// Poison takes effect at once, so a forbidden range waits here for the work queued before it.
class Poisoner final : public MemoryChecker {
 public:
  static Poisoner& Get() {
    static Poisoner& poisoner = *new Poisoner;
    return poisoner;
  }

  // Poisoning fresh memory would commit an eighth of its size as shadow.
  void AddHeap(void*, std::size_t) override {}
  void RemoveHeap(void* base, std::size_t bytes) override { Allow(base, bytes); }

  void Allow(void* address, std::size_t bytes) override {
    const Range allowed = {ToAddress(address), ToAddress(address) + bytes};
    const Lock lock(mutex_);
    for (std::size_t i = waiting_.size(); i-- > 0;) {
      const auto [range, ticket] = waiting_[i];
      const Range before = {range.begin, std::min(range.end, allowed.begin)};
      const Range after = {std::max(range.begin, allowed.end), range.end};
      waiting_[i].range = before.empty() ? after : before;
      if (!before.empty() && !after.empty()) Remember({after, ticket});
    }
    std::erase_if(waiting_, [](const Waiting& waiting) { return waiting.range.empty(); });
    __asan_unpoison_memory_region(address, bytes);
  }

  void Forbid(void* address, std::size_t bytes) override {
    {
      const Lock lock(mutex_);
      Remember({{ToAddress(address), ToAddress(address) + bytes}, Scheduler::Get().LastWork()});
    }
    PoisonFinished();
  }

 private:
  struct Waiting {
    Range range;
    Scheduler::Ticket ticket;
  };

  Poisoner() {
    Scheduler::Get().SetObserver([] { Get().PoisonFinished(); });
  }

  // Needs mutex_. With no heap the range stays unpoisoned, which can only cost a report.
  void Remember(const Waiting& waiting) {
    IfHeapAllows([&] { waiting_.push_back(waiting); });
  }

  void PoisonFinished() {
    const Scheduler::Ticket unfinished = Scheduler::Get().FirstUnfinished();
    const Lock lock(mutex_);
    std::erase_if(waiting_, [&](const Waiting& waiting) {
      if (waiting.ticket >= unfinished) return false;
      __asan_poison_memory_region(ToPointer(waiting.range.begin), waiting.range.size());
      return true;
    });
  }

  Mutex mutex_;
  std::vector<Waiting> waiting_;
};

}  // namespace

MemoryChecker* AddressSanitizer() {
  return __asan_poison_memory_region != nullptr ? &Poisoner::Get() : nullptr;
}

USMM_CREATE_AT_LOAD(AddressSanitizer());

}  // namespace usmm::internal::cpu
