// Splits CSV text into rows of cells, and knows the line that each row starts on.
#ifndef USMM_TOOLS_TRACE_ROWS_H_
#define USMM_TOOLS_TRACE_ROWS_H_

#include <csv.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "usmm/result.h"

namespace usmm::trace {

// "line 7: " and the problem.
Error ErrorAt(std::uint32_t line, const std::string& problem);

class Row {
 public:
  std::uint32_t line() const { return line_; }
  std::size_t size() const { return ends_.size(); }
  bool blank() const { return text_.empty(); }

  // Without its quotes or the space around it. Empty past the last cell.
  std::string_view operator[](std::size_t index) const {
    if (index >= size()) return {};
    const std::size_t begin = index == 0 ? 0 : ends_[index - 1];
    return {text_.data() + begin, ends_[index] - begin};
  }

 private:
  friend class RowSplitter;

  std::uint32_t line_ = 0;
  std::vector<char> text_;  // All cells, back to back.
  std::vector<std::size_t> ends_;
};

class RowSplitter {
 public:
  using OnRow = std::function<Result<void>(const Row& row)>;

  // `on_row` gets each row that is not blank, once its line has ended.
  RowSplitter(char separator, std::uint32_t first_line, OnRow on_row);
  RowSplitter(const RowSplitter&) = delete;
  RowSplitter& operator=(const RowSplitter&) = delete;
  ~RowSplitter() { csv_free(&parser_); }

  // Takes the next piece of text, which may end anywhere. The first error is final.
  Result<void> Feed(std::string_view text);

  // Ends the text, and returns what followed the last line end. Fails inside an open quote.
  Result<Row> Finish();

 private:
  static void EndCell(void* text, std::size_t size, void* splitter);
  static void EndRow(int terminator, void* splitter);

  csv_parser parser_{};
  OnRow on_row_;
  Row row_;
  bool after_carriage_return_ = false;
  Result<void> outcome_;
};

}  // namespace usmm::trace

#endif  // USMM_TOOLS_TRACE_ROWS_H_
