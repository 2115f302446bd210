#include <nlohmann/json.hpp>
#include <string>

#include "tools/command/print.h"
#include "usmm/text.h"

namespace usmm::command {
namespace {

using Json = nlohmann::ordered_json;

// A path or a driver's message may not be UTF-8.
std::string Dump(const Json& json) {
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace

std::string ToJson(const DeviceList& list) {
  Json json = {{"version", Version()}, {"devices", Json::array()}, {"unavailable", Json::array()}};
  for (const DeviceInfo& device : list.devices) {
    Json limits;
    for (const Kind kind : kAllKinds) limits[ToString(kind)] = device.max_alloc_size[kind];
    json["devices"].push_back({{"id", device.id},
                               {"name", device.name},
                               {"driver", device.driver},
                               {"global_mem_size", device.global_mem_size},
                               {"max_alloc_size", limits},
                               {"local_mem_size", device.local_mem_size},
                               {"default_alignment", device.default_alignment},
                               {"abilities",
                                {{"page_mapping", device.abilities.page_mapping},
                                 {"driver_pools", device.abilities.driver_pools},
                                 {"graph_capture", device.abilities.graph_capture},
                                 {"sharing", device.abilities.sharing},
                                 {"oversubscription", device.abilities.oversubscription}}}});
  }
  for (const auto& [backend, reason] : list.unavailable) {
    json["unavailable"].push_back({{"backend", backend}, {"reason", reason}});
  }
  return Dump(json);
}

std::string ToJson(const Replayed& replayed) {
  const replay::Outcome& outcome = replayed.outcome;
  Json json = {{"device", outcome.device},
               {"streams", outcome.streams},
               {"allocations", outcome.allocations},
               {"left_live", outcome.left_live},
               {"peak_live_bytes", outcome.peak_live_bytes},
               {"peak_reserved_bytes", outcome.peak_reserved_bytes},
               {"ns_per_pair", outcome.ns_per_pair.back()},
               {"ns_per_pair_by_pass", outcome.ns_per_pair},
               {"verified", outcome.verified},
               {"format_version", replayed.trace.version},
               {"cut_short", replayed.trace.cut_short},
               {"recorded_refusals", replayed.trace.refusals.size()},
               {"pools", Json::array()}};
  for (const auto& [kind, strategy, stats] : outcome.pools) {
    json["pools"].push_back({{"kind", ToString(kind)},
                             {"strategy", ToString(strategy)},
                             {"peak_live_bytes", stats.peak_live_bytes},
                             {"peak_reserved_bytes", stats.peak_reserved_bytes}});
  }
  if (const std::optional<Error>& error = outcome.failure) {
    json["error"] = {{"code", ToString(error->code)},
                     {"message", error->message},
                     {"requested_bytes", error->requested_bytes},
                     {"limit_bytes", error->limit_bytes}};
  }
  return Dump(json);
}

std::string ToJson(const Checked& checked) {
  Json json = {{"cases", checked.cases}, {"failed", checked.failed}, {"devices", Json::array()}};
  for (const matrix::Report& report : checked.reports) {
    json["devices"].push_back({{"id", report.device},
                               {"cases", report.cases()},
                               {"out_of_memory", report.out_of_memory},
                               {"failures", report.failures}});
  }
  return Dump(json);
}

std::string ToJson(const Drawn& drawn) {
  return Dump({{"output", drawn.path},
               {"events", drawn.trace.events.size()},
               {"allocations", drawn.trace.blocks.size()},
               {"peak_live_bytes", drawn.trace.peak_live_bytes},
               {"cut_short", drawn.trace.cut_short}});
}

}  // namespace usmm::command
