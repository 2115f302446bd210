// What the commands print: aligned text for people, or one JSON object.
#ifndef USMM_TOOLS_COMMAND_PRINT_H_
#define USMM_TOOLS_COMMAND_PRINT_H_

#include <string>
#include <vector>

#include "tools/matrix/matrix.h"
#include "tools/replay/replay.h"
#include "tools/trace/reader.h"
#include "usmm/device.h"

namespace usmm::command {

struct Replayed {
  const trace::Trace& trace;
  replay::Outcome outcome;
};

struct Checked {
  std::size_t cases = 0;
  std::size_t failed = 0;
  std::vector<matrix::Report> reports;
};

struct Drawn {
  const trace::Trace& trace;
  std::string path;
};

std::string ToText(const DeviceList& list);
std::string ToText(const Replayed& replayed);
std::string ToText(const Checked& checked);
std::string ToText(const Drawn& drawn);

std::string ToJson(const DeviceList& list);
std::string ToJson(const Replayed& replayed);
std::string ToJson(const Checked& checked);
std::string ToJson(const Drawn& drawn);

}  // namespace usmm::command

#endif  // USMM_TOOLS_COMMAND_PRINT_H_
