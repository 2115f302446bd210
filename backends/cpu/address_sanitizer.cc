#include "backends/cpu/address_sanitizer.h"

#include <algorithm>
#include <cstddef>
#include <vector>

#include "backends/cpu/scheduler.h"
#include "lib/base/at_load.h"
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
    std::vector<Waiting> rest;
    for (const auto& [range, ticket] : waiting_) {
      const Range before = {range.begin, std::min(range.end, allowed.begin)};
      const Range after = {std::max(range.begin, allowed.end), range.end};
      if (!before.empty()) rest.push_back({before, ticket});
      if (!after.empty()) rest.push_back({after, ticket});
    }
    waiting_.swap(rest);
    __asan_unpoison_memory_region(address, bytes);
  }

  void Forbid(void* address, std::size_t bytes) override {
    {
      const Lock lock(mutex_);
      waiting_.push_back(
          {{ToAddress(address), ToAddress(address) + bytes}, Scheduler::Get().last_ticket()});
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
