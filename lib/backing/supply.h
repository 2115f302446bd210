// Where a heap's memory comes from: mapped pages, or slabs. Each of these two supplies puts memory
// into a Stock and takes it out again, one call at a time, with the stock's mutex held.
#ifndef USMM_LIB_BACKING_SUPPLY_H_
#define USMM_LIB_BACKING_SUPPLY_H_

#include <cstddef>
#include <functional>

#include "absl/cleanup/cleanup.h"
#include "lib/base/mutex.h"
#include "lib/base/range.h"
#include "lib/placement/range_set.h"
#include "usmm/backend.h"

namespace usmm::internal {

// What a borrower lacks.
struct Need {
  std::size_t bytes = 0;
  std::size_t alignment = 1;
  Range tail;  // Free memory of its own, which adjoining memory would extend.
};

// How far one step of growth may go.
struct Allowance {
  std::size_t reserved = 0;
  std::size_t limit = 0;  // On reserved bytes.
  bool tight = false;     // Memory is short: take only the need, in pieces that can move.

  std::size_t room() const { return SaturatingSub(limit, reserved); }
};

// The error of growing by more than the allowance. It names no driver, and has the shortfall as its
// requested bytes.
inline Error NoRoom(std::size_t bytes, const Allowance& allowance) {
  Error error(ErrorCode::kOutOfMemory, "");
  error.requested_bytes = bytes - allowance.room();
  return error;
}

// What the supplies of one heap have in common.
struct Stock {
  RangeSet idle;  // Backed, lent to no one, and in use by no work.
  // Told of each page or slab as it comes from the driver, and just before it goes back.
  std::function<void(Range)> on_acquire;
  std::function<void(Range)> on_release;

  Mutex& mutex;  // Guards `idle`.

  // Other threads lend and return idle memory while the driver works.
  template <typename DriverCall>
  auto Unlocked(DriverCall call) {
    mutex.unlock();
    const absl::Cleanup relock = [this] { mutex.lock(); };
    return call();
  }

  // Gives back a page or slab whose granules are all idle. `give_back` says whether it has gone.
  template <typename DriverCall>
  Result<bool> Release(Range range, DriverCall give_back) {
    const Range usable = range.Granules();
    RangeSet::Node node = RangeSet::Node::New();
    if (!usable.empty()) idle.Erase(usable);
    absl::Cleanup keep = [&] {
      on_acquire(range);
      if (!usable.empty()) idle.Insert(usable, std::move(node));
    };
    on_release(range);
    Result<bool> given = Unlocked(give_back);
    if (given && *given) std::move(keep).Cancel();
    return given;
  }
};

}  // namespace usmm::internal

#endif  // USMM_LIB_BACKING_SUPPLY_H_
