// The happens-before checker. It remembers, for each range of addresses or of offsets in a page,
// the last write and the reads since. Uses are checked when they are submitted, so no verdict
// depends on timing.
#ifndef USMM_TESTS_SIM_MODEL_CHECKER_H_
#define USMM_TESTS_SIM_MODEL_CHECKER_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>

#include "tests/sim/model/order.h"

namespace sim::model {

struct Range {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;

  std::size_t size() const { return end - begin; }
};

inline Range RangeOf(const void* address, std::size_t bytes) {
  const auto begin = reinterpret_cast<std::uintptr_t>(address);
  return {begin, begin + bytes};
}

struct Use {
  Range range;
  bool writes = false;
};

// The first entry that ends after `address`, in a map of disjoint ranges keyed by their start.
template <typename Map>
auto FirstEndingAfter(Map& map, std::uintptr_t address) {
  auto it = map.upper_bound(address);
  return it != map.begin() && std::prev(it)->second.end > address ? std::prev(it) : it;
}

class Checker {
 public:
  // Records a use at `at`, which follows `after`. Returns an earlier use that it races with.
  // A write with no point is the host's, which all later work follows.
  std::optional<Point> Record(const Use& use, const Point& at, const Clock& after);

 private:
  struct History {
    std::uintptr_t end = 0;
    Point write;
    Clock reads;
  };
  using Map = std::map<std::uintptr_t, History>;

  // Returns the first entry at or after `address`.
  Map::iterator SplitAt(std::uintptr_t address);

  Map ranges_;
};

}  // namespace sim::model

#endif  // USMM_TESTS_SIM_MODEL_CHECKER_H_
