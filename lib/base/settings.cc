#include "lib/base/settings.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "lib/base/try.h"
#include "usmm/text.h"

namespace usmm::internal {
namespace {

Result<std::string> ParseText(std::string_view text) { return std::string(text); }

Result<bool> ParseFlag(std::string_view text) {
  bool flag = false;
  if (absl::SimpleAtob({text.data(), text.size()}, &flag)) return flag;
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

std::string KnownNames() {
  return absl::StrJoin(kVariables, ", ",
                       [](std::string* out, const Variable& known) { out->append(known.name); });
}

}  // namespace

Result<Settings> ParseSettings(const char* const* environment) {
  Settings settings;
  for (; environment != nullptr && *environment != nullptr; ++environment) {
    const std::string_view entry = *environment;
    const std::size_t equals = entry.find('=');
    if (!entry.starts_with("USMM_") || equals == std::string_view::npos) continue;
    const std::string_view value = entry.substr(equals + 1);
    if (value.empty()) continue;

    const auto* variable =
        std::find_if(kVariables.begin(), kVariables.end(),
                     [&](const auto& known) { return entry.substr(0, equals) == known.name; });
    if (variable == kVariables.end()) {
      return Invalid(entry, "unknown setting; the settings are " + KnownNames());
    }
    if (const Result<void> stored = variable->store(value, settings); !stored) {
      return Invalid(entry, stored.error().message);
    }
  }
  return settings;
}

Result<Settings> ReadSettings() { return ParseSettings(environ); }

}  // namespace usmm::internal
