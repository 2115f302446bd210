// The memory that belongs to no lane: it is backed, and no work uses it.
#ifndef USMM_LIB_BACKING_IDLE_MEMORY_H_
#define USMM_LIB_BACKING_IDLE_MEMORY_H_

#include <cstddef>
#include <map>
#include <vector>

#include "absl/functional/function_ref.h"
#include "lib/backing/supply.h"
#include "lib/base/mutex.h"
#include "lib/placement/range_set.h"

namespace usmm::internal {

// Thread-safe. All ranges are whole granules.
class IdleMemory {
  using Regions = std::map<Address, Zone>;  // By where they begin.

 public:
  using Borrower = absl::FunctionRef<Result<void>(const Extent&)>;

  // The host memory for one AddRegion.
  struct RegionNodes {
    Regions::node_type region = NewNode<Regions>();
    RangeSet::WallNodes walls = RangeSet::NewWalls();
  };

  explicit IdleMemory(bool needed_after_fork) : mutex_(needed_after_fork) {}

  // A region is a slab or a reservation of addresses. No range spans two. Neither call throws.
  void AddRegion(Range region, Zone zone, RegionNodes nodes);
  void RemoveRegion(Range region);
  // For a range in some region, idle or not.
  Zone ZoneOf(Range range) const;
  Extent ExtentOf(Range range) const;

  // With a node, it never throws.
  void Insert(Range range, RangeSet::Node node = RangeSet::Node());
  // Removes the range if all of it is idle.
  bool Take(Range range);
  bool Contains(Range range) const;
  // `range` lies in one region.
  std::size_t BytesIn(Range range) const;

  // Offers `borrower` memory that meets the need, by extending its `tail` if that serves, and up to
  // `wanted` bytes in all. False if there is none. If the borrower fails or throws, it stays idle.
  Result<bool> Lend(const Need& need, Range tail, std::size_t wanted, Borrower borrower);

  // By address.
  std::vector<Range> Ranges(Zone zone) const;
  std::size_t Largest() const;

 private:
  Zone FindZone(Range range) const USMM_REQUIRES(mutex_);

  mutable Mutex mutex_;
  Regions regions_ USMM_GUARDED_BY(mutex_);
  PerZone<RangeSet> ranges_ USMM_GUARDED_BY(mutex_);
};

}  // namespace usmm::internal

#endif  // USMM_LIB_BACKING_IDLE_MEMORY_H_
