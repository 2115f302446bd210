// What compute-sanitizer sees of the blocks inside a pool.
#include <chrono>
#include <cstdlib>
#include <string>

#include "tests/hardware/driver.h"

namespace hardware {
namespace {

constexpr std::size_t kBlockBytes = 100;

// Frees while kernels are still queued, reuses on the same stream and on another, and replays a
// graph whose temporaries share their addresses.
void RunCorrectProgram(const usmm::Device& device, const usmm::Pool& pool) {
  const usmm::Stream a = device.CreateStream().value();
  const usmm::Stream b = device.CreateStream().value();
  const auto use = [&](const usmm::Stream& stream, std::size_t bytes, int milliseconds) {
    auto* block = static_cast<char*>(pool.AllocateAsync(bytes, stream).value());
    Poke(Native(stream), block, std::chrono::milliseconds(milliseconds));
    Poke(Native(stream), block + bytes - 1);
    usmm::FreeAsync(block, stream).value();
  };
  for (const std::size_t bytes : {5000, 100, 1, 70'000, 9'000'001}) {
    use(a, bytes, 30);
    use(b, bytes + 1, 0);
  }
  device.Synchronize().value();

  CU(cuStreamBeginCapture, Native(a), CU_STREAM_CAPTURE_MODE_GLOBAL);
  for (const std::size_t bytes : {5000, 100, 6000}) use(a, bytes, 0);
  CUgraph graph = nullptr;
  CU(cuStreamEndCapture, Native(a), &graph);
  CUgraphExec executable = nullptr;
  CU(cuGraphInstantiateWithFlags, &executable, graph, 0);
  for (int launch = 0; launch < 3; ++launch) {
    CU(cuGraphLaunch, executable, Native(a));
    use(a, kBlockBytes, 0);
  }
  CU(cuGraphExecDestroy, executable);
  CU(cuGraphDestroy, graph);
  device.Synchronize().value();
  pool.Trim().value();
  use(a, kBlockBytes, 0);
}

class ComputeSanitizer : public testing::TestWithParam<usmm::Kind> {
 protected:
  void SetUp() override {
    if (std::system("command -v compute-sanitizer >/dev/null") != 0) {
      GTEST_SKIP() << "compute-sanitizer is not on the PATH";
    }
  }

  Child Run(const std::string& program, const std::string& backing = "auto") const {
    return RunChild("subject " + program + " " + usmm::ToString(GetParam()),
                    "USMM_BACKING=" + backing + " compute-sanitizer --error-exitcode 9");
  }
};

TEST_P(ComputeSanitizer, ReportsAnOverrunAndAUseAfterFree) {
  for (const char* program : {"overrun", "use-after-free"}) {
    const Child child = Run(program);
    EXPECT_NE(child.output.find("Invalid __global__ write of size 1"), std::string::npos)
        << program << ": " << child.output;
  }
}

TEST_P(ComputeSanitizer, ReportsNothingInACorrectProgram) {
  for (const char* backing : {"auto", "pages"}) {
    const Child child = Run("correct", backing);
    EXPECT_EQ(child.exit_code, 0) << backing << ": " << child.output;
  }
}

INSTANTIATE_TEST_SUITE_P(, ComputeSanitizer, testing::ValuesIn(usmm::kAllKinds),
                         [](const auto& test) { return usmm::ToString(test.param); });

}  // namespace

void RunSubject(const std::string& program, usmm::Kind kind) {
  UsePrimaryContext();
  const usmm::Device device = usmm::Device::Open("cuda:0").value();
  const usmm::Pool& pool = device.pool(kind);
  const usmm::Stream stream = device.CreateStream().value();
  auto* block = static_cast<char*>(pool.AllocateAsync(kBlockBytes, stream).value());
  void* neighbour = pool.AllocateAsync(kBlockBytes, stream).value();

  if (program == "overrun") Poke(Native(stream), block + kBlockBytes);
  usmm::FreeAsync(block, stream).value();
  if (program == "use-after-free") Poke(Native(stream), block);
  usmm::FreeAsync(neighbour, stream).value();
  if (program == "correct") RunCorrectProgram(device, pool);
  (void)device.Synchronize();  // The tool fails it after a bad write.
}

}  // namespace hardware
