#include "tests/heap/sweep.h"

#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <future>
#include <stdexcept>

#include "absl/strings/str_cat.h"
#include "tests/process/exporter.h"

namespace usmm::heap {
namespace {

using absl::StrCat;

constexpr unsigned kSecondsUntilHung = 60;

std::optional<ExportedBlock> g_ticket;

// Where the sweep is, for a report.
Countdown g_plan;
std::source_location g_step;

void PrintPosition() {
  std::fprintf(
      stderr, "Allocation %ju failed%s, in the call at %s:%u, from:\n", std::uintmax_t{g_plan.left},
      g_plan.outage == Outage::kOnce ? "" : " and all after it", g_step.file_name(), g_step.line());
  PrintLastFailure();
}

// The process ends here, so it is no matter what the handler interrupts.
// NOLINTBEGIN(bugprone-signal-handler)
void ReportCrashes() {
  for (const int signal : {SIGABRT, SIGALRM, SIGSEGV}) {
    std::signal(signal, [](int caught) {
      std::fputs(caught == SIGALRM ? "A run hangs.\n" : "A run crashed.\n", stderr);
      PrintPosition();
      std::fflush(stdout);
      std::_Exit(1);
    });
  }
}
// NOLINTEND(bugprone-signal-handler)

// What the simulated driver holds, or on the CPU, the open files.
std::string Held() {
  if (Simulated()) return sim::ToString(sim::Held());
  return StrCat(std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}), " files");
}

std::vector<Variant> Variants() {
  std::vector<Variant> variants = {{Kind::kDevice, Strategy::kArena, Backing::kSlabs},
                                   {Kind::kDevice, Strategy::kDriver}};
  if (!Simulated() || sim::LoadedDriver().AtLeast(1002, 0)) {
    variants.push_back({Kind::kDevice, Strategy::kArena, Backing::kPages});
  }
  // On the CPU the kinds are all alike.
  if (Simulated()) {
    variants.push_back({Kind::kHost, Strategy::kArena, Backing::kSlabs});
    variants.push_back({Kind::kShared, Strategy::kDriver});
  }
  return variants;
}

}  // namespace

INSTANTIATE_TEST_SUITE_P(, Sweep, testing::ValuesIn(Variants()), testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, SweepOnce, testing::Values(Variant()),
                         testing::PrintToStringParamName());

void PrintTo(const Variant& variant, std::ostream* out) {
  *out << ToString(variant.kind) << '_' << ToString(variant.strategy) << '_'
       << ToString(variant.backing);
}

const std::optional<ExportedBlock>& ForeignTicket() { return g_ticket; }

Run::Run(Variant variant, Countdown countdown) : variant_(variant), countdown_(countdown) {
  held_before_ = Held();
  device_ = *Device::Open(DeviceId(0), {.host_memory_size = 8192 * kMiB});
}

std::string Run::DeviceId(int ordinal) {
  return Simulated() ? StrCat(sim::LoadedDriver().cuda() ? "cuda:" : "hip:", ordinal) : "cpu";
}

PoolOptions Run::Options(PoolOptions options) const {
  options.strategy = variant_.strategy;
  options.backing = variant_.backing;
  return options;
}

Pool Run::NewPool(const PoolOptions& options) {
  return pools_.emplace_back(*device().CreatePool(variant_.kind, Options(options)));
}

void Run::CallC(const std::function<usmm_result_t()>& body, usmm_result_t expected, Where where) {
  const auto throwing = [&] {
    const usmm_result_t result = body();
    if (result == USMM_ERROR_OUT_OF_HEAP) throw std::bad_alloc();
    return result;
  };
  const usmm_result_t result = Try(throwing, {}, where);
  Check(result == expected, usmm_result_string(result), where);
  Check(!result || usmm_last_error()->code == result, "the last error has another code", where);
}

void Run::NoThrow(const std::function<void()>& body, Where where) {
  try {
    const FailingHeap heap(Step(where));
    body();
  } catch (const std::bad_alloc&) {
    Check(false, "a call that must not throw threw bad_alloc", where);
  }
}

void Run::Free(const std::function<Result<void>()>& body, ErrorCode expected, Where where) {
  Result<void> result;
  NoThrow([&] { result = body(); }, where);
  Check(result.code() == expected, StrCat(ToString(result.code()), ": ", result.error().message),
        where);
}

void Run::FreeC(const std::function<usmm_result_t()>& body, usmm_result_t expected, Where where) {
  usmm_result_t result = USMM_SUCCESS;
  NoThrow([&] { result = body(); }, where);
  Check(result == expected, usmm_result_string(result), where);
  Check(!result || usmm_last_error()->code == result, "the last error has another code", where);
}

void* Run::Allocate(const Pool& pool, std::size_t bytes, StreamRef stream, NativeStream native,
                    Where where) {
  void* block = Call([&] { return pool.AllocateAsync(bytes, stream); }, {}, where);
  if (Simulated()) sim::Write(native, block, bytes);
  return block;
}

std::shared_ptr<void> Run::Stall(const Stream& stream) {
  if (Simulated()) return std::make_shared<sim::Gate>(sim::Stall(stream.native()));
  const std::shared_ptr<std::promise<void>> go(new std::promise<void>, [](auto* promise) {
    promise->set_value();
    delete promise;
  });
  stream.Enqueue([gate = go->get_future().share()] { gate.wait(); }).value();
  return go;
}

std::string Run::Read(const void* address, std::size_t bytes, const Stream& stream) {
  std::string text(bytes, '?');
  Copy(text.data(), address, bytes, stream).value();
  stream.Synchronize().value();
  return text;
}

void Run::Check(bool condition, const std::string& problem, Where where) {
  if (!condition)
    throw std::runtime_error(StrCat(where.file_name(), ":", where.line(), ": ", problem));
}

Countdown& Run::Step(Where where) {
  if (!heap_failed()) g_step = where;
  return countdown_;
}

// A refused request may leave memory in a pool's cache, so reserved bytes are not part of this.
std::string Run::Snapshot() const {
  std::string text;
  for (const Pool& pool : pools_) {
    const PoolStats stats = pool.stats();
    absl::StrAppend(&text, "{", stats.live_bytes, " bytes in ", stats.live_blocks, " blocks, cap ",
                    pool.max_size(), ", threshold ", pool.release_threshold(), "}");
  }
  if (Simulated()) absl::StrAppend(&text, sim::Held().foreign_ranges, " foreign ranges");
  return text;
}

void Run::Finish() {
  device().Synchronize().value();
  for (const Pool& pool : pools_) {
    pool.Trim().value();
    const PoolStats stats = pool.stats();
    Check(stats.live_bytes == 0 && stats.live_blocks == 0, "a pool counts blocks that are gone");
    Check(stats.reserved_bytes == 0 && stats.pending_bytes == 0,
          StrCat("an idle pool keeps ", stats.reserved_bytes, " bytes, ", stats.pending_bytes,
                 " of them pending"));
  }
  pools_.clear();
  device_.reset();
  for (const std::string& fault : sim::TakeFaults()) Check(false, fault);
  Check(Held() == held_before_, StrCat("a leak: ", Held(), " in place of ", held_before_));
}

void Sweep::FailEachAllocationOf(void (*program)(heap::Run&)) {
  int runs = 0;
  for (const Outage outage : {Outage::kOnce, Outage::kAllThreads}) {
    bool reached = true;
    for (g_plan = {1, outage}; reached; ++g_plan.left, ++runs) {
      alarm(kSecondsUntilHung);
      try {
        heap::Run run(GetParam(), g_plan);
        program(run);
        run.Finish();
        reached = run.heap_failed();
      } catch (const std::exception& error) {
        PrintPosition();
        FAIL() << error.what();
      }
    }
  }
  RecordProperty("runs", runs);
}

}  // namespace usmm::heap

// Runs on the device that USMM_DEVICE names, which is the CPU or a simulated GPU.
int main(int argc, char** argv) {
  const usmm::Exporter exporter;
  usmm::heap::g_ticket = exporter.ticket();
  usmm::Device::Open().value();
  if (usmm::heap::Simulated()) {
    // Work runs late, so that the checker sees any reuse that comes too early.
    sim::Configure({.devices = {{}, {}}, .queries_per_progress = 3});
    sim::CollectFaults(true);
    sim::RetainPrimaryContext(1);
    sim::SetCurrentContext(sim::RetainPrimaryContext(0));
  }
  usmm::heap::ReportCrashes();
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
