// Memory as pages mapped into reserved addresses.
//
// Addresses are plentiful, so a request that fits no hole can always be placed somewhere else, and
// paid for with pages that hold no block. That is a page move.
#ifndef USMM_LIB_BACKING_PAGES_H_
#define USMM_LIB_BACKING_PAGES_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "lib/backing/address_space.h"
#include "lib/backing/idle_memory.h"
#include "lib/backing/page_plan.h"
#include "lib/backing/page_table.h"
#include "lib/backing/supply.h"

namespace usmm::internal {

// Not thread-safe.
class Pages {
 public:
  // `capacity` is the most memory that the device could ever give.
  Pages(Backend& backend, PageMapper& mapper, std::size_t capacity, IdleMemory& idle,
        const MemoryEvents& events);
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  // Leaves what is still mapped.
  ~Pages();

  // As those of Heap. Grow is kUnsupported if no addresses can be reserved.
  Result<std::size_t> Grow(const Need& need, const Allowance& allowance, const Holdings& holdings,
                           std::vector<Range>& gained);
  Result<void> Release(std::size_t bytes);

  PageTable& table() { return table_; }
  const PageTable& table() const { return table_; }
  std::size_t granularity() const { return granularity_; }

 private:
  // Free memory, and who has it.
  struct Piece {
    Range range;
    std::optional<Zone> held_in;  // Empty if it is idle.
  };

  // By address.
  std::vector<Piece> FreePieces(const Holdings* holdings) const;
  std::vector<SparePage> SparePagesIn(const std::vector<Piece>& pieces) const;
  std::vector<Span> SpansFor(Zone zone, const Holdings& holdings) const;
  Result<PagePlan> Plan(const Need& need, const Allowance& allowance, const Holdings& holdings,
                        const std::vector<Piece>& movable);
  void ShapeLastPage(const Need& need, PagePlan& plan, const std::vector<Span>& spans,
                     const Allowance& allowance) const;

  std::size_t ChoosePageSize(const Need& need, const Allowance& allowance);
  Result<void> CreatePages(const std::vector<Range>& ranges, std::size_t page_size,
                           std::vector<Range>& gained);
  Result<void> MovePage(const PagePlan::Move& move, const std::vector<Piece>& pieces,
                        const Holdings& holdings, std::vector<Range>& gained);
  void CheckInvariants();

  Backend& backend_;
  PageMapper& mapper_;
  const std::size_t granularity_;
  const std::size_t capacity_;
  IdleMemory& idle_;
  AddressSpace addresses_;
  PageTable table_;

  // What the pool could reach, as of the last look at the device's free memory.
  std::size_t attainable_ = 0;
  std::size_t mapped_since_look_ = kUnlimited;
  std::size_t changes_ = 0;  // Calls of Grow and Release.
};

}  // namespace usmm::internal

#endif  // USMM_LIB_BACKING_PAGES_H_
