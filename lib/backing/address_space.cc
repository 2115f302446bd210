#include "lib/backing/address_space.h"

#include <algorithm>
#include <atomic>

#include "lib/base/host_heap.h"
#include "lib/base/system.h"

namespace usmm::internal {
namespace {

constexpr std::size_t kAddressesPerByte = 4;
constexpr std::size_t kFirstSmallRegion = 4 * kGiB;
// Beyond this share of the process's addresses, pools reserve only as they grow.
constexpr std::size_t kSharesInProcess = 8;

constinit std::atomic<std::size_t> g_reserved_addresses = 0;

}  // namespace

std::size_t AddressSpace::BytesToReserve(const Need& need, std::size_t limit) const {
  std::size_t so_far = 0;
  for (const Region& region : regions_)
    so_far += region.zone == need.zone ? region.range.size() : 0;
  std::size_t generous = kAddressesPerByte * limit;
  if (need.zone == kSmallZone) generous = std::min(limit, std::max(kFirstSmallRegion, so_far));
  // Each pool takes at most half of what is left of the share, so that later ones get some too.
  const std::size_t share = system::AddressSpaceLimit() / kSharesInProcess;
  const std::size_t available = SaturatingSub(share, g_reserved_addresses) / 2;
  return std::min(generous, std::max({available, so_far / 2, 2 * kMiB}));
}

Result<Range> AddressSpace::Extend(const Need& need, std::size_t limit) {
  const std::size_t least =
      AlignUp(need.bytes + SaturatingSub(need.alignment, granularity_), granularity_);
  ReserveFor(regions_, regions_.size() + 1);
  for (std::size_t bytes = BytesToReserve(need, limit);; bytes /= 4) {
    bytes = std::max(least, AlignUp(bytes, granularity_));
    // The last unit stays unused, since no block may span two reservations.
    const Result<void*> base =
        mapper_.Reserve(bytes + granularity_, std::max(granularity_, 2 * kMiB));
    if (base) {
      g_reserved_addresses += bytes;
      regions_.push_back({{ToAddress(*base), ToAddress(*base) + bytes}, need.zone});
      return regions_.back().range;
    }
    if (bytes == least) {
      Error error = base.error();
      error.code = ErrorCode::kUnsupported;
      return error;
    }
  }
}

void AddressSpace::RemoveIf(absl::FunctionRef<bool(Range)> is_unused) {
  std::erase_if(regions_, [&](const Region& region) {
    if (!is_unused(region.range)) return false;
    mapper_.Unreserve(ToPointer(region.range.begin), region.range.size() + granularity_);
    g_reserved_addresses -= region.range.size();
    return true;
  });
}

}  // namespace usmm::internal
