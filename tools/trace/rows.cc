#include "tools/trace/rows.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"

namespace usmm::trace {
namespace {

// Without a limit, one unclosed quote would gather the rest of the file in memory.
constexpr std::size_t kLongestRow = std::size_t{1} << 20;
// Leaves room to count lines and events in 32 bits.
constexpr std::uint32_t kMostLines = 2'000'000'000;

}  // namespace

Error ErrorAt(std::uint32_t line, const std::string& problem) {
  return {ErrorCode::kInvalidArgument, absl::StrCat("line ", line, ": ", problem)};
}

RowSplitter::RowSplitter(char separator, std::uint32_t first_line, OnRow on_row)
    : on_row_(std::move(on_row)) {
  csv_init(&parser_, CSV_STRICT | CSV_STRICT_FINI | CSV_REPALL_NL);
  csv_set_delim(&parser_, separator);
  csv_set_blk_size(&parser_, 4096);
  row_.line_ = first_line;
}

Result<void> RowSplitter::Feed(std::string_view text) {
  const std::size_t taken = csv_parse(&parser_, text.data(), text.size(), EndCell, EndRow, this);
  if (!outcome_) return outcome_;
  if (taken != text.size()) {
    return ErrorAt(row_.line_,
                   "a quote is out of place; put the whole cell in quotes, and double those in it");
  }
  if (std::max(csv_get_buffer_size(&parser_), row_.text_.size() + row_.size()) > kLongestRow) {
    return ErrorAt(row_.line_, "the row is longer than 1 MiB; is a quote left open?");
  }
  if (row_.line_ > kMostLines) return ErrorAt(kMostLines, "a trace can have no more lines");
  return {};
}

Result<Row> RowSplitter::Finish() {
  if (csv_fini(&parser_, EndCell, nullptr, this) != 0) {
    return ErrorAt(row_.line_, "a quote is never closed");
  }
  return std::move(row_);
}

void RowSplitter::EndCell(void* text, std::size_t size, void* splitter) {
  Row& row = static_cast<RowSplitter*>(splitter)->row_;
  const char* begin = static_cast<const char*>(text);
  row.text_.insert(row.text_.end(), begin, begin + size);
  row.ends_.push_back(row.text_.size());
}

void RowSplitter::EndRow(int terminator, void* splitter) {
  RowSplitter& self = *static_cast<RowSplitter*>(splitter);
  if (!self.outcome_) return;
  Row& row = self.row_;
  const bool second_half_of_crlf =
      self.after_carriage_return_ && terminator == '\n' && row.size() == 0;
  self.after_carriage_return_ = terminator == '\r';
  if (second_half_of_crlf) return;

  if (!row.blank()) self.outcome_ = self.on_row_(row);
  row.line_ += 1 + std::count(row.text_.begin(), row.text_.end(), '\n');
  row.text_.clear();
  row.ends_.clear();
}

}  // namespace usmm::trace
