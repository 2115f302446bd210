// Recording every request of the process, for `usmm replay` and `usmm report`.
//
//   usmm::StartTrace("run.csv").value();  // Or set USMM_TRACE=run.csv.
//   {
//     usmm::ScopedTag tag("attention");
//     RunAttention();
//   }
//   usmm::StopTrace().value();
//
// docs/traces.md describes the format.
#ifndef USMM_TRACE_H_
#define USMM_TRACE_H_

#include <string>
#include <string_view>

#include "usmm/export.h"
#include "usmm/result.h"

namespace usmm {

// One trace runs at a time. It is finished by StopTrace, or when the process exits.
USMM_API Result<void> StartTrace(const std::string& path);
USMM_API Result<void> StopTrace();

// Names the blocks that this thread allocates, in traces and leak lists, until the matching PopTag.
// Nested tags are joined with "/".
USMM_API void PushTag(std::string_view tag);
USMM_API void PopTag();

class ScopedTag {
 public:
  explicit ScopedTag(std::string_view tag) { PushTag(tag); }
  ScopedTag(const ScopedTag&) = delete;
  ScopedTag& operator=(const ScopedTag&) = delete;
  ~ScopedTag() { PopTag(); }
};

}  // namespace usmm

#endif  // USMM_TRACE_H_
