#include "tools/trace/header.h"

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "tools/trace/rows.h"

namespace usmm::trace {
namespace {

constexpr std::uint32_t kMostTitleLines = 100;
constexpr char kExpected[] = "a trace starts with the header op,id,bytes,stream";

// The line's cells in lower case, or none if it is not CSV with this separator.
std::vector<std::string> Names(std::string_view line, char separator) {
  RowSplitter splitter(separator, 1, {});
  if (!splitter.Feed(line)) return {};
  const Result<Row> row = splitter.Finish();
  std::vector<std::string> names;
  for (std::size_t i = 0; row && i < row->size(); ++i) {
    names.push_back(absl::AsciiStrToLower(absl::StripAsciiWhitespace(std::string((*row)[i]))));
  }
  while (!names.empty() && names.back().empty()) names.pop_back();
  return names;
}

Result<Header> LocateColumns(const std::vector<std::string>& names, Header header) {
  header.width = names.size();
  for (int column = 0; column < kColumnCount; ++column) {
    const char* name = kColumnNames[column];
    const auto count = std::ranges::count(names, name);
    if (count > 1 || (count == 0 && column <= kStream)) {
      return ErrorAt(header.line, absl::StrCat("the header has ", count ? "more than one" : "no",
                                               " column \"", name, "\"; ", kExpected));
    }
    header.positions[column] =
        count == 0 ? Header::kAbsent : std::ranges::find(names, name) - names.begin();
  }
  return header;
}

}  // namespace

Result<Header> FindHeader(std::string_view text) {
  if (text.empty()) return ErrorAt(1, absl::StrCat("the file is empty; ", kExpected));
  if (text.starts_with("PK\3\4") || text.starts_with("\x1f\x8b")) {
    return ErrorAt(1, "this is a workbook or an archive; save or unpack the trace as CSV");
  }

  std::optional<Error> near_miss;
  Header header;
  header.end = text.starts_with("\xef\xbb\xbf") ? 3 : 0;
  for (; header.end < text.size() && header.line <= kMostTitleLines; ++header.line) {
    const std::string_view rest = text.substr(header.end);
    const std::string_view line = rest.substr(0, rest.find_first_of("\r\n"));
    header.end +=
        std::min(rest.size(), line.size() + (rest.substr(line.size()).starts_with("\r\n") ? 2 : 1));
    for (const char separator : {',', ';', '\t', '|'}) {
      header.separator = separator;
      const std::vector<std::string> names = Names(line, separator);
      const auto has = [&](const char* name) { return std::ranges::count(names, name) > 0; };
      // Skipping an event as if it were a title would change the result silently.
      if (names.size() > kStream && (has("alloc") || has("free"))) {
        return near_miss.value_or(
            ErrorAt(header.line, absl::StrCat("no header above this event; ", kExpected)));
      }
      if (std::count_if(kColumnNames.begin(), kColumnNames.begin() + kStream + 1, has) < 2) {
        continue;
      }
      Result<Header> located = LocateColumns(names, header);
      if (located) return located;
      near_miss = located.error();
    }
  }
  return near_miss.value_or(ErrorAt(1, absl::StrCat("no header found; ", kExpected)));
}

}  // namespace usmm::trace
