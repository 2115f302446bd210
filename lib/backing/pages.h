// Memory as pages mapped into reserved addresses.
//
// Addresses are plentiful, so a request that fits no hole can always be placed above the rest, and
// paid for with idle pages released from the holes. That is a page move.
#ifndef USMM_LIB_BACKING_PAGES_H_
#define USMM_LIB_BACKING_PAGES_H_

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "lib/backing/supply.h"

namespace usmm::internal {

class Pages final : public Supply {
 public:
  // `capacity` is the most memory that the device could ever give.
  Pages(Backend& backend, PageMapper& mapper, std::size_t capacity, Stock& stock);
  // Leaves what is still mapped.
  ~Pages() override;

  // kUnsupported if no addresses can be reserved.
  Result<void> Grow(const Need& need, const Allowance& allowance) override;
  Result<void> Release(std::size_t bytes) override;
  std::size_t reserved_bytes() const override { return mapped_bytes_; }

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
