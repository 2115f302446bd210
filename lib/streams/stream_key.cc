#include "lib/streams/stream_key.h"

#include <vector>

#include "lib/base/at_load.h"
#include "lib/base/host_heap.h"
#include "lib/base/mutex.h"

namespace usmm::internal {
namespace {

// Streams beyond the number of slots share the last. That costs them hits, and nothing else.
constexpr std::uint32_t kLastSlot = (1 << kStreamSlotBits) - 1;

struct Slots {
  Mutex mutex;
  std::uint32_t issued USMM_GUARDED_BY(mutex) = 0;           // Slot 0 is kNoStream's.
  std::vector<std::uint32_t> vacant USMM_GUARDED_BY(mutex);  // It has room for all.
};

Slots& TheSlots() {
  static Slots& slots = *new Slots;
  return slots;
}

USMM_CREATE_AT_LOAD(TheSlots());

}  // namespace

StreamKey AcquireStreamKey(std::uint64_t serial) {
  Slots& slots = TheSlots();
  const Lock lock(slots.mutex);
  if (slots.vacant.empty()) {
    if (slots.issued + 1 == kLastSlot) return serial << kStreamSlotBits | kLastSlot;
    ReserveFor(slots.vacant, slots.issued + 1);
    slots.vacant.push_back(++slots.issued);
  }
  const StreamKey key = serial << kStreamSlotBits | slots.vacant.back();
  slots.vacant.pop_back();
  return key;
}

void ReleaseStreamKey(StreamKey key) {
  Slots& slots = TheSlots();
  const Lock lock(slots.mutex);
  if (const std::uint32_t slot = key & kLastSlot; slot != kLastSlot) slots.vacant.push_back(slot);
}

}  // namespace usmm::internal
