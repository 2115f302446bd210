// The simulated HIP runtime: start-up, errors and devices.
#include <utility>

#include "tests/sim/hip/api.h"

namespace {

thread_local hipError_t last_error = hipSuccess;

[[gnu::constructor]] void Load() { model::Install({sim::Driver::Vendor::kHip, kSimulatedVersion}); }

#define NAME(code) {code, #code}
const char* NameOf(hipError_t code) {
  static constexpr std::pair<hipError_t, const char*> kNames[] = {
      NAME(hipSuccess),
      NAME(hipErrorInvalidValue),
      NAME(hipErrorOutOfMemory),
      NAME(hipErrorNotInitialized),
      NAME(hipErrorDeinitialized),
      NAME(hipErrorNoDevice),
      NAME(hipErrorInvalidDevice),
      NAME(hipErrorInvalidContext),
      NAME(hipErrorPeerAccessUnsupported),
      NAME(hipErrorInvalidHandle),
      NAME(hipErrorIllegalState),
      NAME(hipErrorNotFound),
      NAME(hipErrorNotReady),
      NAME(hipErrorIllegalAddress),
      NAME(hipErrorContextIsDestroyed),
      NAME(hipErrorPeerAccessAlreadyEnabled),
      NAME(hipErrorPeerAccessNotEnabled),
      NAME(hipErrorHostMemoryAlreadyRegistered),
      NAME(hipErrorHostMemoryNotRegistered),
      NAME(hipErrorNotSupported),
      NAME(hipErrorStreamCaptureUnsupported),
      NAME(hipErrorStreamCaptureInvalidated),
      NAME(hipErrorStreamCaptureMerge),
      NAME(hipErrorStreamCaptureUnmatched),
      NAME(hipErrorStreamCaptureUnjoined),
      NAME(hipErrorStreamCaptureIsolation),
      NAME(hipErrorStreamCaptureImplicit),
      NAME(hipErrorCapturedEvent),
      NAME(hipErrorStreamCaptureWrongThread),
      NAME(hipErrorUnknown)};
  const auto* found = std::ranges::find(kNames, code, &std::pair<hipError_t, const char*>::first);
  return found == std::end(kNames) ? nullptr : found->second;
}

// The figures are an MI250's.
int Attribute(int attribute, int device) {
  constexpr int kVirtualMemoryManagementSupported = 89;  // From 5.3.
  const sim::DeviceConfig& config = model::ConfigOf(device);
  switch (attribute) {
    case hipDeviceAttributeMaxSharedMemoryPerBlock:
      return 65536;
    case hipDeviceAttributeSharedMemPerBlockOptin:
      Require(kSimulatedVersion >= 600);
      return 0;
    case hipDeviceAttributeMaxPitch:
      return model::kMaxPitch;
    case hipDeviceAttributeCanMapHostMemory:
      return 1;
    case hipDeviceAttributeManagedMemory:
      return config.managed_memory;
    case hipDeviceAttributeConcurrentManagedAccess:
      return config.managed_memory && config.oversubscription;
    case hipDeviceAttributeMemoryPoolsSupported:
      return model::HasPools(device);
    case kVirtualMemoryManagementSupported:
      return config.page_mapping;
    default:
      model::Refuse(Status::kInvalidValue);
  }
}

}  // namespace

// From 7.0 on, a success leaves the last error in place.
hipError_t Run(Call call, absl::FunctionRef<void()> body) {
  const auto error = static_cast<hipError_t>(model::Enter(call, body));
  if (kSimulatedVersion < 700 || (error != hipSuccess && error != hipErrorNotReady))
    last_error = error;
  return error;
}

extern "C" const char* hipGetErrorName(hipError_t error) {
  return NameOf(error) ? NameOf(error) : "hipErrorUnknown";
}

SINCE(0, hipGetLastError)() { return std::exchange(last_error, hipSuccess); }

SINCE(0, hipPeekAtLastError)() { return last_error; }

SINCE(0, hipRuntimeGetVersion)(int* version) {
  *version = kSimulatedVersion / 100 * 10000000 + kSimulatedVersion % 100 * 100000;
  return hipSuccess;
}

SINCE(0, hipDriverGetVersion)(int* version) { return hipRuntimeGetVersion(version); }

SINCE(0, hipInit)(unsigned flags) {
  return Run(Call::kInit, [&] {
    Require(flags == 0);
    model::Init();
  });
}

SINCE(0, hipGetDeviceCount)(int* count) {
  return Run(Call::kDescribe, [&] { Store(count, model::DeviceCount()); });
}

SINCE(0, hipDeviceGet)(hipDevice_t* device, int ordinal) {
  return Run(Call::kDescribe, [&] {
    model::ConfigOf(ordinal);
    Store(device, ordinal);
  });
}

SINCE(0, hipDeviceGetName)(char* name, int length, hipDevice_t device) {
  return Run(Call::kDescribe, [&] {
    model::ConfigOf(device);
    sim::abi::StoreName(name, length, "Simulated HIP device");
  });
}

SINCE(0, hipDeviceTotalMem)(size_t* bytes, hipDevice_t device) {
  return Run(Call::kDescribe, [&] { Store(bytes, model::ConfigOf(device).total_bytes); });
}

SINCE(0, hipDeviceGetAttribute)(int* value, hipDeviceAttribute_t attribute, int device) {
  return Run(Call::kDescribe, [&] { Store(value, Attribute(attribute, device)); });
}

SINCE(0, hipMemGetInfo)(size_t* free, size_t* total) {
  return Run(Call::kDescribe, [&] {
    StoreIfWanted(free, model::FreeBytes(model::CurrentDevice()));
    StoreIfWanted(total, model::ConfigOf(model::CurrentDevice()).total_bytes);
  });
}

SINCE(0, hipGetDevice)(int* device) {
  return Run(Call::kSwitchContext, [&] { Store(device, model::CurrentDevice()); });
}

SINCE(0, hipSetDevice)(int device) {
  return Run(Call::kSwitchContext, [&] { model::SetDevice(device); });
}

SINCE(0, hipDevicePrimaryCtxRetain)(hipCtx_t* context, hipDevice_t device) {
  return Run(Call::kRetainContext, [&] { Store(context, model::RetainPrimary(device)); });
}

// A device's context lives as long as the runtime.
SINCE(0, hipDevicePrimaryCtxRelease)(hipDevice_t /*device*/) {
  return Run(Call::kReleaseContext, [] {});
}

SINCE(0, hipDeviceReset)() {
  return Run(Call::kReleaseContext, [] { model::ResetPrimary(model::CurrentDevice()); });
}

SINCE(0, hipDeviceSynchronize)() {
  return Run(Call::kSynchronizeContext, [&] { model::WaitForContext(); });
}

SINCE(0, hipDeviceCanAccessPeer)(int* can, int device, int owner) {
  return Run(Call::kDescribe, [&] { Store(can, model::CanAccessPeer(device, owner)); });
}

SINCE(0, hipDeviceEnablePeerAccess)(int owner, unsigned flags) {
  return Run(Call::kSetAccess, [&] {
    Require(flags == 0);
    model::SetPeerAccess(owner, true);
  });
}

SINCE(0, hipDeviceDisablePeerAccess)(int owner) {
  return Run(Call::kSetAccess, [&] { model::SetPeerAccess(owner, false); });
}
