#include "lib/arena/owner_map.h"

#include <algorithm>

#include "lib/base/system.h"
#include "lib/base/try.h"

namespace usmm::internal {

Result<void> OwnerMap::Set(Range granules, Lane* lane) {
  if (granules.end > kAddressLimit) {
    return Error(ErrorCode::kUnsupported,
                 "the backend returned an address of more than 48 bits; use the driver strategy");
  }
  for (Address begin = granules.begin, end = 0; begin < granules.end; begin = end) {
    end = std::min(granules.end, AlignUp(begin + 1, Address{1} << kLeafShift));
    std::atomic<Leaf*>& root = root_[begin >> kLeafShift];
    Leaf* leaf = root.load();
    if (leaf == nullptr && lane == nullptr) continue;
    if (leaf == nullptr) {
      USMM_ASSIGN(void* zeros, system::Map(sizeof(Leaf), alignof(Leaf)));
      if (root.compare_exchange_strong(leaf, static_cast<Leaf*>(zeros))) {
        leaf = static_cast<Leaf*>(zeros);
      } else {
        system::Unmap(zeros, sizeof(Leaf));
      }
    }
    for (std::size_t slot = SlotOf(begin), last = SlotOf(end - 1); slot <= last; ++slot) {
      (*leaf)[slot].store(lane, std::memory_order_release);
    }
  }
  return {};
}

}  // namespace usmm::internal
