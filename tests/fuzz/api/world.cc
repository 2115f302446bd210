#include "tests/fuzz/api/world.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>

namespace usmm::fuzz {
namespace {

constexpr std::size_t kPage = 2 * kMiB;

std::uint64_t current_seed = 0;

std::string DeviceId(int ordinal) {
  return (sim::LoadedDriver().cuda() ? "cuda:" : "hip:") + std::to_string(ordinal);
}

Plan MakePlan(Random& random, const Switches& switches) {
  const sim::Driver driver = sim::LoadedDriver();
  Plan plan;
  plan.threads = random.OneIn(6) ? 3 : 1;
  plan.captures =
      random.OneIn(2) && ((driver.cuda() && driver.version >= 1103) || switches.immortal_graphs);
  // usmm follows a capture by a wait, so the sabotage would break one before it caused a race.
  plan.captures &= !switches.drop_waits;
  plan.leaks = switches.immortal_graphs;
  plan.failures = random.OneIn(4);
  plan.peers = random.OneIn(3);
  plan.device_waits = plan.threads == 1 || !plan.captures;
  plan.largest_size_log2 = random.OneOf({12, 18, 22, 24, 26});
  plan.blocks_per_thread = random.OneOf({4, 32, 200});
  // A free that meets a failing heap is finished by a fence over the device.
  plan.heap_failures = random.OneIn(4) && switches.heap_failures && plan.device_waits;
  plan.stalls = random.OneIn(4) && switches.stalls;
  plan.kernel_fault = random.OneIn(8) && plan.threads == 1 && switches.kernel_faults;
  plan.leaks |= plan.kernel_fault;
  plan.bare_handles = !random.OneIn(3);
  if (random.OneIn(10)) {
    plan.style = Style::kPageMoves;
    plan.largest_size_log2 = random.OneOf({24, 25});
    plan.blocks_per_thread = random.OneOf({8, 32});
  } else if (random.OneIn(10)) {
    plan.style = Style::kManyStreams;
    plan.largest_size_log2 = random.OneOf({12, 18, 24});
    plan.blocks_per_thread = random.OneOf({100, 400});
  }
  return plan;
}

}  // namespace

void Found(std::string_view what, std::source_location where) {
  std::fflush(stdout);
  if (heap::Failures() > 0) {
    std::fputs("This thread's last failed allocation, which need not be the cause:\n", stderr);
    heap::PrintLastFailure();
  }
  std::fprintf(stderr, "%s:%u: %.*s\nRepeat with --seed=%ju --episodes=1 --verbose\n",
               where.file_name(), where.line(), static_cast<int>(what.size()), what.data(),
               std::uintmax_t{current_seed});
  std::_Exit(1);
}

World::World(std::uint64_t seed, const Switches& switches) {
  current_seed = seed;
  Random random(seed);
  plan_ = MakePlan(random, switches);
  hide_blocks_ = switches.hide_blocks;

  sim::Config config;
  config.devices.resize(2);
  config.least_alignment = random.OneIn(2);
  config.queries_per_progress = random.OneOf({0, 2, 3, 10});
  if (plan_.style == Style::kPageMoves) config.queries_per_progress = 10;
  config.drop_waits = switches.drop_waits;
  // On top of what immortal graphs of earlier episodes hold.
  for (int i = 0; i < 2; ++i) {
    config.devices[i].total_bytes = random.OneOf({256, 1024, 8192}) * kMiB;
    capacities_.push_back(config.devices[i].total_bytes);
    config.devices[i].granted_bytes = config.devices[i].total_bytes + sim::Held(i).device_bytes;
  }
  config.max_pinned_bytes = sim::Held().pinned_bytes + random.OneOf({256, 8192}) * kMiB;
  if (random.OneIn(8)) config.max_reservation_bytes = 128 * kMiB;
  sim::Configure(config);
  sim::CollectFaults(true);

  DeviceOptions options;
  options.host_memory_size = 8192 * kMiB;
  for (int i = 0; i < 2; ++i) {
    contexts_.push_back(sim::RetainPrimaryContext(i));
    devices_.push_back(*Device::Open(DeviceId(i), options));
  }
  sim::SetCurrentContext(contexts_[0]);
  before_ = sim::Held();
  accounts_.resize(1 + random.Below(plan_.style == Style::kMixed ? 4 : 2));
  Heap heap;
  for (auto& account : accounts_) account = NewAccount(random, heap);
  for (int i = 0; plan_.peers && i < 2; ++i) devices_[i].EnablePeerAccess(devices_[1 - i]).value();
}

World::~World() {
  sim::StopFailing();
  Check(live_.empty(), "the fuzzer left a block live");
  for (const Device& device : devices_) device.Synchronize().value();

  for (const auto& account : accounts_) {
    account->pool->Trim().value();
    const PoolStats stats = account->pool->stats();
    Check(stats.live_bytes == 0 && stats.live_blocks == 0, "a pool counts blocks that are gone");
    Check(plan_.leaks || stats.reserved_bytes == 0,
          std::string("an idle pool cannot be trimmed: ") + ToString(account->pool->strategy()) +
              ", " + FormatSize(stats.reserved_bytes) + " reserved, " +
              FormatSize(stats.pending_bytes) + " pending");
  }
  for (int i = 0; plan_.peers && i < 2; ++i) devices_[i].DisablePeerAccess(devices_[1 - i]).value();
  accounts_.clear();
  devices_.clear();
  CheckFaults();
  Check(plan_.leaks || sim::Held() == before_, "a leak: the driver holds " +
                                                   sim::ToString(sim::Held()) + ", and held " +
                                                   sim::ToString(before_));
}

Result<Device> World::OpenAnother(int ordinal) const {
  return Device::Open(DeviceId(ordinal), {.host_memory_size = 4096 * kMiB});
}

PoolOptions World::AnyPoolOptions(Random& random, Account& account) const {
  const Device& device = devices_[account.device];
  PoolOptions options;
  options.strategy = Strategy::kArena;
  options.backing = Backing::kSlabs;
  const bool wants_pages = plan_.style == Style::kPageMoves || random.OneIn(2);
  account.pages = !plan_.device_waits || (device.info().abilities.page_mapping && wants_pages);
  if (account.pages) {
    options.backing = Backing::kPages;
  } else {
    account.kind = random.OneOf({Kind::kDevice, Kind::kDevice, Kind::kHost, Kind::kShared});
    if (random.OneIn(3)) options.strategy = Strategy::kDriver;
  }
  return options;
}

std::shared_ptr<Account> World::NewAccount(Random& random, Heap& heap) const {
  auto account = std::make_shared<Account>();
  account->device = plan_.style == Style::kMixed && random.OneIn(6) ? 1 : 0;
  const Device& device = devices_[account->device];
  PoolOptions options = AnyPoolOptions(random, *account);
  options.max_size = random.OneOf({0, 0, 16, 63, 256}) * kMiB;
  if (plan_.style == Style::kManyStreams) options.max_size = random.OneOf({0, 2, 4, 16}) * kMiB;
  // A capturing stream's earlier frees cannot be fenced, so a wait for them lasts until the limit.
  if (plan_.captures) options.wait_limit = {};
  // So does a wait for stalled work, for which some requests take a moment.
  if (plan_.stalls || plan_.heap_failures) {
    options.wait_limit = std::chrono::milliseconds(!plan_.captures && random.OneIn(4) ? 1 : 0);
  }
  if (random.OneIn(4)) options.release_threshold = random.Below(64) * kMiB;
  // Guard mode really writes its canaries, which makes it slow.
  account->guarded = options.guard = random.OneIn(60);
  options.shareable = account->kind == Kind::kDevice && !account->pages && random.OneIn(8);
  Result<Pool> pool = heap.Call([&] { return device.CreatePool(account->kind, options); });
  if (pool.code() == ErrorCode::kUnsupported) {
    options.max_size = 0;  // A vendor's pool from before CUDA 12.2.
    pool = device.CreatePool(account->kind, options);
  }
  account->pool = *pool;
  return account;
}

const std::shared_ptr<Account>& World::AnyAccount(Random& random) const {
  return accounts_[random.Below(accounts_.size())];
}

void World::ReplacePool(Random& random, Heap& heap) {
  sim::StopFailing();
  std::shared_ptr<Account>& account = accounts_[random.Below(accounts_.size())];
  heap.NoThrow([&] { account->pool.reset(); });
  account = NewAccount(random, heap);
  closed_a_pool_ = true;
}

bool World::Succeeded(const internal::Outcome& outcome, std::source_location where) const {
  if (outcome.ok()) return true;
  Check(plan_.failures && outcome.error().driver_code != 0, outcome.error().message, where);
  return false;
}

std::size_t World::SmallestPagesOf(const Account& account) const {
  std::size_t pages = 0;
  std::uintptr_t counted = 0;
  for (const auto& [base, entry] : live_) {
    if (entry.account != &account) continue;
    const std::uintptr_t end = (reinterpret_cast<std::uintptr_t>(entry.end) + kPage - 1) / kPage;
    pages += end - std::max(counted, reinterpret_cast<std::uintptr_t>(base) / kPage);
    counted = end;
  }
  return pages * kPage;
}

void World::CheckRefusal(const Account& account, const Error& error, std::size_t alignment) {
  if (error.code != ErrorCode::kOutOfMemory) {
    Check(plan_.failures && error.driver_code != 0, error.message);
    return;
  }
  // Mapped pages may refuse only if the live blocks and the request need more pages than the cap.
  const bool knowable = plan_.threads == 1 && !plan_.failures && !plan_.captures && !plan_.stalls &&
                        !plan_.heap_failures;
  if (!knowable || !account.pages || account.recapped || account.guarded || error.driver_code != 0)
    return;
  const std::size_t pages = (error.requested_bytes + std::min(alignment, kPage)) / kPage + 2;
  // Only a pool that can have the whole device may have made pages larger than the smallest.
  const std::size_t pinned = error.limit_bytes >= capacities_[account.device]
                                 ? account.waste.PinnedBytes()
                                 : SmallestPagesOf(account);
  Check(pinned + pages * kPage > error.limit_bytes,
        "out of memory while memory exists: " + error.message);
}

void World::Enter(const Block& block) {
  const std::lock_guard lock(mutex_);
  const auto next = live_.lower_bound(block.base);
  Check(next == live_.end() || next->first >= block.base + block.size, "two blocks overlap");
  Check(next == live_.begin() || std::prev(next)->second.end <= block.base, "two blocks overlap");
  live_.emplace_hint(next, block.base, Entry{block.base + block.size, block.account.get()});
  block.account->live_bytes += block.size;
  if (plan_.threads == 1 && !hide_blocks_) {
    block.account->waste.Allocated(block.base, block.size, block.lane);
  }
}

void World::Strike(const Block& block) {
  const std::lock_guard lock(mutex_);
  live_.erase(block.base);
  block.account->live_bytes -= block.size;
  if (plan_.threads == 1 && !hide_blocks_) block.account->waste.Freed(block.base);
}

// Guard mode keeps freed blocks in quarantine, and the driver cannot tell racing threads' pages
// apart.
void World::CheckWaste(Account& account, const WasteCheck::Request& request) const {
  if (plan_.threads > 1 || account.guarded || account.pool->strategy() != Strategy::kArena) return;
  account.waste.AfterRequest(*account.pool, account.pages, request);
}

void World::CheckStatistics() const {
  // A vendor's pool has no figure for its memory before CUDA 11.3, or when the query fails.
  bool adds_up = plan_.threads == 1 && !closed_a_pool_ && !plan_.leaks && !plan_.stalls;
  std::size_t reserved = 0;
  for (const auto& account : accounts_) {
    const Pool& pool = *account->pool;
    const PoolStats stats = pool.stats();
    const bool arena = pool.strategy() == Strategy::kArena;
    Check(pool.max_size() == 0 ||
              (arena ? stats.reserved_bytes : stats.live_bytes) <= pool.max_size(),
          "a pool exceeds its cap");
    reserved += stats.reserved_bytes;
    adds_up &= !pool.native() || (!plan_.failures && sim::LoadedDriver().AtLeast(1103, 0));
    if (plan_.threads > 1) continue;
    Check(stats.live_bytes == account->live_bytes, "live bytes differ from the ledger");
    Check(stats.peak_live_bytes >= stats.live_bytes, "the peak is below the live bytes");
    Check(!arena ||
              stats.reserved_bytes == stats.live_bytes + stats.pending_bytes + stats.cached_bytes,
          "a pool's figures do not add up");
  }
  const auto total = [](const sim::Ledger& held) {
    return held.device_bytes + held.pinned_bytes + held.managed_bytes;
  };
  if (!adds_up) return;
  const std::size_t held = total(sim::Held()) - total(before_);
  Check(reserved == held, "the pools have reserved " + std::to_string(reserved) +
                              " bytes, and the driver holds " + std::to_string(held));
}

void World::CheckFaults() {
  const std::vector<std::string> faults = sim::TakeFaults();
  if (!faults.empty()) Found(faults.front());
}

std::optional<Block> World::Exchange(std::optional<Block> block) {
  const std::lock_guard lock(mutex_);
  return std::exchange(left_behind_, std::move(block));
}

}  // namespace usmm::fuzz
