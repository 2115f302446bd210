#include "lib/backing/slabs.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "lib/base/host_heap.h"
#include "lib/base/try.h"

namespace usmm::internal {
namespace {

constexpr std::size_t kStepsInPool = 16;
constexpr std::size_t kDriverPage = 2 * kMiB;  // What GPU drivers round an allocation to.
constexpr std::size_t kLargestStep = kGiB;
constexpr int kRisesOfAGrowingBuffer = 4;

}  // namespace

Slabs::Slabs(Backend& backend, Kind kind, bool shareable, IdleMemory& idle,
             const MemoryEvents& events)
    : memory_(backend, kind, shareable),
      idle_(idle),
      events_(events),
      on_device_(kind != Kind::kHost),
      mutex_(backend.survives_fork_and_exit()) {}

std::size_t Slabs::ChooseSize(const Need& need, std::size_t least,
                              const Allowance& allowance) const {
  if (allowance.tight) return least;
  // Requests that are small beside the pool share a slab, which keeps the driver's calls few. In a
  // pool whose slabs have proved too small to be reused, that also lessens the waste.
  const std::size_t pool = need.zone == kSmallZone ? small_zone_bytes_ : allowance.reserved;
  const std::size_t step =
      std::min({pool / kStepsInPool, kLargestStep, allowance.headroom + allowance.excess});
  std::size_t bytes = std::max<std::size_t>(step / least, 1) * least;
  // A buffer that keeps growing leaves a slab behind at each step, and a busy device takes none
  // back. With room to grow in each, they add up to a few times the largest.
  if (allowance.stranded && rises_in_a_row_ >= kRisesOfAGrowingBuffer && need.bytes > last_need_) {
    bytes += bytes / 2;
  }
  const bool whole_pages = on_device_ || need.zone == kSmallZone;
  return std::min(AlignUp(bytes, whole_pages ? kDriverPage : kGranule),
                  AlignDown(allowance.room(), kGranule));
}

Result<void> Slabs::Grow(const Need& need, const Allowance& allowance, std::vector<Range>& gained) {
  const std::size_t least =
      AlignUp(need.bytes, kGranule) + SaturatingSub(need.alignment, kGranule) + padding_;
  if (least > allowance.room()) return NoRoom(least, allowance);
  const std::size_t bytes = ChooseSize(need, least, allowance);

  SlabMap::node_type entry = NewNode<SlabMap>();
  IdleMemory::RegionNodes nodes;
  ReserveFor(gained, gained.size() + 1);
  USMM_ASSIGN(void* base, memory_.Allocate(bytes));
  const Range slab = {ToAddress(base), ToAddress(base) + bytes};
  const Range usable = slab.Granules();
  reserved_bytes_ += bytes;
  if (need.zone == kSmallZone) {
    small_zone_bytes_ += usable.empty() ? 0 : bytes;
  } else {
    rises_in_a_row_ = need.bytes > std::exchange(last_need_, need.bytes) ? rises_in_a_row_ + 1 : 0;
  }
  events_.on_acquire(slab);
  if (!usable.empty()) {
    idle_.AddRegion(usable, need.zone, std::move(nodes));
    gained.push_back(usable);
  }
  entry.key() = slab.begin;
  entry.mapped() = slab.end;
  {
    const Lock lock(mutex_);
    slabs_.insert(std::move(entry));
  }
  // Freeing a slab that does not serve could wait for the device. It stays for smaller requests.
  if (!usable.Fits(need.bytes, need.alignment)) padding_ = kGranule;
  return {};
}

// The smallest go first, being the likeliest to have been outgrown. One that will not go stays idle
// for the next time, and does not keep the others back.
Result<void> Slabs::Release(std::size_t bytes) {
  const std::size_t goal = SaturatingSub(reserved_bytes(), bytes);
  Result<void> outcome = memory_.FinishLeaving();
  std::vector<Range> idle = IdleSlabs();
  std::ranges::sort(idle, {}, [](Range slab) { return std::pair(slab.size(), slab.begin); });
  for (const Range& slab : idle) {
    if (reserved_bytes_ <= goal) break;
    const Result<bool> may_go_on = ReleaseSlab(slab);
    if (!may_go_on) outcome = may_go_on.error();
    if (may_go_on && !*may_go_on) break;
  }
  return outcome;
}

// False if the driver is still busy with an earlier slab.
Result<bool> Slabs::ReleaseSlab(Range slab) {
  const Range usable = slab.Granules();
  RangeSet::Node node = RangeSet::Node::New();
  if (!usable.empty() && !idle_.Take(usable)) return true;
  events_.on_release(slab);
  absl::Cleanup keep = [&] {
    events_.on_acquire(slab);
    if (!usable.empty()) idle_.Insert(usable, std::move(node));
  };
  USMM_ASSIGN(const bool gone, memory_.Free(slab));
  if (!gone) return false;
  std::move(keep).Cancel();
  reserved_bytes_ -= slab.size();
  if (!usable.empty() && idle_.ZoneOf(usable) == kSmallZone) small_zone_bytes_ -= slab.size();
  const Lock lock(mutex_);
  slabs_.erase(slab.begin);
  if (!usable.empty()) idle_.RemoveRegion(usable);
  return true;
}

bool Slabs::IsIdle(Range slab) const {
  return slab.Granules().empty() || idle_.Contains(slab.Granules());
}

std::vector<Range> Slabs::IdleSlabs() const {
  std::vector<Range> idle;
  const Lock lock(mutex_);
  for (const auto& [begin, end] : slabs_) {
    if (IsIdle({begin, end})) idle.push_back({begin, end});
  }
  return idle;
}

bool Slabs::AnyIdle() const {
  const Lock lock(mutex_);
  return memory_.leaving_bytes() > 0 || std::ranges::any_of(slabs_, [this](const auto& slab) {
           return IsIdle({slab.first, slab.second});
         });
}

void Slabs::Abandon() const {
  const Lock lock(mutex_);
  for (const auto& [begin, end] : slabs_) events_.on_release({begin, end});
}

Range Slabs::SlabAround(Address address) const {
  const Lock lock(mutex_);
  const auto next = slabs_.upper_bound(address);
  if (next == slabs_.begin()) return {};
  const auto& [begin, end] = *std::prev(next);
  return address < end ? Range{begin, end} : Range();
}

}  // namespace usmm::internal
