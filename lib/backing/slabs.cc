#include "lib/backing/slabs.h"

#include <algorithm>
#include <iterator>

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

  USMM_ASSIGN(void* base, stock_.Unlocked([&] { return memory_.Allocate(bytes); }));
  const Range slab = {ToAddress(base), ToAddress(base) + bytes};
  const Range usable = slab.Granules();
  slabs_[slab.begin] = slab.end;
  reserved_bytes_ += bytes;
  stock_.on_acquire(slab);
  if (!usable.empty()) {
    stock_.idle.AddRegion(usable);
    stock_.idle.Insert(usable);
  }
  if (usable.Fits(need.bytes, need.alignment)) return {};

  // Freeing the slab could wait for the device. It stays for smaller requests or a later release.
  padding_ = kGranule;
  return Grow(need, {allowance.reserved + bytes, allowance.limit, allowance.tight});
}

Result<void> Slabs::Release(std::size_t bytes) {
  const std::size_t goal = SaturatingSub(reserved_bytes_, bytes);
  for (auto it = slabs_.begin(); it != slabs_.end() && reserved_bytes_ > goal;) {
    const Range slab = {it->first, it->second};
    const Range usable = slab.Granules();
    if (!usable.empty() && stock_.idle.Around(usable.begin) != usable) {
      ++it;
      continue;
    }
    USMM_TRY(
        stock_.Release(slab, [&] { return memory_.Free(ToPointer(slab.begin), slab.size()); }));
    if (!usable.empty()) stock_.idle.RemoveRegion(usable);
    reserved_bytes_ -= slab.size();
    it = slabs_.erase(it);
  }
  return {};
}

Range Slabs::SlabAround(Address address) const {
  const auto slab = std::prev(slabs_.upper_bound(address));
  return {slab->first, slab->second};
}

}  // namespace usmm::internal
