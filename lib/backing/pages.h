// Memory as pages mapped into reserved addresses.
//
// Addresses are plentiful, so a request that fits no hole can always be placed above the rest, and
// paid for with idle pages released from the holes. That is a page move.
#ifndef USMM_LIB_BACKING_PAGES_H_
#define USMM_LIB_BACKING_PAGES_H_

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "lib/backing/supply.h"

namespace usmm::internal {

class Pages {
 public:
  // `capacity` is the most memory that the device could ever give.
  Pages(Backend& backend, PageMapper& mapper, std::size_t capacity, Stock& stock);
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  // Leaves what is still mapped.
  ~Pages();

  // Adds idle memory so that the need can be met. What a failure cannot give back stays idle.
  // kUnsupported if no addresses can be reserved.
  Result<void> Grow(const Need& need, const Allowance& allowance);
  // Gives idle memory back until `bytes` have gone or there is no more.
  Result<void> Release(std::size_t bytes);
  std::size_t reserved_bytes() const { return mapped_bytes_; }
  void ForEach(const std::function<void(Range)>& visit) const {
    for (const auto& [begin, page] : pages_) visit({begin, page.end});
  }

  std::size_t granularity() const { return granularity_; }
  // The end of the highest page.
  Address frontier() const { return pages_.empty() ? 0 : pages_.rbegin()->second.end; }

  // Covers the pages of now and of later.
  Result<void> SetPeerAccess(const std::shared_ptr<Backend>& peer, bool allowed);

 private:
  struct Page {
    Address end = 0;
    PageMapper::Page token = 0;
  };
  using PageMap = std::map<Address, Page>;

  // The fewest unmapped addresses that, with idle memory beside them, would meet the need.
  std::optional<Range> Plan(const Need& need) const;
  Result<void> ReserveAddresses(const Need& need);
  std::size_t ChoosePageSize(std::size_t bytes, const Allowance& allowance);
  // Maps all of `range` and adds it to the stock, or failing that, unmaps what it can again.
  Result<void> MapPages(Range range, std::size_t page_size);
  Result<void> MapPage(Range range);
  // The driver's part of that, which needs no lock.
  Result<PageMapper::Page> CreatePage(Range range) const;
  Result<void> UnmapPage(Address begin);

  Backend& backend_;
  PageMapper& mapper_;
  const std::size_t granularity_;
  const std::size_t capacity_;
  Stock& stock_;

  std::vector<Range> reservations_;
  RangeSet unmapped_;
  PageMap pages_;
  std::size_t mapped_bytes_ = 0;
  std::vector<std::shared_ptr<Backend>> peers_;

  // What the pool could reach, as of the last look at the device's free memory.
  std::size_t attainable_ = 0;
  std::size_t mapped_since_look_ = kUnlimited;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_BACKING_PAGES_H_
