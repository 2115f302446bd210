#include "lib/backing/slabs.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "lib/base/host_heap.h"
#include "lib/base/try.h"

namespace usmm::internal {
namespace {

constexpr std::size_t kStepsInPool = 8;
constexpr std::size_t kSmallestSlab = 2 * kMiB;  // What GPU drivers round an allocation to.
constexpr std::size_t kLargestStep = 256 * kMiB;

}  // namespace

Result<void> Slabs::Grow(const Need& need, const Allowance& allowance) {
  const std::size_t least =
      AlignUp(need.bytes, kGranule) + SaturatingSub(need.alignment, kGranule) + padding_;
  if (least > allowance.room()) return NoRoom(least, allowance);
  const std::size_t step = std::min(allowance.reserved / kStepsInPool, kLargestStep);
  const std::size_t bytes = allowance.tight
                                ? least
                                : std::min(AlignUp(std::max(least, step), kSmallestSlab),
                                           AlignDown(allowance.room(), kGranule));

  SlabMap::node_type entry = NewNode<SlabMap>();
  RangeSet::WallNodes walls = RangeSet::NewWalls();
  RangeSet::Node node = RangeSet::Node::New();
  USMM_ASSIGN(void* base, stock_.Unlocked([&] { return memory_.Allocate(bytes); }));
  const Range slab = {ToAddress(base), ToAddress(base) + bytes};
  const Range usable = slab.Granules();
  entry.key() = slab.begin;
  entry.mapped() = slab.end;
  slabs_.insert(std::move(entry));
  reserved_bytes_ += bytes;
  stock_.on_acquire(slab);
  if (!usable.empty()) {
    stock_.idle.AddRegion(usable, std::move(walls));
    stock_.idle.Insert(usable, std::move(node));
  }
  if (usable.Fits(need.bytes, need.alignment)) return {};

  // Freeing the slab could wait for the device. It stays for smaller requests or a later release.
  padding_ = kGranule;
  return Grow(need, {allowance.reserved + bytes, allowance.limit, allowance.tight});
}

// A slab that will not go stays idle for the next time, and does not keep the others back.
Result<void> Slabs::Release(std::size_t bytes) {
  const std::size_t goal = SaturatingSub(reserved_bytes(), bytes);
  Result<void> outcome = stock_.Unlocked([this] { return memory_.FinishLeaving(); });
  for (auto next = slabs_.begin(); next != slabs_.end() && reserved_bytes_ > goal;) {
    const auto entry = next++;
    const Range slab = {entry->first, entry->second};
    if (!IsIdle(slab)) continue;
    const Result<bool> released = stock_.Release(slab, [&] { return memory_.Free(slab); });
    if (!released) {
      outcome = released.error();
      continue;
    }
    if (!*released) break;
    if (!slab.Granules().empty()) stock_.idle.RemoveRegion(slab.Granules());
    reserved_bytes_ -= slab.size();
    slabs_.erase(entry);
  }
  return outcome;
}

bool Slabs::IsIdle(Range slab) const {
  const Range usable = slab.Granules();
  return usable.empty() || stock_.idle.Around(usable.begin) == usable;
}

bool Slabs::AnyIdle() const {
  return memory_.leaving_bytes() > 0 ||
         std::any_of(slabs_.begin(), slabs_.end(),
                     [this](const auto& slab) { return IsIdle({slab.first, slab.second}); });
}

Range Slabs::SlabAround(Address address) const {
  const auto slab = std::prev(slabs_.upper_bound(address));
  return {slab->first, slab->second};
}

}  // namespace usmm::internal
