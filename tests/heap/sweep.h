// Runs a short program again and again, and fails another of usmm's host allocations each time:
//
//   SWEEP(Frees) {
//     const Pool pool = run.NewPool();
//     void* block = run.Call([&] { return pool.Allocate(100); });
//     run.Free([&] { return Free(block); });
//   }
//
// Only the code in these lambdas sees the failing heap. After each run the pools have to empty, and
// the driver has to hold what it held before. docs/testing.md says more.
#ifndef USMM_TESTS_HEAP_SWEEP_H_
#define USMM_TESTS_HEAP_SWEEP_H_

#include <gtest/gtest.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <new>
#include <optional>
#include <ostream>
#include <source_location>
#include <string>
#include <vector>

#include "tests/heap/failing_heap.h"
#include "tests/sim/sim.h"
#include "usmm/usmm.h"
#include "usmm/usmm_c.h"

namespace usmm::heap {

inline constexpr std::size_t kMiB = std::size_t{1} << 20;

struct Variant {
  Kind kind = Kind::kDevice;
  Strategy strategy = Strategy::kArena;
  Backing backing = Backing::kAuto;
};

void PrintTo(const Variant& variant, std::ostream* out);

// False on the CPU.
inline bool Simulated() { return sim::LoadedDriver().vendor != sim::Driver::Vendor::kNone; }
// Elsewhere each run that captures would leave a pool behind for good. The API fuzzer covers those
// drivers.
inline bool ReportsDeadGraphs() {
  return sim::LoadedDriver().cuda() && sim::LoadedDriver().version >= 1103;
}
// A block of another process, if the device can share.
const std::optional<ExportedBlock>& ForeignTicket();

// One run of a program. A check that fails ends it with an exception.
class Run {
 public:
  using Where = std::source_location;

  Run(Variant variant, Countdown countdown);

  const Variant& variant() const { return variant_; }
  const Device& device() const { return *device_; }
  static std::string DeviceId(int ordinal);
  PoolOptions Options(PoolOptions options = {}) const;
  // A pool of the variant that lives to the end of the run, whose figures are watched.
  Pool NewPool(const PoolOptions& options = {});
  Stream NewStream() const { return *device().CreateStream(); }

  // Makes a call that may throw std::bad_alloc. Then it must have changed nothing, which
  // `unchanged` may check further, and is repeated. Returns what it returns.
  template <typename Body>
  auto Try(const Body& body, const std::function<bool()>& unchanged = {},
           Where where = Where::current()) {
    const std::string before = Snapshot();
    try {
      const FailingHeap heap(Step(where));
      return body();
    } catch (const std::bad_alloc&) {
      Check(countdown_.left == 0, "bad_alloc while the heap works", where);
    }
    Check(Snapshot() == before, "a refused call changed " + before + " to " + Snapshot(), where);
    Check(!unchanged || unchanged(), "a refused call had an effect", where);
    return body();
  }

  // The same for a call whose Result has to be a success. Returns its value.
  template <typename Body>
  auto Call(const Body& body, const std::function<bool()>& unchanged = {},
            Where where = Where::current()) {
    auto result = Try(body, unchanged, where);
    Check(result.ok(), result.error().message, where);
    return std::move(result).value();
  }

  // The same for a call of the C interface.
  void CallC(const std::function<usmm_result_t()>& body, usmm_result_t expected = USMM_SUCCESS,
             Where where = Where::current());

  // Makes a call that must not throw, such as a destructor.
  void NoThrow(const std::function<void()>& body, Where where = Where::current());
  // Makes a call that must not throw, and must give the `expected` code.
  void Free(const std::function<Result<void>()>& body, ErrorCode expected = ErrorCode::kOk,
            Where where = Where::current());
  void FreeC(const std::function<usmm_result_t()>& body, usmm_result_t expected = USMM_SUCCESS,
             Where where = Where::current());

  // Allocates through Call, and has the stream write the block where the checker sees it.
  void* Allocate(const Pool& pool, std::size_t bytes, StreamRef stream, NativeStream native,
                 Where where = Where::current());
  void* Allocate(const Pool& pool, std::size_t bytes, const Stream& stream,
                 Where where = Where::current()) {
    return Allocate(pool, bytes, stream, stream.native(), where);
  }
  // Holds the stream up for as long as the result lives.
  static std::shared_ptr<void> Stall(const Stream& stream);
  static std::string Read(const void* address, std::size_t bytes, const Stream& stream);

  static void Check(bool condition, const std::string& problem, Where where = Where::current());
  bool heap_failed() const { return countdown_.left == 0; }
  // The checks at the end.
  void Finish();

 private:
  Countdown& Step(Where where);
  std::string Snapshot() const;

  const Variant variant_;
  Countdown countdown_;
  std::string held_before_;
  std::optional<Device> device_;
  std::vector<Pool> pools_;
};

class Sweep : public testing::TestWithParam<Variant> {
 protected:
  static void FailEachAllocationOf(void (*program)(heap::Run&));
};

// For programs that no pool's set-up matters to.
class SweepOnce : public Sweep {};

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names.
#define SWEEP_IN(Suite, Name)                         \
  void Name(Run& run);                                \
  TEST_P(Suite, Name) { FailEachAllocationOf(Name); } \
  void Name(Run& run)
// NOLINTEND(bugprone-macro-parentheses)
#define SWEEP(Name) SWEEP_IN(Sweep, Name)
#define SWEEP_ONCE(Name) SWEEP_IN(SweepOnce, Name)

}  // namespace usmm::heap

#endif  // USMM_TESTS_HEAP_SWEEP_H_
