// Where to put a block that fits no free range, and which pages to put there. Pure functions.
#ifndef USMM_LIB_BACKING_PAGE_PLAN_H_
#define USMM_LIB_BACKING_PAGE_PLAN_H_

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "lib/backing/supply.h"

namespace usmm::internal {

// Addresses that the block may use. Spans that touch lie in one region, so a block may cross them.
struct Span {
  Range range;
  bool vacant = false;  // Or else it is free memory.
};

// A page that holds no block.
struct SparePage {
  Range range;
  std::size_t hole_bytes = 0;  // Of the free range around it.
};

struct PagePlan {
  struct Move {
    Range page;
    Address to = 0;
  };

  Range window;  // The block's addresses.
  std::vector<Move> moves;
  std::vector<Range> growth;  // What is left for new pages to fill.
  std::size_t growth_bytes = 0;
};

// Puts the pages of small holes first.
void SortByPreference(std::vector<SparePage>& pages);

// Chooses the window that lacks the least memory, and moves spare pages there until the growth is
// within `headroom`, or none is left. `spans` are disjoint and sorted, and vacant ones are aligned
// to `granularity`. Empty if no window fits.
std::optional<PagePlan> PlanPages(const Need& need, std::span<const Span> spans,
                                  std::vector<SparePage> spare, std::size_t headroom,
                                  std::size_t granularity);

}  // namespace usmm::internal

#endif  // USMM_LIB_BACKING_PAGE_PLAN_H_
