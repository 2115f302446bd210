#include "tests/hardware/driver.h"

#include <dlfcn.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <stdexcept>
#include <thread>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace hardware {
namespace {

// `spin` waits until flags[0] is set or three seconds have passed, then sets flags[1].
constexpr const char* kKernels = R"(
.version 6.0
.target sm_50
.address_size 64
.visible .entry spin(.param .u64 flags) {
  .reg .pred %again;
  .reg .u32 %released;
  .reg .u64 %flags, %now, %deadline;
  ld.param.u64 %flags, [flags];
  mov.u64 %deadline, %globaltimer;
  add.u64 %deadline, %deadline, 3000000000;
poll:
  ld.volatile.global.u32 %released, [%flags];
  mov.u64 %now, %globaltimer;
  setp.eq.u32 %again, %released, 0;
  setp.lt.and.u64 %again, %now, %deadline, %again;
  @%again bra poll;
  st.volatile.global.u32 [%flags + 4], 1;
  ret;
}
.visible .entry poke(.param .u64 to, .param .u64 nanoseconds) {
  .reg .pred %again;
  .reg .u64 %to, %now, %deadline;
  ld.param.u64 %deadline, [nanoseconds];
  mov.u64 %now, %globaltimer;
  add.u64 %deadline, %deadline, %now;
wait:
  mov.u64 %now, %globaltimer;
  setp.lt.u64 %again, %now, %deadline;
  @%again bra wait;
  ld.param.u64 %to, [to];
  st.global.u8 [%to], 1;
  ret;
})";

void* Find(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  return library == nullptr ? nullptr : dlsym(library, name);
}

CUfunction Kernel(const char* name) {
  static CUmodule module = [] {
    CUmodule loaded = nullptr;
    CU(cuModuleLoadData, &loaded, kKernels);
    return loaded;
  }();
  CUfunction function = nullptr;
  CU(cuModuleGetFunction, &function, module, name);
  return function;
}

template <typename... Args>
void Launch(const char* kernel, CUstream stream, Args... args) {
  std::array<void*, sizeof...(args)> arguments = {static_cast<void*>(&args)...};
  CU(cuLaunchKernel, Kernel(kernel), 1, 1, 1, 1, 1, 1, 0, stream, arguments.data(), nullptr);
}

}  // namespace

bool RunsKernels() { return Find("cuModuleLoadData") != nullptr; }

void* Bind(const char* name) {
  if (void* symbol = Find(name)) return symbol;
  throw std::runtime_error(std::string("the driver lacks ") + name);
}

void Check(const char* name, CUresult status) {
  if (status != CUDA_SUCCESS) throw std::runtime_error(name + (" gave " + std::to_string(status)));
}

void UsePrimaryContext() {
  static CUcontext primary = [] {
    CUcontext context = nullptr;
    CU(cuInit, 0);
    CU(cuDevicePrimaryCtxRetain, &context, 0);
    return context;
  }();
  CU(cuCtxSetCurrent, primary);
}

CUstream CreateStream() {
  CUstream stream = nullptr;
  CU(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  return stream;
}

void Set(CUstream stream, void* to, unsigned char value, std::size_t bytes) {
  CU(cuMemsetD8Async, Address(to), value, bytes, stream);
}

void Copy(CUstream stream, void* to, const void* from, std::size_t bytes) {
  CU(cuMemcpyAsync, Address(to), Address(from), bytes, stream);
}

std::vector<unsigned char> Read(CUstream stream, const void* from, std::size_t bytes) {
  std::vector<unsigned char> data(bytes);
  Copy(stream, data.data(), from, bytes);
  CU(cuStreamSynchronize, stream);
  return data;
}

testing::AssertionResult Holds(CUstream stream, const void* from, unsigned char value,
                               std::size_t bytes) {
  const std::vector<unsigned char> data = Read(stream, from, bytes);
  if (data.front() == value && std::memcmp(data.data(), data.data() + 1, bytes - 1) == 0) {
    return testing::AssertionSuccess();
  }
  const auto wrong = std::ranges::find_if(data, [&](unsigned char b) { return b != value; });
  return testing::AssertionFailure()
         << "byte " << wrong - data.begin() << " is " << +*wrong << ", not " << +value;
}

void Poke(CUstream stream, void* to, std::chrono::milliseconds delay) {
  Launch("poke", stream, to, std::chrono::nanoseconds(delay).count());
}

void Delay(CUstream stream, void* scratch, std::chrono::milliseconds delay) {
  if (RunsKernels()) return Poke(stream, scratch, delay);
  const auto sleep = [](void* milliseconds) {
    std::this_thread::sleep_for(std::chrono::milliseconds(Address(milliseconds)));
  };
  CU(cuLaunchHostFunc, stream, sleep, reinterpret_cast<void*>(delay.count()));
}

struct Stall::Flags {
  std::atomic<std::uint32_t> released = 0;
  std::atomic<std::uint32_t> over = 0;
};

Stall::Stall(CUstream stream) {
  // Never freed: that would wait for the whole device.
  void* pinned = nullptr;
  CU(cuMemHostAlloc, &pinned, sizeof(Flags), CU_MEMHOSTALLOC_DEVICEMAP);
  flags_ = new (pinned) Flags;
  if (RunsKernels()) {
    Launch("spin", stream, pinned);
    return;
  }
  const auto spin_on_host = [](void* data) {
    auto* flags = static_cast<Flags*>(data);
    for (int step = 0; step < 3000 && flags->released == 0; ++step) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    flags->over = 1;
  };
  CU(cuLaunchHostFunc, stream, spin_on_host, flags_);
}

bool Stall::holding() const { return flags_->released == 0 && flags_->over == 0; }

void Stall::Release() { flags_->released = 1; }

#if CUDA_VERSION >= 12040
bool GreenContext::IsAvailable() { return Find("cuGreenCtxCreate") != nullptr; }

GreenContext::GreenContext() {
  CUdevResource whole{};
  CUdevResource part{};
  unsigned parts = 1;
  CUdevResourceDesc description = nullptr;
  CUcontext context = nullptr;
  CU(cuDeviceGetDevResource, 0, &whole, CU_DEV_RESOURCE_TYPE_SM);
  CU(cuDevSmResourceSplitByCount, &part, &parts, &whole, nullptr, 0, 16);
  CU(cuDevResourceGenerateDesc, &description, &part, 1);
  CU(cuGreenCtxCreate, &green_, description, 0, CU_GREEN_CTX_DEFAULT_STREAM);
  CU(cuCtxFromGreenCtx, &context, green_);
  CU(cuCtxSetCurrent, context);
}

GreenContext::~GreenContext() {
  EXPECT_NO_THROW(UsePrimaryContext());
  EXPECT_NO_THROW(CU(cuGreenCtxDestroy, green_));
}
#else
bool GreenContext::IsAvailable() { return false; }
GreenContext::GreenContext() { throw std::runtime_error("these headers have no green contexts"); }
GreenContext::~GreenContext() = default;
#endif

std::vector<Target> Targets() {
  std::vector<Target> targets;
  const usmm::DeviceList list = usmm::ListDevices().value();
  for (const usmm::DeviceInfo& info : list.devices) {
    if (info.id != "cuda:0" && !(info.id == "hip:0" && info.driver.ends_with("CUDA"))) continue;
    targets.push_back({info.id, usmm::Strategy::kArena});
    targets.push_back({info.id, usmm::Strategy::kDriver});
  }
  return targets;
}

void HardwareTest::SetUp() {
  UsePrimaryContext();
  if (RunsKernels()) Kernel("spin");  // Loading it may wait for the device.
  device_ = usmm::Device::Open(GetParam().device).value();
}

void HardwareTest::TearDown() {
  CU(cuCtxSynchronize);
  for (const CUdeviceptr block : scratch_) CU(cuMemFree, block);
  if (device_) device_->Synchronize().value();
}

usmm::Pool HardwareTest::NewPool(usmm::Kind kind, usmm::PoolOptions options) const {
  options.strategy = GetParam().strategy;
  return device_->CreatePool(kind, options).value();
}

void* HardwareTest::Scratch(std::size_t bytes) {
  CUdeviceptr block = 0;
  CU(cuMemAlloc, &block, bytes);
  scratch_.push_back(block);
  return reinterpret_cast<void*>(block);
}

Child RunChild(const std::string& arguments, const std::string& tool) {
  const std::string self = std::filesystem::read_symlink("/proc/self/exe");
  const std::string command = absl::StrCat(tool, " '", self, "' ", arguments, " 2>&1");
  FILE* pipe = popen(command.c_str(), "r");
  if (pipe == nullptr) throw std::runtime_error("cannot run " + command);
  std::string output;
  for (int c = 0; (c = std::fgetc(pipe)) != EOF;) output += static_cast<char>(c);
  const int status = pclose(pipe);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, output};
}

void Visit(const std::string& handle, std::size_t offset) {
  UsePrimaryContext();
  CUipcMemHandle native{};
  absl::HexStringToBytes(handle).copy(native.reserved, sizeof native.reserved);
  CUdeviceptr base = 0;
  CU(cuIpcOpenMemHandle, &base, native, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  void* byte = reinterpret_cast<void*>(base + offset);
  Set(nullptr, byte, Read(nullptr, byte, 1).front() + 1, 1);
  CU(cuCtxSynchronize);
  CU(cuIpcCloseMemHandle, base);
}

}  // namespace hardware
