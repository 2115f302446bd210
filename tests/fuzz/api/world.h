// One episode of the API fuzzer: its devices and pools, and the ledger that usmm is held to.
#ifndef USMM_TESTS_FUZZ_API_WORLD_H_
#define USMM_TESTS_FUZZ_API_WORLD_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <mutex>
#include <new>
#include <optional>
#include <random>
#include <source_location>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/btree_map.h"
#include "tests/fuzz/api/waste_check.h"
#include "tests/heap/failing_heap.h"
#include "tests/sim/sim.h"
#include "usmm/usmm.h"

namespace usmm::fuzz {

inline constexpr std::size_t kMiB = std::size_t{1} << 20;

// Reports a finding with the episode's seed, and ends the process.
[[noreturn]] void Found(std::string_view what,
                        std::source_location where = std::source_location::current());

inline void Check(bool condition, std::string_view what,
                  std::source_location where = std::source_location::current()) {
  if (!condition) Found(what, where);
}

// The same sequence with every standard library, which its distributions do not promise.
class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  std::size_t Below(std::size_t bound) { return engine_() % bound; }
  bool OneIn(std::size_t n) { return Below(n) == 0; }
  template <typename T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[Below(choices.size())];
  }

 private:
  std::mt19937_64 engine_;
};

// Makes one thread's calls to usmm, with a heap that may fail in them.
class Heap {
 public:
  void FailLater(heap::Countdown countdown) { countdown_ = countdown; }

  // A call that throws std::bad_alloc has changed nothing, so it is simply repeated. The ledger and
  // the checker notice if that is untrue.
  template <typename Body>
  auto Call(const Body& body) {
    try {
      const heap::FailingHeap failing(countdown_);
      return body();
    } catch (const std::bad_alloc&) {
      return body();
    }
  }

  // For frees and destructors.
  template <typename Body>
  auto NoThrow(const Body& body, std::source_location where = std::source_location::current()) {
    try {
      const heap::FailingHeap failing(countdown_);
      return body();
    } catch (const std::bad_alloc&) {
      Found("a free threw bad_alloc", where);
    }
  }

 private:
  heap::Countdown countdown_;
};

// What the run has done, and what it is doing now.
struct Tally {
  std::atomic<std::uint64_t> stalls = 0;
  std::atomic<std::uint64_t> kernel_faults = 0;
  std::atomic<std::uint64_t> growths = 0;            // That the waste check has judged.
  std::atomic<std::uint64_t> growths_to_excuse = 0;  // Those beyond the tolerance.
  std::atomic<std::uint64_t> joins = 0;
  std::atomic<std::uint64_t> inherited_blocks = 0;
  std::atomic<std::uint64_t> bare_runs = 0;
  std::atomic<std::uint64_t> guests = 0;
  std::atomic<int> stalls_held = 0;
  std::atomic<bool> context_dead = false;
};
inline constinit Tally g_tally;

// Makes one of the application's own driver calls, which a dead context refuses.
template <typename Body>
void UnlessDead(const Body& body) {
  try {
    body();
  } catch (const std::runtime_error& error) {
    Check(g_tally.context_dead, error.what());
  }
}

// The flags of the same names.
struct Switches {
  bool drop_waits = false;
  bool hide_blocks = false;
  bool immortal_graphs = false;
  bool heap_failures = true;
  bool stalls = true;
  bool kernel_faults = true;
};

enum class Style : std::uint8_t {
  kMixed,
  kPageMoves,    // Large blocks on pages, nearly all on one stream that is far behind the host.
  kManyStreams,  // Short-lived streams whose tiny blocks survive, often at a small cap.
};

// What an episode does. Each feature is off in some, so that no other hides behind it.
struct Plan {
  Style style = Style::kMixed;
  int threads = 1;
  bool captures = false;
  bool bare_handles = true;
  bool failures = false;  // Of driver calls.
  bool heap_failures = false;
  bool stalls = false;
  bool kernel_fault = false;  // Ends the episode.
  bool peers = false;
  bool leaks = false;  // Whether graphs or a dead context may keep memory for good.
  // Off where threads capture: such a wait breaks a capture that another thread is just beginning.
  bool device_waits = true;
  int largest_size_log2 = 24;
  std::size_t blocks_per_thread = 64;
};

// A pool, and what the ledger says of it. Blocks keep it after the pool has closed.
struct Account {
  std::optional<Pool> pool;
  int device = 0;
  Kind kind = Kind::kDevice;
  bool pages = false;
  bool guarded = false;
  bool recapped = false;  // Its live blocks may then sit in large pages from before the cap.
  std::atomic<std::size_t> live_bytes = 0;
  WasteCheck waste;
};

// A capture, or the captures of a graph pool. It lives for as long as one of their graphs may run.
struct Family {
  int device = 0;
  std::vector<std::shared_ptr<Family>> members;
};

struct Block {
  char* base = nullptr;
  std::size_t size = 0;
  std::shared_ptr<Account> account;
  int home = -1;            // The stream that wrote it, while its thread has that stream.
  bool home_known = false;  // Whether usmm has to order the free after that write.
  bool in_graph = false;    // Allocated in a capture, so only graphs use it.
  std::weak_ptr<Family> capture = {};
  std::weak_ptr<Family> graph_pool = {};  // If the capture had joined one by then.
  std::uint64_t lane = 0;
};

class World {
 public:
  World(std::uint64_t seed, const Switches& switches);
  // Every block has to be freed. Checks that the driver has everything back.
  ~World();

  const Plan& plan() const { return plan_; }
  const Device& device(int ordinal) const { return devices_[ordinal]; }
  sim::Handle context(int ordinal) const { return contexts_[ordinal]; }
  const std::shared_ptr<Account>& AnyAccount(Random& random) const;
  // Closes a pool, whatever it has live, and opens another. For episodes with one thread.
  void ReplacePool(Random& random, Heap& heap);
  // A device that shares no pool with the episode's own.
  Result<Device> OpenAnother(int ordinal) const;
  // A pool of any kind, strategy and backing that the episode allows.
  PoolOptions AnyPoolOptions(Random& random, Account& account) const;

  // Whether the call succeeded. Only a failure that the episode injected is excused.
  bool Succeeded(const internal::Outcome& outcome,
                 std::source_location where = std::source_location::current()) const;
  void CheckRefusal(const Account& account, const Error& error, std::size_t alignment);

  // A block is in the ledger from after its allocation until before its free.
  void Enter(const Block& block);
  void Strike(const Block& block);
  void CheckWaste(Account& account, const WasteCheck::Request& request) const;
  void CheckStatistics() const;
  static void CheckFaults();

  // Trades a block for one that some thread has left here.
  std::optional<Block> Exchange(std::optional<Block> block);

 private:
  struct Entry {
    const char* end;
    const Account* account;
  };

  std::shared_ptr<Account> NewAccount(Random& random, Heap& heap) const;
  // The bytes of the 2 MiB pages that its live blocks touch.
  std::size_t SmallestPagesOf(const Account& account) const;

  Plan plan_;
  bool hide_blocks_ = false;
  sim::Ledger before_;
  std::vector<std::size_t> capacities_;
  std::vector<sim::Handle> contexts_;
  std::vector<Device> devices_;
  std::vector<std::shared_ptr<Account>> accounts_;
  bool closed_a_pool_ = false;

  std::mutex mutex_;  // Guards the two below.
  absl::btree_map<const char*, Entry> live_;
  std::optional<Block> left_behind_;
};

}  // namespace usmm::fuzz

#endif  // USMM_TESTS_FUZZ_API_WORLD_H_
