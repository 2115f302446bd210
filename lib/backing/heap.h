// Owns an arena's addresses and the memory behind them, and lends both in whole granules. It knows
// nothing of streams: what is returned to it must be idle.
//
// All but the counters needs the owner's mutex. Grow, Release and SetPeerAccess let go of it while
// the driver works, so the owner has to keep them from running beside each other.
#ifndef USMM_LIB_BACKING_HEAP_H_
#define USMM_LIB_BACKING_HEAP_H_

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>

#include "absl/functional/function_ref.h"
#include "lib/backing/pages.h"
#include "lib/backing/slabs.h"
#include "lib/backing/supply.h"
#include "lib/base/relaxed.h"

namespace usmm::internal {

class Heap {
 public:
  struct Options {
    Kind kind = Kind::kDevice;
    Backing backing = Backing::kAuto;
    bool shareable = false;
    std::size_t capacity = 0;  // The most that the device could ever give.
  };

  Heap(Backend& backend, const Options& options, Mutex& mutex,
       std::function<void(Range)> on_acquire, std::function<void(Range)> on_release);

  // Offers `borrower` idle memory that meets the need, and up to `wanted` bytes in all if they lie
  // beside it. False if there is none. If the borrower fails or throws, the memory stays.
  Result<bool> Lend(const Need& need, std::size_t wanted,
                    absl::FunctionRef<Result<void>(const Extent&)> borrower);
  void Return(Range range) { stock_.idle.Insert(range); }
  Extent ExtentOf(Range range) const { return stock_.idle.ExtentOf(range); }

  // Reserves memory so that Lend can meet the need, with at most `limit` bytes reserved in all. If
  // the limit is what prevents that, the error is NoRoom.
  Result<void> Grow(const Need& need, std::size_t limit, bool tight);
  // Gives back idle memory until `bytes` have gone, and returns how many did. Unless `may_wait`, it
  // keeps what the driver would wait for the whole device to free.
  Result<std::size_t> Release(std::size_t bytes, bool may_wait);
  // Calls `on_release` for all of its memory, and gives none back.
  void Abandon() const;

  Result<void> SetPeerAccess(const std::shared_ptr<Backend>& peer, bool allowed);
  Range SlabAround(Address address) const { return slabs_.SlabAround(address); }
  bool release_would_wait() const { return slabs_.free_waits() && slabs_.AnyIdle(); }
  std::size_t idle_bytes() const { return stock_.idle.bytes(); }
  std::size_t largest_idle() const { return stock_.idle.Largest(); }

  std::size_t reserved_bytes() const { return reserved_bytes_; }
  std::size_t peak_reserved_bytes() const { return peak_reserved_bytes_; }
  void ResetPeak() { peak_reserved_bytes_ = reserved_bytes(); }

 private:
  Result<void> GrowEitherSupply(const Need& need, const Allowance& allowance);
  std::size_t CountReserved() const;
  void Recount();

  Stock stock_;
  std::optional<Pages> pages_;
  Slabs slabs_;
  const bool pages_only_;
  bool pages_work_ = false;
  Relaxed<std::size_t> reserved_bytes_;
  Relaxed<std::size_t> peak_reserved_bytes_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_BACKING_HEAP_H_
