#include "tools/report/summary.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <map>
#include <utility>

namespace usmm::report {
namespace {

using trace::Block;
using trace::Trace;

constexpr double kSlices = 1000;
constexpr double kFinestRun = 1.0 / 8000;  // Of the address map: about a pixel.
constexpr std::size_t kLargestShown = 12;

bool LiveAtPeak(const Trace& trace, const Block& block) {
  return block.alloc_event <= trace.peak_event && trace.peak_event < block.free_event;
}

void Join(const Trace& trace, std::uint32_t index, Family& family) {
  const Block& block = trace.blocks[index];
  if (family.all.blocks == 0 || block.bytes > trace.blocks[family.largest].bytes) {
    family.largest = index;
  }
  family.all.Add(block.bytes);
  if (LiveAtPeak(trace, block)) family.at_peak.Add(block.bytes);
  if (block.free_event == trace::kNeverFreed) family.leaked.Add(block.bytes);
}

std::vector<Family> Ranked(const std::vector<Family>& families, Amount Family::* measure) {
  std::vector<std::pair<double, std::size_t>> order;
  for (std::size_t i = 0; i < families.size(); ++i) {
    if (families[i].all.blocks != 0) order.emplace_back(-(families[i].*measure).bytes, i);
  }
  std::sort(order.begin(), order.end());
  std::vector<Family> ranked;
  ranked.reserve(order.size());
  for (const auto& [key, i] : order) ranked.push_back(families[i]);
  return ranked;
}

void CountBlocks(const Trace& trace, Summary& summary) {
  using BySizeAndTag = std::map<std::pair<std::size_t, std::uint32_t>, Family, std::greater<>>;
  BySizeAndTag largest;
  BySizeAndTag leaks;
  summary.tags.resize(trace.tags.size());
  for (std::uint32_t i = 0; i < trace.blocks.size(); ++i) {
    const Block& block = trace.blocks[i];
    summary.sizes[block.bytes == 0 ? 0 : std::bit_width(block.bytes - 1)].Add(block.bytes);
    Join(trace, i, summary.total);
    Join(trace, i, summary.tags[block.tag]);
    if (largest.size() < kLargestShown || block.bytes >= largest.rbegin()->first.first) {
      Join(trace, i, largest[{block.bytes, block.tag}]);
      if (largest.size() > kLargestShown) largest.erase(std::prev(largest.end()));
    }
    if (block.free_event == trace::kNeverFreed) {
      Join(trace, i, leaks[{block.tag == 0 ? block.bytes : 0, block.tag}]);
    }
  }
  for (const auto& [key, family] : largest) summary.largest.push_back(family);
  for (const auto& [key, family] : leaks) summary.leaks.push_back(family);
  summary.tags = Ranked(summary.tags, &Family::at_peak);
  summary.leaks = Ranked(summary.leaks, &Family::leaked);
}

void GroupByTag(const Trace& trace, Summary& summary) {
  const bool all_fit = summary.tags.size() <= kMostGroups;
  const std::size_t named = all_fit ? summary.tags.size() : kMostGroups - 1;
  std::vector<std::uint8_t> group_of_tag(trace.tags.size(), named);
  for (std::size_t group = 0; group < named; ++group) {
    const std::uint32_t tag = trace.blocks[summary.tags[group].largest].tag;
    group_of_tag[tag] = group;
    summary.group_names.push_back(trace.tags[tag]);
  }
  if (!all_fit) summary.group_names.emplace_back("other tags");
  for (const Block& block : trace.blocks) summary.group_of_block.push_back(group_of_tag[block.tag]);
}

void GroupByLifetime(const Trace& trace, Summary& summary) {
  summary.group_names = {"never freed", "lives 1,000 events or more", "100 to 999 events",
                         "under 100 events"};
  for (const Block& block : trace.blocks) {
    const std::uint32_t life = block.free_event - block.alloc_event;
    const bool freed = block.free_event != trace::kNeverFreed;
    summary.group_of_block.push_back(freed ? 1 + (life < 1000) + (life < 100) : 0);
  }
}

// `position` gives each event's place on the axis. It starts at 0 and never falls.
template <typename Position>
std::vector<Sample> Timeline(const Trace& trace, const Summary& summary, Position position) {
  std::vector<Sample> samples;
  const double slice = position(trace.events.size() - 1) / kSlices;
  double slice_end = -1;
  double slice_peak = 0;
  double total = 0;
  Sample now;
  for (std::size_t i = 0; i < trace.events.size(); ++i) {
    const trace::Event& event = trace.events[i];
    const double at = position(i);
    // Without this, a slice's peak would be drawn across the pause that follows it.
    if (at > slice_end + slice && i > 0) {
      now.at = slice_end;
      samples.push_back(now);
    }

    const auto bytes = static_cast<double>(trace.blocks[event.block].bytes);
    const double change = event.op == trace::Op::kAlloc ? bytes : -bytes;
    total += change;
    now.live[summary.group_of_block[event.block]] += change;
    now.at = at;
    now.line = event.line;
    if (!trace.layout.reserved_bytes.empty()) {
      now.reserved = static_cast<double>(trace.layout.reserved_bytes[i]);
    }

    if (at > slice_end || i + 1 == trace.events.size()) {
      samples.push_back(now);
      slice_end = at + slice;
      slice_peak = total;
    }
    Sample& sample = samples.back();
    sample.reserved = std::max(sample.reserved, now.reserved);
    if (total > slice_peak) {
      sample.line = now.line;
      sample.live = now.live;
      slice_peak = total;
    }
  }
  return samples;
}

std::vector<Run> AddressMap(const Trace& trace) {
  std::vector<std::pair<std::uint64_t, std::uint32_t>> live;
  for (std::uint32_t i = 0; i < trace.layout.addresses.size(); ++i) {
    if (LiveAtPeak(trace, trace.blocks[i])) live.emplace_back(trace.layout.addresses[i], i);
  }
  if (live.empty()) return {};
  std::sort(live.begin(), live.end());

  // A gap that is wider than all idle memory together must hold addresses with nothing behind them.
  const std::uint64_t reserved = trace.layout.reserved_bytes[trace.peak_event];
  const std::uint64_t widest_gap = reserved - std::min(reserved, trace.peak_live_bytes);
  const auto gap_before = [&](std::size_t i) -> std::uint64_t {
    if (i == 0) return 0;
    const std::uint64_t end = live[i - 1].first + trace.blocks[live[i - 1].second].bytes;
    return live[i].first - std::min(end, live[i].first);
  };
  auto span = static_cast<double>(trace.peak_live_bytes);
  for (std::size_t i = 0; i < live.size(); ++i) {
    if (gap_before(i) <= widest_gap) span += static_cast<double>(gap_before(i));
  }

  std::vector<Run> runs;
  double offset = 0;
  for (std::size_t i = 0; i < live.size(); ++i) {
    const auto [address, index] = live[i];
    const std::size_t bytes = trace.blocks[index].bytes;
    const bool jump = gap_before(i) > widest_gap;
    const double begin = offset + (jump ? 0 : static_cast<double>(gap_before(i)));
    offset = begin + static_cast<double>(bytes);
    if (runs.empty() || offset - runs.back().offset > span * kFinestRun) {
      runs.push_back({begin, 0, address, {}, index, false});
    }
    Run& run = runs.back();
    run.length = offset - run.offset;
    run.amount.Add(bytes);
    run.after_jump |= jump;
    if (bytes > trace.blocks[run.largest].bytes) run.largest = index;
  }
  return runs;
}

}  // namespace

Summary Summarize(const Trace& trace) {
  Summary summary;
  if (trace.events.empty()) return summary;
  CountBlocks(trace, summary);
  const bool tagged = summary.tags.size() > 1 || trace.blocks[0].tag != 0;
  (tagged ? GroupByTag : GroupByLifetime)(trace, summary);
  summary.by_event = Timeline(trace, summary, [](std::size_t i) { return static_cast<double>(i); });
  const std::vector<double>& times = trace.nanoseconds;
  if (!times.empty() && times.front() < times.back() && std::ranges::is_sorted(times)) {
    summary.by_time = Timeline(trace, summary, [&](std::size_t i) { return times[i] - times[0]; });
  }
  summary.address_map = AddressMap(trace);
  return summary;
}

}  // namespace usmm::report
