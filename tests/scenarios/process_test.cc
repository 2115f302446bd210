// A process's first and last moments, forks, and other processes. This program never loads the
// driver itself: each test runs in a child, which has to exit with 0 and print nothing.
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <source_location>
#include <thread>

#include "tests/sim/sim.h"
#include "usmm/adapter.h"
#include "usmm/usmm.h"

// ThreadSanitizer would otherwise sleep for a second at the exit of every forked child.
extern "C" const char* __tsan_default_options() { return "atexit_sleep_ms=0"; }

namespace usmm::scenarios {
namespace {

constexpr std::size_t kMiB = std::size_t{1} << 20;

// GoogleTest's own assertions are mute in a child.
void Check(bool condition, std::source_location where = std::source_location::current()) {
  if (condition) return;
  std::fprintf(stderr, "%s:%u: check failed\n", where.file_name(), where.line());
  _exit(1);
}

void InANewProcess(void (*body)()) {
  for (const char* strategy : {"arena", "driver"}) {
    SCOPED_TRACE(strategy);
    EXPECT_EXIT(
        {
          setenv("USMM_STRATEGY", strategy, 1);
          alarm(120);  // A deadlock ends here.
          body();
          std::exit(0);
        },
        testing::ExitedWithCode(0), "^$");
  }
}

void CheckExitsCleanly(pid_t child) {
  int status = 0;
  Check(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == 0);
}

// The simulated driver is the one that the test's folder names, whatever else is installed.
std::string Vendor() {
  if (sim::LoadedDriver().vendor == sim::Driver::Vendor::kNone) ListDevices().value();
  return sim::LoadedDriver().cuda() ? "cuda" : "hip";
}

TEST(Process, UsingDevice1CreatesNoContextOnDevice0) {
  InANewProcess([] {
    sim::Configure({.devices = {{}, {}}});
    const Device device = *Device::Open(Vendor() + ":1");
    const Stream stream = *device.CreateStream();
    void* block = *device.pool(Kind::kDevice).AllocateAsync(kMiB, stream);
    std::thread([&] {
      const sim::Handle before = sim::CurrentContext();
      FreeAsync(block, stream).value();
      for (const Kind kind : kAllKinds) {
        const Pool& pool = device.pool(kind);
        Free(*pool.AllocateZeroed(kMiB)).value();
        FreeAsync(*pool.AllocateAsync(kMiB, device.Borrow(nullptr)), device.default_stream())
            .value();
        device.Synchronize().value();
        pool.Trim().value();
      }
      device.QueryMemory().value();
      Check(sim::CurrentContext() == before);
      sim::Fail(sim::Call::kAllocate);
      Check(device.pool(Kind::kHost).Allocate(100 * kMiB).code() == ErrorCode::kDriver);
      Check(sim::CurrentContext() == before);
    }).join();
    Check(sim::ContextsEverCreated(0) == 0 && sim::ContextsEverCreated(1) == 1);
  });
}

TEST(Process, ListingDevicesCreatesNoContext) {
  InANewProcess([] { Check(!Vendor().empty() && sim::ContextsEverCreated(0) == 0); });
}

struct Belongings {
  void Fill() {
    device = *Device::Open(Vendor());
    stream = *device->CreateStream();
    pool = *device->CreatePool(Kind::kDevice);
    buffers.push_back(*Buffer<char>::Create(*pool, kMiB, *stream));
    for (const Kind kind : kAllKinds) {
      buffers.push_back(*Buffer<char>::Create(device->pool(kind), kMiB));
    }
  }

  std::vector<Buffer<char>> buffers;
  std::optional<Device> device;
  std::optional<Stream> stream;
  std::optional<Pool> pool;
};

thread_local Belongings per_thread;

TEST(Process, AfterAResetTheDefaultDeviceWorksAndTheExitIsQuiet) {
  InANewProcess([] {
    setenv("USMM_DEVICE", Vendor().c_str(), 1);
    Belongings in_main;
    in_main.Fill();
    FreeIdle(*DefaultDevice().pool(Kind::kShared).Allocate(kMiB)).value();
    sim::ResetDevice(0);
    FreeIdle(*DefaultDevice().pool(Kind::kShared).Allocate(kMiB)).value();
    Belongings after_it;
    after_it.Fill();
    sim::ResetDevice(0);
  });
}

// The simulated driver aborts the process if it is called after its shutdown.
TEST(Process, StaticsAndThreadLocalsMayOutliveTheDriver) {
  InANewProcess([] {
    static Belongings older_than_the_driver;
    older_than_the_driver.Fill();
    per_thread.Fill();
    std::thread([] { per_thread.Fill(); }).join();
    static Belongings younger_than_the_driver;
    younger_than_the_driver.Fill();
  });
}

void InTheForkedChild(const Device& gpu, const Stream& stream, const Device& cpu, void* gpu_block) {
  alarm(60);
  Check(FreeAsync(gpu_block, stream).ok());
  const Result<void*> refused = gpu.pool(Kind::kDevice).AllocateAsync(kMiB, stream);
  Check(refused.code() == ErrorCode::kDriverGone);
  Check(refused.error().message.find("fork") != std::string::npos);
  Check(gpu.pool(Kind::kHost).Allocate(kMiB).code() == ErrorCode::kDriverGone);
  auto* block = static_cast<char*>(*cpu.pool(Kind::kDevice).Allocate(kMiB));
  block[kMiB - 1] = 1;
  Check(Free(block).ok());
  Check(sim::CallsAfterFork() == 0);
}

TEST(Process, AChildForkedAmidAllocationsKeepsTheCpuAndIsToldOfTheGpu) {
#ifdef WITH_ADDRESS_SANITIZER
  GTEST_SKIP() << "AddressSanitizer's own heap is not safe in the child of a threaded process";
#endif
  InANewProcess([] {
    const Device gpu = *Device::Open(Vendor());
    const Device cpu = *Device::Open("cpu");
    const Stream stream = *gpu.CreateStream();
    void* block = *gpu.pool(Kind::kDevice).AllocateAsync(kMiB, stream);
    const auto churn = [](const std::stop_token& stop, const Device& device, const Stream& on) {
      const Pool& pool = device.pool(Kind::kDevice);
      for (std::size_t i = 1; !stop.stop_requested(); ++i) {
        FreeAsync(*pool.AllocateAsync(i % 64 * kMiB + 1, on), on).value();
        FreeIdle(*pool.Allocate(kMiB)).value();
        if (i % 16 == 0) pool.Trim().value();
      }
    };
    const std::jthread on_gpu(churn, gpu, stream);
    const std::jthread on_cpu(churn, cpu, *cpu.CreateStream());
    for (int i = 0; i < 10; ++i) {
      const pid_t child = fork();
      if (child == 0) {
        InTheForkedChild(gpu, stream, cpu, block);
        std::exit(0);
      }
      CheckExitsCleanly(child);
    }
    FreeAsync(block, stream).value();
  });
}

void ImportAndAnswer(int from_exporter) {
  ExportedBlock ticket;
  Check(read(from_exporter, &ticket, sizeof ticket) == sizeof ticket);
  const Device device = *Device::Open(Vendor());
  const Stream stream = *device.CreateStream();
  auto* view = static_cast<char*>(*Import(device, ticket));
  Check(*Import(device, ticket) == view);
  std::array<char, 2> bytes = {0, 'b'};
  Copy(bytes.data(), view + 99, 1, stream).value();
  Copy(view, &bytes[1], 1, stream).value();
  Check(Copy(bytes.data(), view + 99, 2, stream).code() == ErrorCode::kOutOfBounds);
  stream.Synchronize().value();
  Check(bytes[0] == 'a');
  CloseImport(view).value();
  CloseImport(view).value();
  Check(sim::Held().foreign_ranges == 0);
}

TEST(Process, APooledBlockOpensInASecondProcess) {
  InANewProcess([] {
    std::array<int, 2> ends{};
    Check(pipe(ends.data()) == 0);
    const pid_t importer = fork();
    if (importer == 0) {
      close(ends[1]);
      return ImportAndAnswer(ends[0]);
    }
    const Device device = *Device::Open(Vendor());
    const Stream stream = *device.CreateStream();
    Check(Export(*device.pool(Kind::kDevice).Allocate(100)).code() == ErrorCode::kUnsupported);
    PoolOptions options;
    options.shareable = true;
    const Pool pool = *device.CreatePool(Kind::kDevice, options);
    pool.Allocate(1000).value();  // So that the shared block has an offset.
    void* block = *pool.Allocate(100);
    char byte = 'a';
    Fill(block, 100, &byte, 1, stream).value();
    stream.Synchronize().value();
    const ExportedBlock ticket = *Export(block);
    Check(write(ends[1], &ticket, sizeof ticket) == sizeof ticket);
    CheckExitsCleanly(importer);
    Copy(&byte, block, 1, stream).value();
    stream.Synchronize().value();
    Check(byte == 'b');
  });
}

std::string WhyUnavailable() {
  const std::string vendor = Vendor();
  Check(Device::Open(vendor).code() == ErrorCode::kUnavailable);
  Free(*Device::Open("cpu")->pool(Kind::kDevice).Allocate(1)).value();
  const DeviceList list = *ListDevices();
  for (const DeviceList::Unavailable& missing : list.unavailable) {
    if (missing.backend == vendor) return missing.reason;
  }
  return "";
}

TEST(Process, ADriverWithNoDeviceSaysSo) {
  InANewProcess([] {
    sim::Configure({.devices = {}});
    const std::string reason = WhyUnavailable();
    Check(reason.find(sim::LoadedDriver().cuda() ? "NO_DEVICE" : "NoDevice") != std::string::npos);
  });
}

// These two run on drivers that lack symbols.

TEST(BrokenDriver, TheMissingSymbolIsNamed) {
  InANewProcess([] { Check(WhyUnavailable().find("EventQuery") != std::string::npos); });
}

TEST(PartialDriver, AbilitiesWithAMissingSymbolAreOff) {
  InANewProcess([] {
    const Device device = *Device::Open(Vendor());
    Check(!device.info().abilities.page_mapping && !device.info().abilities.driver_pools);
    const Stream stream = *device.CreateStream();
    FreeAsync(*device.pool(Kind::kDevice).AllocateAsync(kMiB, stream), stream).value();
    device.Synchronize().value();
    device.pool(Kind::kDevice).Trim().value();
    Check(sim::Held().device_bytes == 0);
  });
}

}  // namespace
}  // namespace usmm::scenarios
