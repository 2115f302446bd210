// Takes each use of memory to the checker that knows its history. A page has its own, so that its
// history is the same at each of its addresses, and a new page has none.
#include <algorithm>
#include <optional>
#include <sstream>

#include "tests/sim/model/state.h"

namespace sim::model {
namespace {

void ReportRace(const char* what, Range range, const Point& at, const Point& earlier) {
  std::ostringstream text;
  text << what << " of " << range.size() << " bytes at " << Pointer(range.begin);
  if (at.line) text << " on stream " << at.line->id;
  text << " is not ordered after step " << earlier.step << " of stream " << earlier.line->id;
  Fault(text.str());
}

}  // namespace

void CheckUse(const Use& use, const Point& at, const Clock& after, const char* what,
              Capture* capture) {
  State& state = TheState();
  std::optional<Point> race;
  const auto record = [&](Checker& checker, Range range) {
    if (auto earlier = checker.Record({range, use.writes}, at, after)) race = std::move(earlier);
  };
  Checker& by_address = capture != nullptr ? capture->checker : state.checker;
  std::uintptr_t next = use.range.begin;
  for (auto it = FirstEndingAfter(state.spans, next);
       it != state.spans.end() && it->first < use.range.end; ++it) {
    auto& [begin, span] = *it;
    if (span.origin != Span::Origin::kMapped) continue;
    const Range part = {std::max(begin, next), std::min(span.end, use.range.end)};
    record(by_address, {next, part.begin});
    record(capture != nullptr ? capture->page_checkers[span.physical] : span.physical->checker,
           {part.begin - begin, part.end - begin});
    if (capture == nullptr) span.users.Join(at);
    next = part.end;
  }
  record(by_address, {next, use.range.end});
  if (race) ReportRace(what, use.range, at, *race);
}

void CheckUnused(std::uintptr_t begin, const Span& span, const char* what) {
  const Range range = {begin, span.end};
  if (span.origin != Span::Origin::kMapped) return CheckUse({range, /*writes=*/true}, {}, {}, what);
  const auto& users = span.users.points();
  const auto unfinished = std::ranges::find_if_not(users, &Point::observed);
  if (unfinished != users.end()) ReportRace(what, range, {}, *unfinished);
}

}  // namespace sim::model
