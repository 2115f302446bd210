// Which physical page is mapped at which addresses.
//
// A move waits for no one. The page is mapped at its new address at once, and its old address is
// unmapped later, when the work that may use it has finished. Work queued before the move uses the
// old address and later work the new one, in the stream order that makes any reuse safe.
#ifndef USMM_LIB_BACKING_PAGE_TABLE_H_
#define USMM_LIB_BACKING_PAGE_TABLE_H_

#include <cstddef>
#include <map>
#include <memory>
#include <vector>

#include "lib/backing/supply.h"
#include "lib/placement/range_set.h"
#include "lib/streams/deferred.h"

namespace usmm::internal {

// Not thread-safe. Addresses may use all 64 bits. A call that fails or throws has changed nothing,
// unless it says otherwise. Destroying the table leaves what is mapped.
class PageTable {
 public:
  PageTable(PageMapper& mapper, const MemoryEvents& events) : mapper_(mapper), events_(events) {}

  // Makes a page at vacant addresses.
  Result<void> Create(Range at);
  // Gives a page's memory back. No work may be using it. False, with nothing done, if it still has
  // an old address.
  Result<bool> Release(Address page);
  // Maps a page at vacant addresses instead. Its old ones stay mapped until `after` has passed. If
  // the backend cannot map a page twice, that must be so already, and a failure may lose the page.
  Result<void> Move(Address page, Address to, const Points& after);
  // Makes the old addresses vacant whose work has finished.
  Result<void> UnmapOldAddresses();

  // Covers the pages of now and of later. After a failure, some may have been changed.
  Result<void> SetPeerAccess(const std::shared_ptr<Backend>& peer, bool allowed);

  std::size_t bytes() const { return bytes_; }
  std::size_t old_address_bytes() const { return old_addresses_.bytes(); }
  bool IsVacant(Range range) const { return !mapped_.Overlaps(range); }
  bool HasPageAt(Address address) const { return pages_.contains(address); }
  // The pages that lie wholly inside `range`, by address.
  std::vector<Range> PagesWithin(Range range) const;
  // The parts of `range` that are neither a page's address nor an old one.
  std::vector<Range> VacantWithin(Range range) const;
  // Calls on_release for all that is mapped.
  void Abandon() const;
  // Linear time.
  bool IsConsistent() const;

 private:
  struct Physical {
    PageMapper::Page handle = 0;
    std::size_t bytes = 0;
    int old_addresses = 0;
  };
  struct OldAddress {
    Range range;
    Physical* page = nullptr;  // Its node stays in place while this exists.
  };
  using Pages = std::map<Address, Physical>;

  Result<void> Map(Range range, PageMapper::Page page);
  Result<void> Unmap(Range range);

  PageMapper& mapper_;
  const MemoryEvents& events_;
  Pages pages_;
  Deferred<OldAddress> old_addresses_;
  RangeSet mapped_;  // The addresses of both.
  std::size_t bytes_ = 0;
  std::vector<std::shared_ptr<Backend>> peers_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_BACKING_PAGE_TABLE_H_
