// The fixture of the scenarios. Each runs through the public interface on a simulated driver with
// two devices, and fails if the checker finds a fault or the driver holds anything at the end.
#ifndef USMM_TESTS_SCENARIOS_SCENARIO_H_
#define USMM_TESTS_SCENARIOS_SCENARIO_H_

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "tests/sim/sim.h"
#include "usmm/usmm.h"

namespace usmm {

inline void PrintTo(ErrorCode code, std::ostream* out) { *out << ToString(code); }

namespace scenarios {

inline constexpr std::size_t kKiB = std::size_t{1} << 10;
inline constexpr std::size_t kMiB = std::size_t{1} << 20;
inline constexpr std::size_t kGiB = std::size_t{1} << 30;

// "cuda:0" or "hip:0", by the driver that is loaded.
std::string DeviceId(int ordinal);

// Whether the driver tells usmm when a graph dies.
inline bool ReportsDeadGraphs() {
  return sim::LoadedDriver().cuda() && sim::LoadedDriver().version >= 1103;
}

inline std::uintptr_t Address(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

inline bool Contains(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

// One way to set up a pool.
struct Variant {
  Kind kind = Kind::kDevice;
  Strategy strategy = Strategy::kArena;
  Backing backing = Backing::kAuto;

  bool arena() const { return strategy == Strategy::kArena; }
  bool pages() const { return backing == Backing::kPages; }
  bool on_device() const { return kind == Kind::kDevice; }
  // Whether requests go to the vendor's stream-ordered pool.
  bool vendor_pool() const;
  // CUDA's device memory takes a cap under the driver strategy only from 12.2.
  bool takes_cap() const;
};

void PrintTo(const Variant& variant, std::ostream* out);

// Those that the loaded driver supports and `wanted` accepts.
std::vector<Variant> Variants(bool (*wanted)(const Variant&));

class Simulated : public testing::Test {
 protected:
  Simulated();
  ~Simulated() override;

  // Opens device 0 at first use, so that a test can change `config` and `options` before.
  const Device& device();
  Device OpenDevice(int ordinal);
  Stream NewStream() { return *device().CreateStream(); }
  // Resets device 0 and goes on using it, as a program might. The next device() opens it again.
  void ResetDevice();
  // Closes the device, and checks that the driver holds no more than before the test.
  void CloseAndCheck();
  // Where the driver cannot tell that a graph is dead, its memory has to stay, and is no leak.
  void ExpectGraphMemoryBack() { may_keep_memory_ = !ReportsDeadGraphs(); }
  void ExpectMemoryToStay() { may_keep_memory_ = true; }

  // The first byte of a block, as the stream's work leaves it.
  static unsigned char Peek(const void* block, NativeStream stream);

  sim::Config config;
  DeviceOptions options;
  sim::Ledger held_before;

 private:
  std::optional<Device> device_;
  bool may_keep_memory_ = false;
};

class Scenario : public Simulated, public testing::WithParamInterface<Variant> {
 protected:
  static const Variant& variant() { return GetParam(); }
  Result<Pool> TryNewPool(PoolOptions pool_options, const Device& on);
  Pool NewPool(PoolOptions pool_options = {});
  Pool NewCappedPool(std::size_t max_size);
  // The bytes of the variant's kind that the driver has come to hold in this test.
  std::size_t HeldBytes() const;
};

// Declares a suite that runs on each variant `v` for which the condition holds.
// NOLINTBEGIN(bugprone-macro-parentheses): Suite is a name.
#define SCENARIO_SUITE(Suite, condition)                                                        \
  using Suite = Scenario;                                                                       \
  GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Suite);                                         \
  INSTANTIATE_TEST_SUITE_P(                                                                     \
      , Suite,                                                                                  \
      testing::ValuesIn(Variants([]([[maybe_unused]] const Variant& v) { return condition; })), \
      testing::PrintToStringParamName())
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace scenarios
}  // namespace usmm

#endif  // USMM_TESTS_SCENARIOS_SCENARIO_H_
