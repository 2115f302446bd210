// Sizes, kinds and strategies as people write them, the same way in settings, options and traces.
//
//   usmm::ParseSize("1.5g").value();  // 1610612736
//   usmm::FormatSize(1610612736);     // "1.5 GiB"
#ifndef USMM_TEXT_H_
#define USMM_TEXT_H_

#include <cstddef>
#include <string>
#include <string_view>

#include "usmm/export.h"
#include "usmm/result.h"
#include "usmm/types.h"

namespace usmm {

// A number of bytes, or a decimal number and a unit in any case: k, m, g, t, alone or followed by
// "b" or "ib". Every unit is a power of 1024. A fraction of a byte is dropped.
USMM_API Result<std::size_t> ParseSize(std::string_view text);

// Rounded to at most two decimals: "512 B", "227 KiB", "79.18 GiB".
USMM_API std::string FormatSize(std::size_t bytes);

// The names are "host", "device", "shared"; "arena", "driver"; "auto", "pages", "slabs". Parsing
// ignores case and surrounding space.
USMM_API Result<Kind> ParseKind(std::string_view text);
USMM_API Result<Strategy> ParseStrategy(std::string_view text);
USMM_API Result<Backing> ParseBacking(std::string_view text);
USMM_API const char* ToString(Kind kind);
USMM_API const char* ToString(Strategy strategy);
USMM_API const char* ToString(Backing backing);

}  // namespace usmm

#endif  // USMM_TEXT_H_
