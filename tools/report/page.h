// Draws a trace as one HTML page that needs no other file and no network.
#ifndef USMM_TOOLS_REPORT_PAGE_H_
#define USMM_TOOLS_REPORT_PAGE_H_

#include <string>

#include "tools/trace/reader.h"

namespace usmm::report {

// Without Trace::layout, the page has no reserved bytes and no address map. `note` says where the
// layout came from. All text, the trace's tags included, is shown as text.
std::string RenderPage(const trace::Trace& trace, const std::string& title,
                       const std::string& note);

}  // namespace usmm::report

#endif  // USMM_TOOLS_REPORT_PAGE_H_
