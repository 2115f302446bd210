// Reduces a trace of any length to the few thousand figures that a page can show.
//
// Sums of bytes are doubles: the page's numbers are, and a damaged trace cannot overflow them.
#ifndef USMM_TOOLS_REPORT_SUMMARY_H_
#define USMM_TOOLS_REPORT_SUMMARY_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "tools/trace/reader.h"

namespace usmm::report {

inline constexpr std::size_t kMostGroups = 8;  // Colours that can be told apart.

struct Amount {
  void Add(std::size_t block_bytes) {
    ++blocks;
    bytes += static_cast<double>(block_bytes);
  }

  std::size_t blocks = 0;
  double bytes = 0;
};

// The moment with the most live bytes in one slice of the trace, so no spike is lost.
struct Sample {
  double at = 0;  // The slice's start: an event's number, or nanoseconds since the first.
  std::uint32_t line = 0;
  double reserved = 0;                        // The slice's most.
  std::array<double, kMostGroups> live = {};  // By group.
};

// A block on the address map, or neighbours too small to draw apart.
struct Run {
  double offset = 0;  // On the map, which leaves out addresses that the pools do not hold.
  double length = 0;
  std::uint64_t address = 0;
  Amount amount;
  std::uint32_t largest = 0;  // The block that gives the run its colour.
  bool after_jump = false;
};

// Blocks that have a tag, or a tag and a size, in common.
struct Family {
  std::uint32_t largest = 0;  // The first block of the greatest size.
  Amount all;
  Amount at_peak;
  Amount leaked;
};

struct Summary {
  // Blocks are coloured by their tags, or if there are none, by how long they live.
  std::vector<std::string> group_names;
  std::vector<std::uint8_t> group_of_block;

  std::vector<Sample> by_event;
  std::vector<Sample> by_time;  // Empty unless the trace has times, in order.
  std::vector<Run> address_map;
  std::array<Amount, 65> sizes = {};  // Entry n: above 2^(n-1) bytes, up to 2^n.

  Family total;
  std::vector<Family> tags;     // Those in use. The most bytes at the peak first.
  std::vector<Family> largest;  // By tag and size. The largest first.
  std::vector<Family> leaks;    // By tag, and untagged ones by size. The most bytes first.
};

Summary Summarize(const trace::Trace& trace);

}  // namespace usmm::report

#endif  // USMM_TOOLS_REPORT_SUMMARY_H_
