#include "lib/base/settings.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "lib/base/try.h"
#include "usmm/text.h"

namespace usmm::internal {
namespace {

Result<std::string> ParseText(std::string_view text) { return std::string(text); }

Result<bool> ParseFlag(std::string_view text) {
  bool flag = false;
  const absl::string_view word = absl::StripAsciiWhitespace({text.data(), text.size()});
  if (absl::SimpleAtob(word, &flag)) return flag;
  if (absl::EqualsIgnoreCase(word, "on")) return true;
  if (absl::EqualsIgnoreCase(word, "off")) return false;
  return Error(ErrorCode::kInvalidArgument, "write 1 or 0");
}

Result<std::size_t> ParseLimit(std::string_view text) {
  USMM_ASSIGN(const std::size_t bytes, ParseSize(text));
  if (bytes == 0) return Error(ErrorCode::kInvalidArgument, "a limit of 0 would refuse everything");
  return bytes;
}

template <auto kField, auto kParse>
Result<void> Store(std::string_view text, Settings& settings) {
  USMM_ASSIGN(settings.*kField, kParse(text));
  return {};
}

struct Variable {
  const char* name;
  Result<void> (*store)(std::string_view text, Settings& settings);
};

constexpr std::array<Variable, 12> kVariables = {{
    {"USMM_BACKING", Store<&Settings::backing, ParseBacking>},
    {"USMM_DEVICE", Store<&Settings::device, ParseText>},
    {"USMM_GUARD", Store<&Settings::guard, ParseFlag>},
    {"USMM_LEAKS", Store<&Settings::leaks, ParseFlag>},
    {"USMM_MAX_ALLOC_SIZE", Store<&Settings::max_alloc_size, ParseLimit>},
    {"USMM_MAX_LOCAL_MEM_SIZE", Store<&Settings::max_local_mem_size, ParseLimit>},
    {"USMM_MAX_SIZE", Store<&Settings::max_size, ParseSize>},
    {"USMM_OVERSUBSCRIBE", Store<&Settings::oversubscribe, ParseFlag>},
    {"USMM_RELEASE_THRESHOLD", Store<&Settings::release_threshold, ParseSize>},
    {"USMM_SHAREABLE", Store<&Settings::shareable, ParseFlag>},
    {"USMM_STRATEGY", Store<&Settings::strategy, ParseStrategy>},
    {"USMM_TRACE", Store<&Settings::trace, ParseText>},
}};

Error Invalid(std::string_view entry, const std::string& problem) {
  return {ErrorCode::kInvalidSetting, absl::StrCat(std::string(entry), ": ", problem)};
}

constexpr char kPrefix[] = "USMM";

using Words = std::vector<std::string>;

// "usmm_max_size" has MAX and SIZE.
Words WordsOf(std::string_view name) {
  name.remove_prefix(sizeof kPrefix - 1);
  return absl::StrSplit(absl::AsciiStrToUpper({name.data(), name.size()}), absl::ByAnyChar("_-."),
                        absl::SkipEmpty());
}

// Gives each word the one spelling that stands for all those with its meaning.
Words Meanings(Words words) {
  constexpr std::array<std::pair<const char*, const char*>, 11> kSynonyms = {{
      {"ALLOCATION", "ALLOC"},
      {"BYTES", "SIZE"},
      {"CAP", "MAX"},
      {"GUARDS", "GUARD"},
      {"LEAK", "LEAKS"},
      {"LIMIT", "MAX"},
      {"MAXIMUM", "MAX"},
      {"MEM", "SIZE"},
      {"MEMORY", "SIZE"},
      {"OVERSUBSCRIPTION", "OVERSUBSCRIBE"},
      {"TRACING", "TRACE"},
  }};
  for (const auto& [word, meaning] : kSynonyms)
    std::replace(words.begin(), words.end(), word, meaning);
  return words;
}

// The letters to insert, drop, change or swap with a neighbour, to turn `a` into `b`.
std::size_t EditDistance(const std::string& a, const std::string& b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  std::vector<std::size_t> previous = row;
  std::vector<std::size_t> before_previous = row;
  for (std::size_t i = 1; i <= a.size(); ++i) {
    before_previous.swap(previous);
    previous.swap(row);
    row[0] = i;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      const std::size_t changed = previous[j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1);
      row[j] = std::min({previous[j] + 1, row[j - 1] + 1, changed});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        row[j] = std::min(row[j], before_previous[j - 2] + 1);
      }
    }
  }
  return row.back();
}

bool Includes(const Words& all, const Words& some) {
  return std::ranges::all_of(some,
                             [&](const auto& word) { return std::ranges::count(all, word) > 0; });
}

// As module systems and build scripts name theirs, even if the rest is a setting's name.
bool DescribesAnInstallation(const Words& words) {
  constexpr std::array kLastWords = {"DIR", "HOME", "PREFIX", "RELEASE", "ROOT", "VERSION"};
  return std::ranges::count(kLastWords, words.back()) > 0;
}

// The setting that `name` is a slip for, or null: a few letters are off, words are missing, or
// the setting's words make up at least half of it. Words that mean the same count as the same.
const char* SettingResembling(std::string_view name) {
  const Words words = WordsOf(name);
  if (words.empty() || DescribesAnInstallation(words)) return nullptr;
  const Words meanings = Meanings(words);
  const char* nearest = nullptr;
  std::size_t least = SIZE_MAX;
  for (const Variable& variable : kVariables) {
    const Words known = WordsOf(variable.name);
    const std::string letters = absl::StrJoin(known, "");
    const Words meant = Meanings(known);
    const std::size_t distance =
        std::min(EditDistance(absl::StrJoin(words, ""), letters),
                 EditDistance(absl::StrJoin(meanings, ""), absl::StrJoin(meant, "")));
    const bool resembles = distance <= (letters.size() + 1) / 4 || Includes(meant, meanings) ||
                           (words.size() <= 2 * known.size() && Includes(meanings, meant));
    if (resembles && distance < least) {
      nearest = variable.name;
      least = distance;
    }
  }
  return nearest;
}

}  // namespace

Result<Settings> ParseSettings(const char* const* environment) {
  Settings settings;
  for (; environment != nullptr && *environment != nullptr; ++environment) {
    const std::string_view entry = *environment;
    const std::size_t equals = entry.find('=');
    if (!absl::StartsWithIgnoreCase(*environment, kPrefix) || equals == std::string_view::npos) {
      continue;
    }
    const std::string_view name = entry.substr(0, equals);
    const std::string_view value = entry.substr(equals + 1);
    if (std::ranges::all_of(value, absl::ascii_isspace)) continue;

    const auto* variable = std::find_if(kVariables.begin(), kVariables.end(),
                                        [&](const auto& known) { return name == known.name; });
    if (variable == kVariables.end()) {
      const char* meant = SettingResembling(name);
      if (meant == nullptr) continue;
      return Invalid(entry, absl::StrCat("unknown setting; did you mean ", meant, "?"));
    }
    if (const Result<void> stored = variable->store(value, settings); !stored) {
      return Invalid(entry, stored.error().message);
    }
  }
  return settings;
}

Result<Settings> ReadSettings() { return ParseSettings(environ); }

}  // namespace usmm::internal
