#include "tools/report/page.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "tools/report/summary.h"
#include "usmm/text.h"

namespace usmm::report {
namespace {

using Json = nlohmann::json;
using trace::Trace;

// page.html with its style and script, put together by CMakeLists.txt.
constexpr char kTemplate[] =
#include "page.inc"
    ;

constexpr std::size_t kMostRows = 200;

Json ToJson(const Amount& amount) { return {{"blocks", amount.blocks}, {"bytes", amount.bytes}}; }

// The first rows of a table, and how many there are in all.
template <typename Row, typename Convert>
Json Table(const std::vector<Row>& rows, Convert convert) {
  Json table = {{"count", rows.size()}, {"rows", Json::array()}};
  for (const Row& row : std::span(rows).first(std::min(rows.size(), kMostRows))) {
    table["rows"].push_back(convert(row));
  }
  return table;
}

class Encoder {
 public:
  explicit Encoder(const Trace& trace) : trace_(trace), summary_(Summarize(trace)) {}

  Json Encode() const {
    const auto family = [this](const Family& row) { return EncodeFamily(row); };
    const auto refusal = [this](const trace::Refusal& row) { return EncodeRefusal(row); };
    const std::vector<std::uint64_t>& reserved = trace_.layout.reserved_bytes;
    Json data = {{"events", trace_.events.size()},
                 {"streams", trace_.stream_count},
                 {"cutShort", trace_.cut_short},
                 {"all", ToJson(summary_.total.all)},
                 {"atPeak", ToJson(summary_.total.at_peak)},
                 {"leaked", ToJson(summary_.total.leaked)},
                 {"peakLine", trace_.events.empty() ? 0 : trace_.events[trace_.peak_event].line},
                 {"peakReserved", reserved.empty() ? 0 : std::ranges::max(reserved)},
                 {"groups", summary_.group_names},
                 {"byEvent", EncodeTimeline(summary_.by_event)},
                 {"byTime", EncodeTimeline(summary_.by_time)},
                 {"map", EncodeMap()},
                 {"tags", Table(summary_.tags, family)},
                 {"largest", Table(summary_.largest, family)},
                 {"leaks", Table(summary_.leaks, family)},
                 {"refusals", Table(trace_.refusals, refusal)}};
    for (const Amount& bin : summary_.sizes) data["sizes"].push_back(ToJson(bin));
    return data;
  }

 private:
  Json EncodeBlock(std::uint32_t index) const {
    constexpr std::size_t kLongestTag = 500;  // A tag may be repeated in thousands of runs.
    const trace::Block& block = trace_.blocks[index];
    return {{"bytes", block.bytes},
            {"kind", ToString(block.kind)},
            {"tag", trace_.tags[block.tag].substr(0, kLongestTag)},
            {"group", summary_.group_of_block[index]},
            {"line", trace_.events[block.alloc_event].line}};
  }

  Json EncodeFamily(const Family& family) const {
    return {{"largest", EncodeBlock(family.largest)},
            {"all", ToJson(family.all)},
            {"atPeak", ToJson(family.at_peak)},
            {"leaked", ToJson(family.leaked)}};
  }

  Json EncodeRefusal(const trace::Refusal& refusal) const {
    return {{"line", refusal.line},
            {"bytes", refusal.bytes},
            {"tag", trace_.tags[refusal.tag]},
            {"reason", refusal.reason}};
  }

  Json EncodeTimeline(const std::vector<Sample>& samples) const {
    Json timeline = Json::array();
    for (const Sample& sample : samples) {
      timeline.push_back({{"at", sample.at},
                          {"line", sample.line},
                          {"reserved", sample.reserved},
                          {"live", sample.live}});
    }
    return timeline;
  }

  Json EncodeMap() const {
    Json runs = Json::array();
    for (const Run& run : summary_.address_map) {
      runs.push_back({{"offset", run.offset},
                      {"length", run.length},
                      {"address", absl::StrCat("0x", absl::Hex(run.address))},
                      {"amount", ToJson(run.amount)},
                      {"largest", EncodeBlock(run.largest)},
                      {"jump", run.after_jump}});
    }
    return runs;
  }

  const Trace& trace_;
  const Summary summary_;
};

}  // namespace

std::string RenderPage(const Trace& trace, const std::string& title, const std::string& note) {
  Json data = Encoder(trace).Encode();
  data["title"] = title;
  data["note"] = note;
  // With no "<" in it, no text can end the script element that holds the data.
  const std::string text = absl::StrReplaceAll(
      data.dump(-1, ' ', false, Json::error_handler_t::replace), {{"<", "\\u003c"}});
  return absl::StrReplaceAll(kTemplate, {{"$DATA", text}});
}

}  // namespace usmm::report
