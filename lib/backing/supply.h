// What the heap and its two supplies, pages and slabs, say to each other.
#ifndef USMM_LIB_BACKING_SUPPLY_H_
#define USMM_LIB_BACKING_SUPPLY_H_

#include <cstddef>
#include <functional>
#include <optional>
#include <vector>

#include "lib/base/range.h"
#include "lib/placement/zone.h"
#include "lib/streams/timeline.h"
#include "usmm/backend.h"

namespace usmm::internal {

// The place that a request lacks.
struct Need {
  std::size_t bytes = 0;
  std::size_t alignment = 1;
  Zone zone = kLargeZone;
};

// How far one step of growth may go.
struct Allowance {
  std::size_t reserved = 0;
  std::size_t limit = 0;     // On reserved bytes.
  std::size_t headroom = 0;  // The growth that the waste rule allows. Idle pages pay for the rest.
  // Memory has run out: take only the need, in small pages.
  bool tight = false;
  // Many streams share the pool, and leave its memory in many pieces.
  bool scattered = false;
  // Slabs that hold no block could not go back to pay for the growth.
  bool stranded = false;
  // What growth for a small block is rounded to.
  std::size_t small_page = 2 * kMiB;
  // How far the pool was beyond the rule, before any slabs went back.
  std::size_t excess = 0;

  std::size_t room() const { return SaturatingSub(limit, reserved); }
};

// The free memory of the one who has the need, which its own earlier work may still be using.
struct Holdings {
  PerZone<std::vector<Range>> free;
  // Takes some of those granules from their holder and returns what they wait for, or nullopt if
  // it cannot have them any more. If the function itself is null, the holdings must not move.
  std::function<std::optional<Points>(Range, Zone)> surrender;
};

// Told of each page or slab as its addresses come into use, and just before that ends.
struct MemoryEvents {
  std::function<void(Range)> on_acquire = [](Range) {};
  std::function<void(Range)> on_release = [](Range) {};
};

// The error of growing by more than the limit allows. It names no driver, and has the shortfall as
// its requested bytes.
inline Error NoRoom(std::size_t bytes, const Allowance& allowance) {
  Error error(ErrorCode::kOutOfMemory, "");
  error.requested_bytes = bytes - allowance.room();
  return error;
}

}  // namespace usmm::internal

#endif  // USMM_LIB_BACKING_SUPPLY_H_
