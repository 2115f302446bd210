// A libFuzzer target for the two parsers of outside input: traces and settings. .ci/fuzz runs it.
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string>
#include <vector>

#include "lib/base/settings.h"
#include "tools/report/summary.h"
#include "tools/trace/reader.h"

namespace usmm {
namespace {

void Require(bool holds, const char* promise) {
  if (holds) return;
  std::fprintf(stderr, "broken promise: %s\n", promise);
  std::abort();
}

// Replay indexes by these figures with no check of its own.
void FuzzTrace(const std::string& text) {
  std::istringstream input(text);
  const Result<trace::Trace> parsed = trace::Parse(input);
  if (!parsed) return Require(parsed.error().message.starts_with("line "), "errors name a line");

  const trace::Trace& trace = *parsed;
  for (std::uint32_t i = 0; i < trace.events.size(); ++i) {
    const trace::Event& event = trace.events[i];
    const trace::Block& block = trace.blocks.at(event.block);
    Require(i == (event.op == trace::Op::kAlloc ? block.alloc_event : block.free_event),
            "a block has one allocation and at most one free");
    Require(block.alloc_event < block.free_event, "a free follows its allocation");
    Require(event.stream < trace.stream_count || event.stream == trace::kNoStream,
            "streams are numbered densely");
    Require(block.tag < trace.tags.size(), "tags exist");
    Require(block.bytes <= trace.peak_live_bytes, "the peak covers every block");
  }
  Require(report::Summarize(trace).total.all.blocks == trace.blocks.size(), "all blocks are drawn");
}

// Each line is a variable.
void FuzzSettings(std::string text) {
  std::replace(text.begin(), text.end(), '\n', '\0');
  std::vector<const char*> environment;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (i == 0 || text[i - 1] == '\0') environment.push_back(&text[i]);
  }
  environment.push_back(nullptr);
  const Result<internal::Settings> settings = internal::ParseSettings(environment.data());
  if (settings) {
    Require(settings->max_alloc_size != 0, "no limit is 0");
  } else {
    const auto is_named = [&](const char* entry) {
      return entry != nullptr && *entry != '\0' && settings.error().message.starts_with(entry);
    };
    Require(std::any_of(environment.begin(), environment.end(), is_named),
            "errors name the variable");
  }
}

}  // namespace
}  // namespace usmm

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string text(data, data + size);
  usmm::FuzzTrace(text);
  usmm::FuzzSettings(text);
  return 0;
}
