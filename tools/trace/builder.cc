#include "tools/trace/builder.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "lib/base/try.h"
#include "lib/trace/format.h"
#include "tools/trace/number.h"
#include "usmm/text.h"

namespace usmm::trace {
namespace {

absl::string_view View(std::string_view text) { return {text.data(), text.size()}; }

bool Is(std::string_view cell, std::string_view word) {
  return cell == word || absl::EqualsIgnoreCase(absl::StripAsciiWhitespace(View(cell)), View(word));
}

// For a message: short, and with no control character that a terminal would act on.
std::string Quoted(std::string_view cell) {
  constexpr std::size_t kLongest = 40;
  return absl::StrCat("\"", absl::Utf8SafeCHexEscape(View(cell.substr(0, kLongest))),
                      cell.size() > kLongest ? "...\"" : "\"");
}

std::string_view Text(std::string_view cell) {
  return cell.starts_with('\'') && NeedsApostrophe(cell.substr(1)) ? cell.substr(1) : cell;
}

}  // namespace

// Spreadsheets separate cells by semicolons where the comma is the decimal mark.
Builder::Builder(const Header& header)
    : header_(header), decimal_mark_(header.separator == ';' ? ',' : '.') {}

Result<void> Builder::Add(const Row& row) {
  const std::string_view op = Cell(row, kOp);
  const bool is_alloc = Is(op, "alloc");
  if (is_alloc || Is(op, "free")) {
    for (std::size_t i = header_.width; i < row.size(); ++i) {
      if (row[i].empty()) continue;
      return ErrorAt(row.line(), absl::StrCat("the row has ", row.size(), " cells, but the header ",
                                              header_.width, "; quote a cell that holds a \"",
                                              std::string(1, header_.separator), "\""));
    }
    for (const Column column : {kId, kBytes, kStream}) {
      if (header_.positions[column] < row.size()) continue;
      return ErrorAt(row.line(), absl::StrCat("the row ends before ", kColumnNames[column]));
    }
    return is_alloc ? AddAlloc(row) : AddFree(row);
  }
  if (Is(op, "refused")) return AddRefusal(row);
  if (Is(op, "start")) return AddStart(row);
  if (Is(op, "end")) {
    awaiting_end_ = false;
    return {};
  }
  // A bare "#" is not enough: "#REF!" is a spreadsheet's error in what used to be an event.
  if (row[0].starts_with("# ") || row[0].starts_with("```")) return {};
  return BadCell(row, kOp, "is not alloc or free");
}

Result<void> Builder::AddAlloc(const Row& row) {
  USMM_ASSIGN(const std::uint64_t id, Number(row, kId));
  Block block{.alloc_event = static_cast<std::uint32_t>(trace_.events.size()), .tag = Tag(row)};
  USMM_ASSIGN(block.bytes, Number(row, kBytes));
  USMM_ASSIGN(block.alignment, NumberOrZero(row, kAlignment));
  if (const std::string_view cell = Cell(row, kKind); !cell.empty() && cell != "device") {
    const Result<Kind> kind = ParseKind(cell);
    if (!kind) return BadCell(row, kKind, "is not host, device or shared");
    block.kind = *kind;
  }
  if (!Cell(row, kAddress).empty()) {
    USMM_ASSIGN(trace_.layout.addresses.emplace_back(), Number(row, kAddress));
  }

  const auto [entry, is_new] = live_blocks_.try_emplace(id, trace_.blocks.size());
  if (!is_new) {
    const Event& first = trace_.events[trace_.blocks[entry->second].alloc_event];
    return BadCell(row, kId, absl::StrCat("is still live from line ", first.line));
  }
  trace_.blocks.push_back(block);
  live_bytes_ += block.bytes;
  const auto live = static_cast<std::size_t>(std::min<absl::uint128>(live_bytes_, SIZE_MAX));
  if (live > trace_.peak_live_bytes) {
    trace_.peak_live_bytes = live;
    trace_.peak_event = block.alloc_event;
  }
  return AddEvent(row, Op::kAlloc, entry->second);
}

Result<void> Builder::AddFree(const Row& row) {
  USMM_ASSIGN(const std::uint64_t id, Number(row, kId));
  USMM_ASSIGN(const std::uint64_t bytes, NumberOrZero(row, kBytes));
  const auto entry = live_blocks_.find(id);
  if (entry == live_blocks_.end()) {
    return BadCell(row, kId, "is not live: it was never allocated, or is already freed");
  }
  const std::uint32_t index = entry->second;
  live_blocks_.erase(entry);
  Block& block = trace_.blocks[index];
  if (bytes != 0 && bytes != block.bytes) {
    return BadCell(row, kBytes,
                   absl::StrCat("differs from the ", block.bytes, " allocated on line ",
                                trace_.events[block.alloc_event].line));
  }
  block.free_event = trace_.events.size();
  live_bytes_ -= block.bytes;
  return AddEvent(row, Op::kFree, index);
}

Result<void> Builder::AddEvent(const Row& row, Op op, std::uint32_t block) {
  Event event{.block = block, .stream = kNoStream, .line = row.line(), .op = op};
  if (!Cell(row, kStream).empty()) {
    USMM_ASSIGN(const std::uint64_t stream, Number(row, kStream));
    event.stream = streams_.try_emplace(stream, streams_.size()).first->second;
  }
  trace_.events.push_back(event);

  // Time only labels a chart, so one in a form such as "12:30:01" is left out and not refused.
  if (!Cell(row, kTime).empty() && trace_.nanoseconds.size() + 1 == trace_.events.size()) {
    const Result<double> time = ParseReal(Cell(row, kTime), decimal_mark_);
    if (time) trace_.nanoseconds.push_back(*time);
  }
  if (!Cell(row, kReserved).empty()) {
    USMM_ASSIGN(const std::uint64_t pool, NumberOrZero(row, kPool));
    USMM_ASSIGN(const std::uint64_t reserved, Number(row, kReserved));
    PoolUse& use = pools_[pool];
    use.live_blocks += op == Op::kAlloc ? 1 : -1;
    use.last_event = trace_.layout.reserved_bytes.size();
    // The change, modulo 2^64, until SumReservedBytes.
    trace_.layout.reserved_bytes.push_back(reserved - std::exchange(use.reserved_bytes, reserved));
  }
  return {};
}

Result<void> Builder::AddRefusal(const Row& row) {
  // A spreadsheet rounds a request for SIZE_MAX up, out of 64 bits.
  const Result<std::uint64_t> bytes = NumberOrZero(row, kBytes);
  if (!bytes && !ParseReal(Cell(row, kBytes), decimal_mark_)) return bytes.error();
  trace_.refusals.push_back({.bytes = bytes ? *bytes : SIZE_MAX,
                             .line = row.line(),
                             .next_event = static_cast<std::uint32_t>(trace_.events.size()),
                             .tag = Tag(row),
                             .reason = std::string(Text(Cell(row, kNote)))});
  return {};
}

Result<void> Builder::AddStart(const Row& row) {
  awaiting_end_ = true;
  const absl::string_view note = View(Cell(row, kNote));
  if (note.empty()) return {};
  if (!absl::SimpleAtoi(absl::StripPrefix(note, "version "), &trace_.version) ||
      trace_.version < 1) {
    return BadCell(row, kNote, "is not like \"version 1\"");
  }
  if (trace_.version > kFormatVersion) {
    return ErrorAt(row.line(), absl::StrCat("the trace has format version ", trace_.version,
                                            ", and this usmm reads up to version ", kFormatVersion,
                                            "; use a newer usmm"));
  }
  return {};
}

// Editors leave out the last line end too, so its absence alone does not show a cut.
bool Builder::IsPartial(const Row& row) const {
  if (Is(Cell(row, kOp), "end")) return false;
  if (awaiting_end_) return true;
  if (row.size() == header_.width) {
    return header_.positions[kStream] + 1 == row.size() && Cell(row, kStream).empty();
  }
  const auto begins = [&](std::string_view op) { return op.starts_with(Cell(row, kOp)); };
  return row.size() < header_.width &&
         std::ranges::any_of(std::array{"alloc", "free", "start"}, begins);
}

// No row tells when a pool closes. One that is left empty stops counting after its last event.
void Builder::SumReservedBytes() {
  std::vector<std::uint64_t>& changes = trace_.layout.reserved_bytes;
  for (const auto& [pool, use] : pools_) {
    if (use.live_blocks == 0 && use.last_event + 1 < changes.size()) {
      changes[use.last_event + 1] -= use.reserved_bytes;
    }
  }
  std::partial_sum(changes.begin(), changes.end(), changes.begin());
}

Result<Trace> Builder::Finish(const Result<Row>& rest, bool broken_off) && {
  if (!rest) {
    if (!awaiting_end_ && !broken_off) return rest.error();
  } else if (!rest->blank() && !broken_off) {
    broken_off = IsPartial(*rest);
    if (!broken_off) USMM_TRY(Add(*rest));
  }
  trace_.cut_short = broken_off || awaiting_end_;
  trace_.stream_count = streams_.size();
  SumReservedBytes();
  if (trace_.nanoseconds.size() != trace_.events.size()) trace_.nanoseconds = {};
  if (trace_.layout.addresses.size() != trace_.blocks.size() ||
      trace_.layout.reserved_bytes.size() != trace_.events.size()) {
    trace_.layout = {};
  }
  return std::move(trace_);
}

Error Builder::BadCell(const Row& row, Column column, const std::string& problem) const {
  return ErrorAt(row.line(),
                 absl::StrCat(kColumnNames[column], " ", Quoted(Cell(row, column)), " ", problem));
}

Result<std::uint64_t> Builder::Number(const Row& row, Column column) const {
  const std::string_view cell = Cell(row, column);
  if (cell.empty()) return ErrorAt(row.line(), absl::StrCat(kColumnNames[column], " is empty"));
  Result<std::uint64_t> number = ParseWhole(cell, decimal_mark_);
  if (number) return number;
  if (column == kBytes || column == kAlignment) {
    if (const Result<std::size_t> size = ParseSize(cell)) return *size;
  }
  return BadCell(row, column, number.error().message);
}

Result<std::uint64_t> Builder::NumberOrZero(const Row& row, Column column) const {
  if (Cell(row, column).empty()) return 0;
  return Number(row, column);
}

std::uint32_t Builder::Tag(const Row& row) {
  const std::string_view tag = Text(Cell(row, kTag));
  if (tag.empty()) return 0;
  const auto [entry, is_new] = tags_.try_emplace(View(tag), trace_.tags.size());
  if (is_new) trace_.tags.emplace_back(tag);
  return entry->second;
}

}  // namespace usmm::trace
