// The HIP runtime, under the names that backends/common uses.
#ifndef USMM_BACKENDS_HIP_API_H_
#define USMM_BACKENDS_HIP_API_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "backends/common/library.h"
#include "backends/hip/abi.h"
#include "backends/hip/platform.h"
#include "usmm/result.h"
#include "usmm/types.h"

namespace usmm::internal::hip {

class Context;

// Constant once loaded, so any thread may use it.
class Api {
  // First, because the functions below bind themselves through it.
  Library library_;
  int version_ = 0;
  int devices_ = 0;

 public:
  // Loads and initialises the runtime.
  static Result<Api> Load();

  using Context = hip::Context;
  using Status = hipError_t;
  using Stream = hipStream_t;
  using Event = hipEvent_t;
  using Pointer = void*;
  using IpcHandle = hipIpcMemHandle_t;
  using Graph = hipGraph_t;
  using UserObject = NativeUserObject;
  using size_t = std::size_t;
  template <typename... Args>
  using Call = Function<hipError_t(Args...)>;

  static constexpr const char* kName = "hip";
  // Any call into NVIDIA's runtime gives a thread with no context that of device 0.
  static constexpr bool kStreamsCarryContext = !kOnNvidia;
  static constexpr bool kWaitsBreakAllCaptures = !kOnNvidia;
  // A stream that a reset has destroyed crashes the runtime from 7.0.
  static constexpr bool kHitChecksReset = true;

  static constexpr Status kSuccess = hipSuccess;
  static constexpr Status kInvalidValue = hipErrorInvalidValue;
  static constexpr Status kOutOfMemory = hipErrorOutOfMemory;
  static constexpr Status kInvalidContext = hipErrorInvalidContext;
  static constexpr Status kContextDestroyed = hipErrorContextIsDestroyed;
  static constexpr Status kNotReady = hipErrorNotReady;
  static constexpr Status kNotSupported = hipErrorNotSupported;
  static constexpr Status kPeerAlreadyEnabled = hipErrorPeerAccessAlreadyEnabled;
  static constexpr Status kPeerNotEnabled = hipErrorPeerAccessNotEnabled;

  std::string ErrorName(Status status) const;
  // Whether the thread has an error that outlasts a successful call.
  bool HasLastError() const {
    return (kOnNvidia || Has(kLastErrorSurvivesSuccess)) && peek_last_error.call() != kSuccess;
  }
  void ForgetLastError() const { (void)last_error.call(); }
  Function<const char*(hipError_t)> error_name = USMM_HIP_OPTIONAL(hipGetErrorName);
  Call<> last_error = USMM_HIP_REQUIRED(hipGetLastError);
  Call<> peek_last_error = USMM_HIP_REQUIRED(hipPeekAtLastError);

  // Devices.
  static constexpr auto kMaxPitch = hipDeviceAttributeMaxPitch;
  static constexpr auto kManaged = hipDeviceAttributeManagedMemory;
  static constexpr auto kConcurrentManaged = hipDeviceAttributeConcurrentManagedAccess;
  static constexpr auto kLocalMemory = hipDeviceAttributeMaxSharedMemoryPerBlock;
  bool Has(Version feature) const { return version_ >= feature; }
  bool keeps_released_pages() const { return !kOnNvidia && KeepsReleasedPages(version_); }
  int devices() const { return devices_; }
  std::string Describe() const;
  Result<size_t> OptInLocalMemory(int ordinal) const;
  Call<int*> runtime_version = USMM_HIP_REQUIRED(hipRuntimeGetVersion);
  Call<int*> device_count = USMM_HIP_REQUIRED(hipGetDeviceCount);
  Call<char*, int, hipDevice_t> device_name = USMM_HIP_REQUIRED(hipDeviceGetName);
  Call<size_t*, hipDevice_t> device_memory = USMM_HIP_REQUIRED(hipDeviceTotalMem);
  Call<int*, hipDeviceAttribute_t, int> device_attribute = USMM_HIP_REQUIRED(hipDeviceGetAttribute);
  Call<int*> get_device = USMM_HIP_REQUIRED(hipGetDevice);
  Call<int> set_device = USMM_HIP_REQUIRED(hipSetDevice);
  Call<hipCtx_t*, hipDevice_t> primary_retain = USMM_HIP_OPTIONAL(hipDevicePrimaryCtxRetain);
  Call<hipDevice_t> primary_release = USMM_HIP_OPTIONAL(hipDevicePrimaryCtxRelease);
  Call<> synchronize_all = USMM_HIP_REQUIRED(hipDeviceSynchronize);

  // Plain memory.
  static constexpr unsigned kHostFlags = hipHostMallocPortable | hipHostMallocMapped;
  static constexpr unsigned kAttachGlobal = hipMemAttachGlobal;
  Call<size_t*, size_t*> memory_info = USMM_HIP_REQUIRED(hipMemGetInfo);
  Call<void**, size_t> allocate_device = USMM_HIP_REQUIRED(hipMalloc);
  Call<void**, size_t, unsigned> allocate_managed = USMM_HIP_OPTIONAL(hipMallocManaged);
  Call<void*> free_device = USMM_HIP_REQUIRED(hipFree);
  Call<void**, size_t, unsigned> allocate_host = USMM_HIP_REQUIRED(hipHostMalloc);
  Call<void*> free_host = USMM_HIP_REQUIRED(hipHostFree);

  // Streams and events.
  static constexpr unsigned kNonBlocking = hipStreamNonBlocking;
  static constexpr unsigned kDisableTiming = hipEventDisableTiming;
  Call<Stream*, unsigned> stream_create = USMM_HIP_REQUIRED(hipStreamCreateWithFlags);
  Call<Stream> stream_destroy = USMM_HIP_REQUIRED(hipStreamDestroy);
  Call<Stream> stream_query = USMM_HIP_REQUIRED(hipStreamQuery);
  Call<Stream> stream_synchronize = USMM_HIP_REQUIRED(hipStreamSynchronize);
  Call<Stream, Event, unsigned> stream_wait = USMM_HIP_REQUIRED(hipStreamWaitEvent);
  Call<Stream, hipStreamCallback_t, void*, unsigned> add_callback =
      USMM_HIP_REQUIRED(hipStreamAddCallback);
  // NVIDIA's platform has neither of these.
  Function<int(Stream)> stream_device = library_.Find("hipGetStreamDeviceId");
  Call<Stream, unsigned long long*> stream_id = library_.Find("hipStreamGetId");
  Call<Event*, unsigned> event_create = USMM_HIP_REQUIRED(hipEventCreateWithFlags);
  Call<Event> event_destroy = USMM_HIP_REQUIRED(hipEventDestroy);
  Call<Event, Stream> event_record = USMM_HIP_REQUIRED(hipEventRecord);
  Call<Event> event_query = USMM_HIP_REQUIRED(hipEventQuery);

  // Capture.
  using CaptureStatus = hipStreamCaptureStatus;
  using CaptureMode = hipStreamCaptureMode;
  using CaptureNumber = unsigned long long;
  static constexpr auto kNotCapturing = hipStreamCaptureStatusNone;
  static constexpr auto kCapturing = hipStreamCaptureStatusActive;
  static constexpr auto kRelaxed = hipStreamCaptureModeRelaxed;
  static constexpr auto kCaptureImplicit = hipErrorStreamCaptureImplicit;
  Call<Stream, CaptureStatus*> is_capturing = USMM_HIP_OPTIONAL(hipStreamIsCapturing);
  Call<Stream, hipHostFn_t, void*> launch_host_function = USMM_HIP_OPTIONAL(hipLaunchHostFunc);
  Call<CaptureMode*> exchange_capture_mode = USMM_HIP_OPTIONAL(hipThreadExchangeStreamCaptureMode);
  Call<Stream, CaptureStatus*, CaptureNumber*> capture_id =
      USMM_HIP_OPTIONAL(hipStreamGetCaptureInfo);
  Call<Stream, CaptureStatus*, CaptureNumber*, Graph*, const hipGraphNode_t**, size_t*>
      capture_graph = USMM_HIP_OPTIONAL(hipStreamGetCaptureInfo_v2);
  Call<UserObject*, void*, hipHostFn_t, unsigned, unsigned> user_object_create =
      USMM_HIP_OPTIONAL(hipUserObjectCreate);
  Call<UserObject, unsigned> user_object_release = USMM_HIP_OPTIONAL(hipUserObjectRelease);
  Call<Graph, UserObject, unsigned, unsigned> graph_retain =
      USMM_HIP_OPTIONAL(hipGraphRetainUserObject);

  // Transfers and hints.
  static constexpr int kHostOrdinal = hipCpuDeviceId;
  static constexpr size_t kWidest2DValue = 1;
  static std::optional<hipMemoryAdvise> Translate(Advice advice);
  Result<void> Copy(Stream stream, void* to, const void* from, size_t bytes) const;
  Result<void> Copy2D(Stream stream, void* to, size_t to_pitch, const void* from, size_t from_pitch,
                      Extent2D extent) const;
  Result<void> Set2D(Stream stream, void* to, size_t pitch, std::uint32_t value, size_t value_size,
                     Extent2D extent) const;
  Call<void*, const void*, size_t, hipMemcpyKind, Stream> copy = USMM_HIP_REQUIRED(hipMemcpyAsync);
  Call<void*, size_t, const void*, size_t, size_t, size_t, hipMemcpyKind, Stream> copy_2d =
      USMM_HIP_REQUIRED(hipMemcpy2DAsync);
  Call<void*, unsigned char, size_t, Stream> set_8 = USMM_HIP_REQUIRED(hipMemsetD8Async);
  Call<void*, unsigned short, size_t, Stream> set_16 = USMM_HIP_REQUIRED(hipMemsetD16Async);
  Call<void*, int, size_t, Stream> set_32 = USMM_HIP_REQUIRED(hipMemsetD32Async);
  Call<void*, size_t, int, size_t, size_t, Stream> set_2d = USMM_HIP_REQUIRED(hipMemset2DAsync);
  Call<const void*, size_t, int, Stream> prefetch = USMM_HIP_OPTIONAL(hipMemPrefetchAsync);
  Call<const void*, size_t, hipMemoryAdvise, int> advise = USMM_HIP_OPTIONAL(hipMemAdvise);

  // Other processes, other devices and the caller's memory.
  static constexpr unsigned kIpcEnablePeerAccess = hipIpcMemLazyEnablePeerAccess;
  static constexpr unsigned kRegisterFlags = hipHostRegisterPortable | hipHostRegisterMapped;
  static constexpr auto kBufferId = HIP_POINTER_ATTRIBUTE_BUFFER_ID;
  Result<std::optional<Kind>> KindOf(const void* address, int ordinal) const;
  Call<IpcHandle*, void*> ipc_export = USMM_HIP_OPTIONAL(hipIpcGetMemHandle);
  Call<void**, IpcHandle, unsigned> ipc_open = USMM_HIP_OPTIONAL(hipIpcOpenMemHandle);
  Call<void*> ipc_close = USMM_HIP_OPTIONAL(hipIpcCloseMemHandle);
  Call<int*, int, int> can_access_peer = USMM_HIP_OPTIONAL(hipDeviceCanAccessPeer);
  Call<int, unsigned> enable_peer = USMM_HIP_OPTIONAL(hipDeviceEnablePeerAccess);
  Call<int> disable_peer = USMM_HIP_OPTIONAL(hipDeviceDisablePeerAccess);
  Call<void*, size_t, unsigned> host_register = USMM_HIP_OPTIONAL(hipHostRegister);
  Call<void*> host_unregister = USMM_HIP_OPTIONAL(hipHostUnregister);
  Call<hipPointerAttribute_t*, const void*> pointer_query =
      USMM_HIP_OPTIONAL(hipPointerGetAttributes);
  Call<void*, hipPointer_attribute, void*> pointer_attribute =
      USMM_HIP_OPTIONAL(hipPointerGetAttribute);
  Call<void**, size_t*, void*> address_range = USMM_HIP_OPTIONAL(hipMemGetAddressRange);

  // Pages.
  using PageHandle = hipMemGenericAllocationHandle_t;
  using PageProperties = hipMemAllocationProp;
  using Access = hipMemAccessDesc;
  using Flags = unsigned long long;
  static constexpr auto kGranularity = hipMemAllocationGranularityRecommended;
  static constexpr auto kPinned = hipMemAllocationTypePinned;
  static constexpr auto kDeviceLocation = hipMemLocationTypeDevice;
  static constexpr auto kNoAccess = hipMemAccessFlagsProtNone;
  static constexpr auto kReadWrite = hipMemAccessFlagsProtReadWrite;
  Call<size_t*, const PageProperties*, hipMemAllocationGranularity_flags> page_granularity =
      USMM_HIP_OPTIONAL(hipMemGetAllocationGranularity);
  Call<void**, size_t, size_t, void*, Flags> address_reserve =
      USMM_HIP_OPTIONAL(hipMemAddressReserve);
  Call<void*, size_t> address_free = USMM_HIP_OPTIONAL(hipMemAddressFree);
  Call<PageHandle*, size_t, const PageProperties*, Flags> page_create =
      USMM_HIP_OPTIONAL(hipMemCreate);
  Call<PageHandle> page_release = USMM_HIP_OPTIONAL(hipMemRelease);
  Call<void*, size_t, size_t, PageHandle, Flags> page_map = USMM_HIP_OPTIONAL(hipMemMap);
  Call<void*, size_t> page_unmap = USMM_HIP_OPTIONAL(hipMemUnmap);
  Call<void*, size_t, const Access*, size_t> page_set_access = USMM_HIP_OPTIONAL(hipMemSetAccess);

  // Pools.
  using Pool = hipMemPool_t;
  using PoolProperties = hipMemPoolProps;
  using PoolAttribute = hipMemPoolAttr;
  static constexpr auto kReleaseThreshold = hipMemPoolAttrReleaseThreshold;
  static constexpr auto kReserved = hipMemPoolAttrReservedMemCurrent;
  static constexpr auto kPeakReserved = hipMemPoolAttrReservedMemHigh;
  bool pools_count() const { return true; }
  // HIP compares maxSize with the pool's peak, so a trimmed pool would refuse requests that fit.
  // The front end keeps the cap alone.
  Result<void> CheckPoolCap() const { return {}; }
  static void SetMaxSize(PoolProperties& /*properties*/, size_t /*max_size*/) {}
  Call<Pool*, const PoolProperties*> pool_create = USMM_HIP_OPTIONAL(hipMemPoolCreate);
  Call<Pool> pool_destroy = USMM_HIP_OPTIONAL(hipMemPoolDestroy);
  Call<void**, size_t, Pool, Stream> pool_allocate = USMM_HIP_OPTIONAL(hipMallocFromPoolAsync);
  Call<void*, Stream> pool_free = USMM_HIP_OPTIONAL(hipFreeAsync);
  Call<Pool, PoolAttribute, void*> pool_get = USMM_HIP_OPTIONAL(hipMemPoolGetAttribute);
  Call<Pool, PoolAttribute, void*> pool_set = USMM_HIP_OPTIONAL(hipMemPoolSetAttribute);
  Call<Pool, size_t> pool_trim = USMM_HIP_OPTIONAL(hipMemPoolTrimTo);
  Call<Pool, const Access*, size_t> pool_set_access = USMM_HIP_OPTIONAL(hipMemPoolSetAccess);

 private:
  explicit Api(Library library) : library_(std::move(library)) {}
};

}  // namespace usmm::internal::hip

#endif  // USMM_BACKENDS_HIP_API_H_
