#include "usmm/text.h"

#include <array>
#include <string>

#include "absl/numeric/int128.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lib/base/format.h"

namespace usmm {
namespace {

constexpr std::array kKindNames = {"host", "device", "shared"};
constexpr std::array kStrategyNames = {"arena", "driver"};
constexpr std::array kBackingNames = {"auto", "pages", "slabs"};

std::string Normalize(std::string_view text) {
  return absl::AsciiStrToLower(absl::StripAsciiWhitespace({text.data(), text.size()}));
}

Error Malformed(std::string_view text, const std::string& problem) {
  return {ErrorCode::kInvalidArgument, absl::StrCat("\"", std::string(text), "\" ", problem)};
}

template <typename Enum, std::size_t N>
Result<Enum> ParseName(std::string_view text, const std::array<const char*, N>& names) {
  const std::string name = Normalize(text);
  for (std::size_t i = 0; i < N; ++i) {
    if (name == names[i]) return static_cast<Enum>(i);
  }
  return Malformed(text, "is not one of " + absl::StrJoin(names, ", "));
}

template <typename Enum, std::size_t N>
const char* NameOf(Enum value, const std::array<const char*, N>& names) {
  const auto index = static_cast<std::size_t>(value);
  return index < N ? names[index] : "unknown";
}

// The power of two that a unit stands for.
std::optional<int> UnitShift(const std::string& unit) {
  if (unit.empty() || unit == "b") return 0;
  const std::size_t prefix = std::string_view("kmgt").find(unit[0]);
  const std::string rest = unit.substr(1);
  if (prefix == std::string::npos || !(rest.empty() || rest == "b" || rest == "ib")) return {};
  return 10 * static_cast<int>(prefix + 1);
}

}  // namespace

Result<std::size_t> ParseSize(std::string_view text) {
  constexpr std::size_t kMostDecimals = 18;
  const std::string size = Normalize(text);
  const std::string number = size.substr(0, size.find_first_not_of("0123456789."));
  const std::optional<int> shift = UnitShift(Normalize(size.substr(number.size())));
  const std::size_t point = number.find('.');
  const std::string decimals = point == std::string::npos ? "" : number.substr(point + 1);
  if (!shift || number.empty() || number == "." || decimals.find('.') != std::string::npos) {
    return Malformed(text, "is not a size; write it like 1073741824, 1GiB or 1.5g");
  }
  if (*shift == 0 && point != std::string::npos) {
    return Malformed(text, "has a decimal point but no unit");
  }

  std::uint64_t whole = 0;
  const bool fits = point == 0 || absl::SimpleAtoi(number.substr(0, point), &whole);
  absl::uint128 numerator = 0;
  absl::uint128 denominator = 1;
  for (const char digit : decimals.substr(0, kMostDecimals)) {
    numerator = numerator * 10 + (digit - '0');
    denominator *= 10;
  }
  const absl::uint128 bytes =
      (absl::uint128(whole) << *shift) + (numerator << *shift) / denominator;
  if (!fits || bytes > SIZE_MAX) return Malformed(text, "does not fit in 64 bits");
  return static_cast<std::size_t>(bytes);
}

std::string FormatSize(std::size_t bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto value = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; value >= 1024; ++unit) value /= 1024;
  std::string number = internal::Format("%.2f", value);
  number.erase(number.find_last_not_of('0') + 1);
  if (number.back() == '.') number.pop_back();
  return absl::StrCat(number, " ", kUnits[unit]);
}

Result<Kind> ParseKind(std::string_view text) { return ParseName<Kind>(text, kKindNames); }
Result<Strategy> ParseStrategy(std::string_view text) {
  return ParseName<Strategy>(text, kStrategyNames);
}
Result<Backing> ParseBacking(std::string_view text) {
  return ParseName<Backing>(text, kBackingNames);
}

const char* ToString(Kind kind) { return NameOf(kind, kKindNames); }
const char* ToString(Strategy strategy) { return NameOf(strategy, kStrategyNames); }
const char* ToString(Backing backing) { return NameOf(backing, kBackingNames); }

}  // namespace usmm
