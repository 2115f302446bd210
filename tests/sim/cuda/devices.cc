// The simulated CUDA driver: start-up, devices and contexts.
#include <utility>

#include "tests/sim/cuda/api.h"

namespace {

[[gnu::constructor]] void Load() {
  model::Install({sim::Driver::Vendor::kCuda, kSimulatedVersion});
}

#define NAME(code) {code, #code}
const char* NameOf(CUresult code) {
  static constexpr std::pair<CUresult, const char*> kNames[] = {
      NAME(CUDA_SUCCESS),
      NAME(CUDA_ERROR_INVALID_VALUE),
      NAME(CUDA_ERROR_OUT_OF_MEMORY),
      NAME(CUDA_ERROR_NOT_INITIALIZED),
      NAME(CUDA_ERROR_DEINITIALIZED),
      NAME(CUDA_ERROR_NO_DEVICE),
      NAME(CUDA_ERROR_INVALID_DEVICE),
      NAME(CUDA_ERROR_INVALID_CONTEXT),
      NAME(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED),
      NAME(CUDA_ERROR_INVALID_HANDLE),
      NAME(CUDA_ERROR_ILLEGAL_STATE),
      NAME(CUDA_ERROR_NOT_FOUND),
      NAME(CUDA_ERROR_NOT_READY),
      NAME(CUDA_ERROR_ILLEGAL_ADDRESS),
      NAME(CUDA_ERROR_CONTEXT_IS_DESTROYED),
      NAME(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED),
      NAME(CUDA_ERROR_PEER_ACCESS_NOT_ENABLED),
      NAME(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED),
      NAME(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED),
      NAME(CUDA_ERROR_NOT_SUPPORTED),
      NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED),
      NAME(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED),
      NAME(CUDA_ERROR_STREAM_CAPTURE_MERGE),
      NAME(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED),
      NAME(CUDA_ERROR_STREAM_CAPTURE_UNJOINED),
      NAME(CUDA_ERROR_STREAM_CAPTURE_ISOLATION),
      NAME(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT),
      NAME(CUDA_ERROR_CAPTURED_EVENT),
      NAME(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD),
      NAME(CUDA_ERROR_UNKNOWN)};
  const auto* found = std::ranges::find(kNames, code, &std::pair<CUresult, const char*>::first);
  return found == std::end(kNames) ? nullptr : found->second;
}

// The figures are an H100's. An attribute from a later version is an invalid value.
int Attribute(int attribute, int device) {
  const sim::DeviceConfig& config = model::ConfigOf(device);
  const auto since = [](int version, int value) {
    Require(kSimulatedVersion >= version);
    return value;
  };
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK:
      return 49152;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return 232448;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return 233472;
    case CU_DEVICE_ATTRIBUTE_MAX_PITCH:
      return model::kMaxPitch;
    case CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT:
      return 512;
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
      return 1;
    case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM:
      return config.host_pointers_for_registered_memory;
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
      return config.managed_memory;
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
      return config.managed_memory && config.oversubscription;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED:
      return since(1002, config.page_mapping);
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
      return since(1100, config.page_mapping);
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
      return since(1102, model::HasPools(device));
    default:
      model::Refuse(Status::kInvalidValue);
  }
}

}  // namespace

SINCE(0, cuGetErrorName)(CUresult error, const char** name) {
  *name = NameOf(error);
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

SINCE(0, cuDriverGetVersion)(int* version) {
  *version = kSimulatedVersion / 100 * 1000 + kSimulatedVersion % 100 * 10;
  return CUDA_SUCCESS;
}

SINCE(0, cuInit)(unsigned flags) {
  return Run(Call::kInit, [&] {
    Require(flags == 0);
    model::Init();
  });
}

SINCE(0, cuDeviceGetCount)(int* count) {
  return Run(Call::kDescribe, [&] { Store(count, model::DeviceCount()); });
}

SINCE(0, cuDeviceGet)(CUdevice* device, int ordinal) {
  return Run(Call::kDescribe, [&] {
    model::ConfigOf(ordinal);
    Store(device, ordinal);
  });
}

SINCE(0, cuDeviceGetName)(char* name, int length, CUdevice device) {
  return Run(Call::kDescribe, [&] {
    model::ConfigOf(device);
    sim::abi::StoreName(name, length, "Simulated CUDA device");
  });
}

SINCE(0, cuDeviceTotalMem_v2)(size_t* bytes, CUdevice device) {
  return Run(Call::kDescribe, [&] { Store(bytes, model::ConfigOf(device).total_bytes); });
}

SINCE(0, cuDeviceGetAttribute)(int* value, CUdevice_attribute attribute, CUdevice device) {
  return Run(Call::kDescribe, [&] { Store(value, Attribute(attribute, device)); });
}

SINCE(0, cuMemGetInfo_v2)(size_t* free, size_t* total) {
  return Run(Call::kDescribe, [&] {
    StoreIfWanted(free, model::FreeBytes(model::CurrentDevice()));
    StoreIfWanted(total, model::ConfigOf(model::CurrentDevice()).total_bytes);
  });
}

SINCE(0, cuDevicePrimaryCtxRetain)(CUcontext* context, CUdevice device) {
  return Run(Call::kRetainContext, [&] { Store(context, model::RetainPrimary(device)); });
}

SINCE(0, cuDevicePrimaryCtxGetState)(CUdevice device, unsigned* flags, int* active) {
  return Run(Call::kDescribe, [&] {
    Store(flags, 0);
    Store(active, model::IsPrimaryActive(device));
  });
}

SINCE(0, cuDevicePrimaryCtxRelease)(CUdevice device) {
  return Run(Call::kReleaseContext, [&] { model::ReleasePrimary(device); });
}

SINCE(1100, cuDevicePrimaryCtxRelease_v2)(CUdevice device) {
  return Run(Call::kReleaseContext, [&] { model::ReleasePrimary(device); });
}

SINCE(1100, cuDevicePrimaryCtxReset_v2)(CUdevice device) {
  return Run(Call::kReleaseContext, [&] { model::ResetPrimary(device); });
}

SINCE(1200, cuCtxGetId)(CUcontext context, unsigned long long* id) {
  return Run(Call::kSwitchContext, [&] { Store(id, model::IdOfContext(context)); });
}

SINCE(1205, cuCtxRecordEvent)(CUcontext context, CUevent event) {
  return Run(Call::kRecordContext, [&] { model::RecordContext(context, event); });
}

SINCE(0, cuCtxGetCurrent)(CUcontext* context) {
  return Run(Call::kSwitchContext, [&] { Store(context, model::GetContext()); });
}

SINCE(0, cuCtxSetCurrent)(CUcontext context) {
  return Run(Call::kSwitchContext, [&] { model::SetContext(context); });
}

SINCE(0, cuCtxPushCurrent_v2)(CUcontext context) {
  return Run(Call::kSwitchContext, [&] { model::PushContext(context); });
}

SINCE(0, cuCtxPopCurrent_v2)(CUcontext* context) {
  return Run(Call::kSwitchContext, [&] { StoreIfWanted(context, model::PopContext()); });
}

SINCE(0, cuCtxGetDevice)(CUdevice* device) {
  return Run(Call::kDescribe, [&] { Store(device, model::CurrentDevice()); });
}

SINCE(0, cuCtxSynchronize)() {
  return Run(Call::kSynchronizeContext, [&] { model::WaitForContext(); });
}

SINCE(0, cuDeviceCanAccessPeer)(int* can, CUdevice device, CUdevice owner) {
  return Run(Call::kDescribe, [&] { Store(can, model::CanAccessPeer(device, owner)); });
}

SINCE(0, cuCtxEnablePeerAccess)(CUcontext owner, unsigned flags) {
  return Run(Call::kSetAccess, [&] {
    Require(flags == 0);
    model::SetPeerAccess(model::DeviceOfContext(owner), true);
  });
}

SINCE(0, cuCtxDisablePeerAccess)(CUcontext owner) {
  return Run(Call::kSetAccess, [&] { model::SetPeerAccess(model::DeviceOfContext(owner), false); });
}
