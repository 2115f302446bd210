#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "tools/command/print.h"
#include "usmm/text.h"

namespace usmm::command {
namespace {

using absl::StrCat;
using Table = std::vector<std::vector<std::string>>;

// The last cell of a row is not padded, so a long one widens no column.
std::string Align(const Table& table, const char* indent = "") {
  std::vector<std::size_t> widths;
  for (const auto& row : table) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i + 1 < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : table) {
    text += indent;
    for (std::size_t i = 0; i + 1 < row.size(); ++i) {
      absl::StrAppendFormat(&text, "%-*s  ", widths[i], row[i]);
    }
    absl::StrAppend(&text, row.back(), "\n");
  }
  return text;
}

std::string Size(std::size_t bytes) {
  return bytes < 1024 ? FormatSize(bytes) : StrCat(FormatSize(bytes), " (", bytes, " bytes)");
}

std::string AbilityList(const Abilities& abilities) {
  std::vector<std::string> names;
  for (const auto& [has, name] : {std::pair{abilities.page_mapping, "page mapping"},
                                  {abilities.driver_pools, "driver pools"},
                                  {abilities.graph_capture, "graph capture"},
                                  {abilities.sharing, "sharing"},
                                  {abilities.oversubscription, "oversubscription"}}) {
    if (has) names.emplace_back(name);
  }
  return names.empty() ? "none" : absl::StrJoin(names, ", ");
}

std::string PeakReserved(std::size_t reserved, std::size_t live) {
  if (live == 0) return Size(reserved);
  return absl::StrFormat("%s, %.3f x peak live", Size(reserved),
                         static_cast<double>(reserved) / static_cast<double>(live));
}

}  // namespace

std::string ToText(const DeviceList& list) {
  std::vector<std::string> sections;
  for (const DeviceInfo& device : list.devices) {
    Table table = {{"global memory", Size(device.global_mem_size)}};
    for (const Kind kind : kAllKinds) {
      const std::size_t limit = device.max_alloc_size[kind];
      table.push_back(
          {StrCat("max ", ToString(kind), " block"), limit ? Size(limit) : "unsupported"});
    }
    table.push_back({"local memory", Size(device.local_mem_size)});
    table.push_back({"default alignment", Size(device.default_alignment)});
    table.push_back({"abilities", AbilityList(device.abilities)});
    if (!device.driver.empty()) table.push_back({"driver", device.driver});
    sections.push_back(StrCat(device.id, ": ", device.name, "\n", Align(table, "  ")));
  }
  std::string missing;
  for (const auto& [backend, reason] : list.unavailable) {
    absl::StrAppend(&missing, backend, " is unavailable: ", reason, "\n");
  }
  if (!missing.empty()) sections.push_back(missing);
  return absl::StrJoin(sections, "\n");
}

std::string ToText(const Replayed& replayed) {
  const replay::Outcome& outcome = replayed.outcome;
  // Figures of part of a trace would pass for those of the whole. The error has its own.
  if (outcome.failure) return "";

  Table table = {{"device", outcome.device}};
  for (const auto& [kind, strategy, stats] : outcome.pools) {
    table.push_back({StrCat(ToString(kind), " pool"), ToString(strategy)});
    if (outcome.pools.size() == 1) continue;
    absl::StrAppend(&table.back().back(), ", peak live ", FormatSize(stats.peak_live_bytes),
                    ", peak reserved ", FormatSize(stats.peak_reserved_bytes));
  }
  table.push_back({"streams", StrCat(outcome.streams)});
  table.push_back({"allocations", StrCat(outcome.allocations, ", of which ", outcome.left_live,
                                         " are never freed")});
  if (!replayed.trace.refusals.empty()) {
    table.push_back(
        {"refusals", StrCat(replayed.trace.refusals.size(), " recorded, not repeated")});
  }
  table.push_back({"peak live", Size(outcome.peak_live_bytes)});
  table.push_back(
      {"peak reserved", PeakReserved(outcome.peak_reserved_bytes, outcome.peak_live_bytes)});
  table.push_back({"time per pair", absl::StrFormat("%.1f ns", outcome.ns_per_pair.back())});
  if (outcome.ns_per_pair.size() > 1) {
    absl::StrAppendFormat(&table.back().back(), " in pass %d, %.1f ns in the first",
                          outcome.ns_per_pair.size(), outcome.ns_per_pair.front());
  }
  if (outcome.verified) table.push_back({"verified", "no overlap, every mark intact"});
  return Align(table);
}

std::string ToText(const Checked& checked) {
  Table table = {{"device", "kind", "strategy", "max block"}};
  table[0].insert(table[0].end(), matrix::kFormNames.begin(), matrix::kFormNames.end());
  table[0].emplace_back("result");
  std::string notes;
  for (const matrix::Report& report : checked.reports) {
    for (const matrix::Row& row : report.rows) {
      table.push_back({report.device, ToString(row.kind), ToString(row.strategy),
                       FormatSize(row.max_alloc_size)});
      std::size_t failed = 0;
      for (const matrix::Tally& tally : row.forms) {
        table.back().push_back(StrCat(tally.cases - tally.failed, "/", tally.cases));
        failed += tally.failed;
      }
      const char* passed = row.unsupported ? "ok, refused as unsupported" : "ok";
      table.back().emplace_back(failed ? "FAILED" : passed);
    }
    for (const std::string& failure : report.failures) absl::StrAppend(&notes, failure, "\n");
    if (report.out_of_memory != 0) {
      absl::StrAppend(&notes, report.device, ": ", report.out_of_memory,
                      " valid requests ran out of memory, so their blocks went unchecked\n");
    }
  }
  return StrCat(Align(table), "\n", notes, checked.cases, " cases, ", checked.failed, " failed\n");
}

std::string ToText(const Drawn& drawn) {
  return StrCat("wrote ", drawn.path, ": ", drawn.trace.events.size(), " events, peak live ",
                FormatSize(drawn.trace.peak_live_bytes), "\n");
}

}  // namespace usmm::command
