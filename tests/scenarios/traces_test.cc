// The waste of default pools on the recorded traces.
#include <algorithm>
#include <filesystem>
#include <map>

#include "tests/scenarios/scenario.h"
#include "tools/replay/replay.h"

namespace usmm::scenarios {
namespace {

// By name.
const std::map<std::string, trace::Trace>& RecordedTraces() {
  static const auto traces = [] {
    std::map<std::string, trace::Trace> read;
    for (const auto& file : std::filesystem::recursive_directory_iterator(TRACES_FOLDER)) {
      if (file.path().extension() == ".csv") read[file.path().stem()] = *trace::Read(file.path());
    }
    return read;
  }();
  return traces;
}

class Traces : public Simulated {
 protected:
  struct Waste {
    double mean_percent = 0;
    double worst_percent = 0;
    std::string of_each;
  };

  void SetUp() override { ASSERT_FALSE(RecordedTraces().empty()); }

  Waste AfterFourPasses(replay::Options replay_options) {
    replay_options.passes = 4;
    Waste waste;
    for (const auto& [name, trace] : RecordedTraces()) {
      const replay::Outcome outcome = *replay::Run(trace, device(), replay_options);
      EXPECT_EQ(outcome.failure.value_or(Error()).message, "") << name;
      const double percent = 100 * static_cast<double>(outcome.peak_reserved_bytes) /
                                 static_cast<double>(trace.peak_live_bytes) -
                             100;
      waste.mean_percent += percent / static_cast<double>(RecordedTraces().size());
      waste.worst_percent = std::max(waste.worst_percent, percent);
      waste.of_each += name + ": " + std::to_string(percent) + "%\n";
    }
    RecordProperty("waste", waste.of_each);
    return waste;
  }
};

TEST_F(Traces, WasteLittleAsRecorded) {
  const Waste waste = AfterFourPasses({});
  EXPECT_LE(waste.mean_percent, 3.5) << waste.of_each;
  EXPECT_LE(waste.worst_percent, 8) << waste.of_each;
}

TEST_F(Traces, WasteLittleWithPlainCalls) {
  replay::Options plain;
  plain.plain = true;
  const Waste waste = AfterFourPasses(plain);
  EXPECT_LE(waste.mean_percent, 7) << waste.of_each;
}

TEST_F(Traces, WasteLittleWhenDealtTo128Streams) {
  replay::Options dealt;
  dealt.spread = 128;
  const Waste waste = AfterFourPasses(dealt);
  EXPECT_LE(waste.mean_percent, 7) << waste.of_each;
}

TEST_F(Traces, FitACapJustAboveTheirPeak) {
  for (const auto& [name, trace] : RecordedTraces()) {
    replay::Options capped;
    capped.max_size = trace.peak_live_bytes + trace.peak_live_bytes / 100 + 32 * kMiB;
    const replay::Outcome outcome = *replay::Run(trace, device(), capped);
    EXPECT_EQ(outcome.failure.value_or(Error()).message, "") << name;
  }
}

}  // namespace
}  // namespace usmm::scenarios
