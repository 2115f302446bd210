#include "tools/trace/number.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "lib/base/try.h"

namespace usmm::trace {
namespace {

constexpr char kDigits[] = "0123456789";

Error Problem(const char* text) { return {ErrorCode::kInvalidArgument, text}; }

std::optional<std::uint64_t> ParseDigits(std::string_view text, int base = 10) {
  std::uint64_t value = 0;
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), value, base);
  if (error != std::errc() || stop != text.data() + text.size()) return std::nullopt;
  return value;
}

// Drops the marks between groups of three digits. A mark anywhere else stays.
std::string Ungroup(std::string_view cell) {
  std::string text = absl::StrReplaceAll(
      std::string(cell), {{"\u00a0", " "}, {"\u202f", " "}, {"\u2019", " "}, {"'", " "}});
  const std::size_t first = text.find_first_not_of(kDigits);
  if (first == 0 || first > 3 || text[0] == '0') return text;
  const char mark = text[first];
  if (mark != ',' && mark != '.' && mark != ' ') return text;

  std::string plain = text.substr(0, first);
  std::size_t at = first;
  for (; at < text.size() && text[at] == mark; at += 4) {
    if (std::min(text.find_first_not_of(kDigits, at + 1), text.size()) != at + 4) return text;
    plain.append(text, at + 1, 3);
  }
  const bool exponent_follows = at < text.size() && (text[at] == 'e' || text[at] == 'E');
  return exponent_follows ? text : plain + text.substr(at);
}

// Whether the cell is like "1.024": one mark, which could also stand between thousands.
bool ReadsBothWays(std::string_view cell, char decimal_mark) {
  return cell.size() >= 5 && cell.size() <= 7 && cell[cell.size() - 4] == decimal_mark &&
         ParseDigits(Ungroup(cell));
}

}  // namespace

Result<double> ParseReal(std::string_view cell, char decimal_mark) {
  if (const std::optional<std::uint64_t> whole = ParseDigits(cell)) {
    return static_cast<double>(*whole);
  }
  std::string text = ReadsBothWays(cell, decimal_mark) ? std::string(cell) : Ungroup(cell);
  std::replace(text.begin(), text.end(), ',', '.');
  double value = 0;
  if (!absl::SimpleAtod(text, &value) || !std::isfinite(value)) return Problem("is not a number");
  if (value < 0) return Problem("is negative");
  return value;
}

Result<std::uint64_t> ParseWhole(std::string_view cell, char decimal_mark) {
  const bool hex = cell.starts_with("0x") || cell.starts_with("0X");
  if (const auto whole = hex ? ParseDigits(cell.substr(2), 16) : ParseDigits(cell)) return *whole;
  if (ReadsBothWays(cell, decimal_mark)) {
    return Problem("could have a decimal or a thousands mark; write it in plain digits");
  }
  if (const auto whole = ParseDigits(Ungroup(cell))) return *whole;

  USMM_ASSIGN(const double value, ParseReal(cell, decimal_mark));
  if (value != std::floor(value)) return Problem("is not a whole number");
  if (value >= 0x1p64) return Problem("does not fit in 64 bits");
  if (value >= 0x1p53) return Problem("is too large for this notation; write it in plain digits");
  return static_cast<std::uint64_t>(value);
}

}  // namespace usmm::trace
