// The CUDA driver API, under the names that backends/common uses.
//
// Symbols are bound by their exact exported names. cuda.h redirects many plain names to whichever
// ABI is its newest, so each signature is written out here and none is taken from the header.
#ifndef USMM_BACKENDS_CUDA_API_H_
#define USMM_BACKENDS_CUDA_API_H_

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "backends/common/library.h"
#include "backends/cuda/versions.h"
#include "usmm/result.h"
#include "usmm/types.h"

namespace usmm::internal::cuda {

class Context;

// Constant once loaded, so any thread may use it.
class Api {
  // First, because the functions below bind themselves through these.
  Library library_;
  int version_;

 public:
  // Loads and initialises the driver, which creates no context.
  static Result<Api> Load();

  using Context = cuda::Context;
  using Status = CUresult;
  using Stream = CUstream;
  using Event = CUevent;
  using Pointer = CUdeviceptr;
  using IpcHandle = CUipcMemHandle;
  using Graph = struct CUgraph_st*;
  using GraphNode = struct CUgraphNode_st*;
  using UserObject = struct CUuserObject_st*;
  using GreenContext = struct CUgreenCtx_st*;
  using HostFunction = void (*)(void*);
  using size_t = std::size_t;
  template <typename... Args>
  using Call = Function<CUresult(Args...)>;

  static constexpr const char* kName = "cuda";
  static constexpr bool kStreamsCarryContext = true;
  static constexpr bool kWaitsBreakAllCaptures = false;
  // Asking would nearly double the driver's share of a hit, so on a created stream a reset shows
  // only as the failure of cuStreamIsCapturing.
  static constexpr bool kHitChecksReset = false;

  static constexpr Status kSuccess = CUDA_SUCCESS;
  static constexpr Status kInvalidValue = CUDA_ERROR_INVALID_VALUE;
  static constexpr Status kOutOfMemory = CUDA_ERROR_OUT_OF_MEMORY;
  static constexpr Status kInvalidContext = CUDA_ERROR_INVALID_CONTEXT;
  static constexpr Status kContextDestroyed = CUDA_ERROR_CONTEXT_IS_DESTROYED;
  static constexpr Status kNotReady = CUDA_ERROR_NOT_READY;
  static constexpr Status kNotSupported = CUDA_ERROR_NOT_SUPPORTED;
  static constexpr Status kPeerAlreadyEnabled = CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
  static constexpr Status kPeerNotEnabled = CUDA_ERROR_PEER_ACCESS_NOT_ENABLED;

  std::string ErrorName(Status status) const;
  bool HasLastError() const { return false; }  // The driver API remembers none.
  void ForgetLastError() const {}
  Function<CUresult(CUresult, const char**)> error_name = Optional("cuGetErrorName");

  // Devices. A CUdevice is its ordinal.
  static constexpr auto kMaxPitch = CU_DEVICE_ATTRIBUTE_MAX_PITCH;
  static constexpr auto kManaged = CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY;
  static constexpr auto kConcurrentManaged = CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS;
  static constexpr auto kLocalMemory = CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK;
  bool Has(Version feature) const { return version_ >= feature; }
  std::string Describe() const;
  Result<void> CheckPoolCap() const;
  Result<size_t> OptInLocalMemory(int ordinal) const;
  Call<unsigned> init = Required("cuInit");
  Call<int*> device_count = Required("cuDeviceGetCount");
  Call<char*, int, CUdevice> device_name = Required("cuDeviceGetName");
  Call<size_t*, CUdevice> device_memory = Required("cuDeviceTotalMem_v2");
  Call<int*, CUdevice_attribute, CUdevice> device_attribute = Required("cuDeviceGetAttribute");

  // Contexts.
  Call<CUcontext*, CUdevice> primary_retain = Required("cuDevicePrimaryCtxRetain");
  Call<CUdevice> primary_release =
      Required(Has(kSecondAbi) ? "cuDevicePrimaryCtxRelease_v2" : "cuDevicePrimaryCtxRelease");
  Call<CUdevice, unsigned*, int*> primary_state = Optional("cuDevicePrimaryCtxGetState");
  Call<CUcontext*> context_current = Required("cuCtxGetCurrent");
  Call<CUcontext> context_push = Required("cuCtxPushCurrent_v2");
  Call<CUcontext*> context_pop = Required("cuCtxPopCurrent_v2");
  Call<CUdevice*> context_device = Required("cuCtxGetDevice");
  Call<CUcontext, unsigned long long*> context_id = Optional("cuCtxGetId", kContextIds);
  Call<> synchronize_all = Required("cuCtxSynchronize");
  Call<CUcontext, Event> context_record = Optional("cuCtxRecordEvent", kContextEvents);

  // Plain memory.
  static constexpr unsigned kHostFlags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
  static constexpr unsigned kAttachGlobal = CU_MEM_ATTACH_GLOBAL;
  Call<size_t*, size_t*> memory_info = Required("cuMemGetInfo_v2");
  Call<Pointer*, size_t> allocate_device = Required("cuMemAlloc_v2");
  Call<Pointer*, size_t, unsigned> allocate_managed = Optional("cuMemAllocManaged");
  Call<Pointer> free_device = Required("cuMemFree_v2");
  Call<void**, size_t, unsigned> allocate_host = Required("cuMemHostAlloc");
  Call<void*> free_host = Required("cuMemFreeHost");

  // Streams and events.
  static constexpr unsigned kNonBlocking = CU_STREAM_NON_BLOCKING;
  static constexpr unsigned kDisableTiming = CU_EVENT_DISABLE_TIMING;
  Call<Stream*, unsigned> stream_create = Required("cuStreamCreate");
  Call<Stream> stream_destroy = Required("cuStreamDestroy_v2");
  Call<Stream> stream_synchronize = Required("cuStreamSynchronize");
  Call<Stream, Event, unsigned> stream_wait = Required("cuStreamWaitEvent");
  Call<Stream, CUstreamCallback, void*, unsigned> add_callback = Required("cuStreamAddCallback");
  Call<Stream, CUcontext*> stream_context = Optional("cuStreamGetCtx", kStreamContext);
  Call<Stream, GreenContext*> stream_green = Optional("cuStreamGetGreenCtx", kGreenContexts);
  Call<Stream, unsigned long long*> stream_id = Optional("cuStreamGetId", kStreamIds);
  Call<Event*, unsigned> event_create = Required("cuEventCreate");
  Call<Event> event_destroy = Required("cuEventDestroy_v2");
  Call<Event, Stream> event_record = Required("cuEventRecord");
  Call<Event> event_query = Required("cuEventQuery");

  // Capture. A build that could not see one would corrupt graphs, so old headers get stand-ins.
#if USMM_CUDA_HEADERS_HAVE_CAPTURE
  using CaptureStatus = CUstreamCaptureStatus;
  using CaptureMode = CUstreamCaptureMode;
#else
  using CaptureStatus = int;
  using CaptureMode = int;
#endif
  using CaptureNumber = std::uint64_t;
  static constexpr auto kNotCapturing = static_cast<CaptureStatus>(0);
  static constexpr auto kCapturing = static_cast<CaptureStatus>(1);
  static constexpr auto kRelaxed = static_cast<CaptureMode>(2);
  static constexpr auto kCaptureImplicit = static_cast<Status>(906);
  Call<Stream, CaptureStatus*> is_capturing = Optional("cuStreamIsCapturing", kCapture);
  Call<Stream, HostFunction, void*> launch_host_function = Optional("cuLaunchHostFunc", kCapture);
  Call<CaptureMode*> exchange_capture_mode =
      Optional("cuThreadExchangeStreamCaptureMode", kCaptureModes);
  Call<Stream, CaptureStatus*, CaptureNumber*> capture_id =
      Optional("cuStreamGetCaptureInfo", kCaptureModes);
  Call<Stream, CaptureStatus*, CaptureNumber*, Graph*, const GraphNode**, size_t*> capture_graph =
      Optional("cuStreamGetCaptureInfo_v2", kUserObjects);
  Call<UserObject*, void*, HostFunction, unsigned, unsigned> user_object_create =
      Optional("cuUserObjectCreate", kUserObjects);
  Call<UserObject, unsigned> user_object_release = Optional("cuUserObjectRelease", kUserObjects);
  Call<Graph, UserObject, unsigned, unsigned> graph_retain =
      Optional("cuGraphRetainUserObject", kUserObjects);

  // Transfers and hints.
  static constexpr int kHostOrdinal = CU_DEVICE_CPU;
  static constexpr size_t kWidest2DValue = 4;
  static std::optional<CUmem_advise> Translate(Advice advice);
  Result<void> Copy(Stream stream, void* to, const void* from, size_t bytes) const;
  Result<void> Copy2D(Stream stream, void* to, size_t to_pitch, const void* from, size_t from_pitch,
                      Extent2D extent) const;
  Result<void> Set2D(Stream stream, void* to, size_t pitch, std::uint32_t value, size_t value_size,
                     Extent2D extent) const;
  template <typename Value>
  using Set = Call<Pointer, Value, size_t, Stream>;
  template <typename Value>
  using SetRows = Call<Pointer, size_t, Value, size_t, size_t, Stream>;
  Call<Pointer, Pointer, size_t, Stream> copy = Required("cuMemcpyAsync");
  Call<const CUDA_MEMCPY2D*, Stream> copy_2d = Required("cuMemcpy2DAsync_v2");
  Set<unsigned char> set_8 = Required("cuMemsetD8Async");
  Set<unsigned short> set_16 = Required("cuMemsetD16Async");
  Set<unsigned> set_32 = Required("cuMemsetD32Async");
  SetRows<unsigned char> set_2d_8 = Required("cuMemsetD2D8Async");
  SetRows<unsigned short> set_2d_16 = Required("cuMemsetD2D16Async");
  SetRows<unsigned> set_2d_32 = Required("cuMemsetD2D32Async");
  Call<Pointer, size_t, CUdevice, Stream> prefetch = Optional("cuMemPrefetchAsync");
  Call<Pointer, size_t, CUmem_advise, CUdevice> advise = Optional("cuMemAdvise");

  // Other processes, other devices and the caller's memory.
  static constexpr unsigned kIpcEnablePeerAccess = CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS;
  static constexpr unsigned kRegisterFlags =
      CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
  static constexpr auto kHasClassicIpcHandle = static_cast<CUpointer_attribute>(10);  // From 10.2.
  static constexpr auto kBufferId = CU_POINTER_ATTRIBUTE_BUFFER_ID;
  Result<std::optional<Kind>> KindOf(const void* address, int ordinal) const;
  Call<IpcHandle*, Pointer> ipc_export = Optional("cuIpcGetMemHandle");
  Call<Pointer*, IpcHandle, unsigned> ipc_open =
      Optional(Has(kSecondAbi) ? "cuIpcOpenMemHandle_v2" : "cuIpcOpenMemHandle");
  Call<Pointer> ipc_close = Optional("cuIpcCloseMemHandle");
  Call<int*, CUdevice, CUdevice> can_access_peer = Optional("cuDeviceCanAccessPeer");
  Call<CUcontext, unsigned> enable_peer = Optional("cuCtxEnablePeerAccess");
  Call<CUcontext> disable_peer = Optional("cuCtxDisablePeerAccess");
  Call<void*, size_t, unsigned> host_register = Optional("cuMemHostRegister_v2");
  Call<void*> host_unregister = Optional("cuMemHostUnregister");
  Call<void*, CUpointer_attribute, Pointer> pointer_query = Optional("cuPointerGetAttribute");
  Call<void*, CUpointer_attribute, Pointer> pointer_attribute = pointer_query;  // HIP has two.
  Call<Pointer*, size_t*, Pointer> address_range = Optional("cuMemGetAddressRange_v2");

#if USMM_CUDA_HEADERS_HAVE_PAGES
  using PageHandle = CUmemGenericAllocationHandle;
  using PageProperties = CUmemAllocationProp;
  using Access = CUmemAccessDesc;
  using Flags = unsigned long long;
  static constexpr auto kGranularity = CU_MEM_ALLOC_GRANULARITY_MINIMUM;
  static constexpr auto kPinned = CU_MEM_ALLOCATION_TYPE_PINNED;
  static constexpr auto kDeviceLocation = CU_MEM_LOCATION_TYPE_DEVICE;
  static constexpr auto kNoAccess = static_cast<CUmemAccess_flags>(0);  // Unnamed in 10.2.
  static constexpr auto kReadWrite = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  Call<size_t*, const PageProperties*, CUmemAllocationGranularity_flags> page_granularity =
      Optional("cuMemGetAllocationGranularity", kPages);
  Call<Pointer*, size_t, size_t, Pointer, Flags> address_reserve =
      Optional("cuMemAddressReserve", kPages);
  Call<Pointer, size_t> address_free = Optional("cuMemAddressFree", kPages);
  Call<PageHandle*, size_t, const PageProperties*, Flags> page_create =
      Optional("cuMemCreate", kPages);
  Call<PageHandle> page_release = Optional("cuMemRelease", kPages);
  Call<Pointer, size_t, size_t, PageHandle, Flags> page_map = Optional("cuMemMap", kPages);
  Call<Pointer, size_t> page_unmap = Optional("cuMemUnmap", kPages);
  Call<Pointer, size_t, const Access*, size_t> page_set_access = Optional("cuMemSetAccess", kPages);
#endif

#if USMM_CUDA_HEADERS_HAVE_POOLS
  using Pool = CUmemoryPool;
  using PoolProperties = CUmemPoolProps;
  using PoolAttribute = CUmemPool_attribute;
  static constexpr auto kReleaseThreshold = CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
  static constexpr auto kReserved = static_cast<PoolAttribute>(5);  // Unnamed in 11.2.
  static constexpr auto kPeakReserved = static_cast<PoolAttribute>(6);
  bool pools_count() const { return Has(kPoolCounters); }
  static void SetMaxSize(PoolProperties& properties, size_t max_size);
  Call<Pool*, const PoolProperties*> pool_create = Optional("cuMemPoolCreate", kPools);
  Call<Pool> pool_destroy = Optional("cuMemPoolDestroy", kPools);
  Call<Pointer*, size_t, Pool, Stream> pool_allocate = Optional("cuMemAllocFromPoolAsync", kPools);
  Call<Pointer, Stream> pool_free = Optional("cuMemFreeAsync", kPools);
  Call<Pool, PoolAttribute, void*> pool_get = Optional("cuMemPoolGetAttribute", kPools);
  Call<Pool, PoolAttribute, void*> pool_set = Optional("cuMemPoolSetAttribute", kPools);
  Call<Pool, size_t> pool_trim = Optional("cuMemPoolTrimTo", kPools);
  Call<Pool, const Access*, size_t> pool_set_access = Optional("cuMemPoolSetAccess", kPools);
#endif

 private:
  Api(Library library, int version) : library_(std::move(library)), version_(version) {}

  Symbol Required(const char* name) { return library_.Require(name); }
  // A compatibility library may export more than the kernel's driver can do, so the version rules.
  Symbol Optional(const char* name, Version since = kOldest) const {
    return Has(since) ? library_.Find(name) : Symbol{nullptr, name};
  }
};

}  // namespace usmm::internal::cuda

#endif  // USMM_BACKENDS_CUDA_API_H_
