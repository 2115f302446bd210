#ifndef USMM_TESTS_UNIT_FAKE_TIMELINE_H_
#define USMM_TESTS_UNIT_FAKE_TIMELINE_H_

#include <memory>

#include "lib/streams/timeline.h"

namespace usmm::internal {

// Its work finishes when the test says so. As with a driver, that is known only after a Poll.
class FakeTimeline final : public Timeline, public std::enable_shared_from_this<FakeTimeline> {
 public:
  explicit FakeTimeline(Source source = Source::kStream) : Timeline(source, 1) {}

  Result<void> Poll(Tick) override {
    ++polls;
    MarkPassed(finished_);
    return {};
  }
  Result<void> RequestFence(Tick) override {
    ++fence_requests;
    return {};
  }

  // Ends the present tick, and returns its point.
  Point Step() { return {shared_from_this(), Advance()}; }
  void FinishUpTo(Tick tick) { finished_ = tick; }
  void FinishAll() { finished_ = Advance(); }

  int polls = 0;
  int fence_requests = 0;

 private:
  Tick finished_ = 0;
};

}  // namespace usmm::internal

#endif  // USMM_TESTS_UNIT_FAKE_TIMELINE_H_
