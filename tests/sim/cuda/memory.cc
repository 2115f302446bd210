// The simulated CUDA driver: memory, pages, pools and transfers.
#include "tests/sim/cuda/api.h"

namespace {

using model::Memory;

model::AllocationInfo Find(CUdeviceptr address, Status otherwise) {
  const auto info = model::Describe(ToPointer(address));
  if (!info) model::Refuse(otherwise);
  return *info;
}

void StorePointerAttribute(void* out, CUpointer_attribute attribute, CUdeviceptr address) {
  const model::AllocationInfo info = Find(address, Status::kInvalidValue);
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return Store(static_cast<CUcontext*>(out), info.context);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return Store(static_cast<unsigned*>(out),
                   info.memory == Memory::kPinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      return Store(static_cast<unsigned*>(out), info.memory == Memory::kManaged);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
      return Store(static_cast<unsigned long long*>(out), info.id);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      Require(kSimulatedVersion >= 902);
      return Store(static_cast<int*>(out), info.device);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      Require(kSimulatedVersion >= 1002);
      return Store(static_cast<CUdeviceptr*>(out), info.base);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      Require(kSimulatedVersion >= 1002);
      return Store(static_cast<size_t*>(out), info.size);
    default:
      model::Refuse(Status::kInvalidValue);
  }
}

model::Rows Side(CUmemorytype type, const void* host, CUdeviceptr device, size_t x, size_t y,
                 size_t pitch, size_t width) {
  Require(type != CU_MEMORYTYPE_ARRAY && pitch >= x + width && pitch <= model::kMaxPitch);
  const void* base = type == CU_MEMORYTYPE_HOST ? host : ToPointer(device);
  return {static_cast<const char*>(base) + y * pitch + x, pitch};
}

}  // namespace

SINCE(0, cuMemAlloc_v2)(CUdeviceptr* base, size_t bytes) {
  return Run(Call::kAllocate, [&] { Store(base, model::Allocate(Memory::kDevice, bytes)); });
}

SINCE(0, cuMemAllocManaged)(CUdeviceptr* base, size_t bytes, unsigned flags) {
  return Run(Call::kAllocate, [&] {
    Require(flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST);
    Store(base, model::Allocate(Memory::kManaged, bytes));
  });
}

SINCE(0, cuMemHostAlloc)(void** base, size_t bytes, unsigned flags) {
  return Run(Call::kAllocate, [&] {
    Require(flags < 8);
    Store(base, model::Allocate(Memory::kPinned, bytes));
  });
}

SINCE(0, cuMemFree_v2)(CUdeviceptr base) {
  return Run(Call::kFree, [&] { model::Free(ToPointer(base), /*pinned=*/false); });
}

SINCE(0, cuMemFreeHost)(void* base) {
  return Run(Call::kFree, [&] { model::Free(base, /*pinned=*/true); });
}

SINCE(0, cuMemHostRegister_v2)(void* address, size_t bytes, unsigned /*flags*/) {
  return Run(Call::kRegister, [&] { model::RegisterHost(address, bytes); });
}

SINCE(0, cuMemHostUnregister)(void* address) {
  return Run(Call::kUnregister, [&] { model::UnregisterHost(address); });
}

SINCE(0, cuPointerGetAttribute)(void* out, CUpointer_attribute attribute, CUdeviceptr address) {
  return Run(Call::kQueryPointer, [&] { StorePointerAttribute(out, attribute, address); });
}

SINCE(0, cuMemGetAddressRange_v2)(CUdeviceptr* base, size_t* size, CUdeviceptr address) {
  return Run(Call::kQueryPointer, [&] {
    model::CurrentDevice();
    const model::AllocationInfo info = Find(address, Status::kNotFound);
    StoreIfWanted(base, info.base);
    StoreIfWanted(size, info.size);
  });
}

SINCE(0, cuIpcGetMemHandle)(CUipcMemHandle* handle, CUdeviceptr address) {
  return Run(Call::kOpenShared, [&] { model::ExportMemory(ToPointer(address), handle); });
}

SINCE(0, cuIpcOpenMemHandle)(CUdeviceptr* base, CUipcMemHandle handle, unsigned flags) {
  return Run(Call::kOpenShared, [&] {
    Require(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    Store(base, model::ImportMemory(&handle));
  });
}

SINCE(1100, cuIpcOpenMemHandle_v2)(CUdeviceptr* base, CUipcMemHandle handle, unsigned flags) {
  return cuIpcOpenMemHandle(base, handle, flags);
}

SINCE(0, cuIpcCloseMemHandle)(CUdeviceptr base) {
  return Run(Call::kCloseShared, [&] { model::CloseMemory(ToPointer(base)); });
}

SINCE(1002, cuMemGetAllocationGranularity)(size_t* granularity,
                                           const CUmemAllocationProp* properties,
                                           CUmemAllocationGranularity_flags /*option*/) {
  return Run(Call::kDescribe, [&] {
    model::ConfigOf(sim::abi::DeviceOf(sim::abi::Read<sim::abi::PageProperties>(properties)));
    Store(granularity, model::kGranularity);
  });
}

SINCE(1002, cuMemAddressReserve)(CUdeviceptr* address, size_t bytes, size_t alignment,
                                 CUdeviceptr /*hint*/, unsigned long long flags) {
  return Run(Call::kReserve, [&] {
    Require(flags == 0);
    Store(address, model::Reserve(bytes, alignment));
  });
}

SINCE(1002, cuMemAddressFree)(CUdeviceptr address, size_t bytes) {
  return Run(Call::kUnreserve, [&] { model::Unreserve(ToPointer(address), bytes); });
}

SINCE(1002, cuMemCreate)(CUmemGenericAllocationHandle* page, size_t bytes,
                         const CUmemAllocationProp* properties, unsigned long long flags) {
  return Run(Call::kCreatePage, [&] {
    Require(flags == 0);
    Store(page,
          model::NewPage(sim::abi::DeviceOf(sim::abi::Read<sim::abi::PageProperties>(properties)),
                         bytes));
  });
}

SINCE(1002, cuMemRelease)(CUmemGenericAllocationHandle page) {
  return Run(Call::kReleasePage, [&] { model::ReleasePage(ToPointer(page)); });
}

SINCE(1002, cuMemMap)(CUdeviceptr address, size_t bytes, size_t offset,
                      CUmemGenericAllocationHandle page, unsigned long long flags) {
  return Run(Call::kMap, [&] {
    Require(flags == 0);
    model::Map(ToPointer(address), bytes, offset, ToPointer(page));
  });
}

SINCE(1002, cuMemUnmap)(CUdeviceptr address, size_t bytes) {
  return Run(Call::kUnmap, [&] { model::Unmap(ToPointer(address), bytes); });
}

SINCE(1002, cuMemSetAccess)(CUdeviceptr address, size_t bytes, const CUmemAccessDesc* list,
                            size_t count) {
  return Run(Call::kSetAccess, [&] {
    sim::abi::ForEachAccess(list, count, [&](int device, bool allowed) {
      model::SetAccess(ToPointer(address), bytes, device, allowed);
    });
  });
}

SINCE(1102, cuMemPoolCreate)(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  return Run(Call::kCreatePool,
             [&] { Store(pool, sim::abi::CreatePool(properties, kSimulatedVersion >= 1202)); });
}

SINCE(1102, cuDeviceGetDefaultMemPool)(CUmemoryPool* pool, int device) {
  return Run(Call::kDescribe, [&] { Store(pool, model::DefaultPool(device)); });
}

SINCE(1102, cuMemPoolDestroy)(CUmemoryPool pool) {
  return Run(Call::kDestroyPool, [&] { model::DeletePool(pool); });
}

SINCE(1102, cuMemPoolSetAttribute)(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
  return Run(Call::kConfigurePool, [&] { model::SetPoolAttribute(pool, attribute, value); });
}

SINCE(1102, cuMemPoolGetAttribute)(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
  return Run(Call::kConfigurePool, [&] { model::GetPoolAttribute(pool, attribute, value); });
}

SINCE(1102, cuMemPoolSetAccess)(CUmemoryPool pool, const CUmemAccessDesc* list, size_t count) {
  return Run(Call::kSetAccess, [&] {
    sim::abi::ForEachAccess(list, count, [&](int device, bool allowed) {
      model::SetPoolAccess(pool, device, allowed);
    });
  });
}

SINCE(1102, cuMemPoolTrimTo)(CUmemoryPool pool, size_t bytes_to_keep) {
  return Run(Call::kTrimPool, [&] { model::TrimPool(pool, bytes_to_keep); });
}

SINCE(1102, cuMemAllocFromPoolAsync)(CUdeviceptr* block, size_t bytes, CUmemoryPool pool,
                                     CUstream stream) {
  return Run(Call::kPoolAllocate, [&] { Store(block, model::PoolAllocate(pool, bytes, stream)); });
}

SINCE(1102, cuMemAllocAsync)(CUdeviceptr* block, size_t bytes, CUstream stream) {
  return Run(Call::kPoolAllocate, [&] {
    const sim::Handle pool = model::DefaultPool(model::DescribeStream(stream).device);
    Store(block, model::PoolAllocate(pool, bytes, stream));
  });
}

SINCE(1102, cuMemFreeAsync)(CUdeviceptr address, CUstream stream) {
  return Run(Call::kPoolFree, [&] { model::PoolFree(ToPointer(address), stream); });
}

SINCE(0, cuMemcpyAsync)(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return Run(Call::kTransfer,
             [&] { model::CopyRows(stream, {ToPointer(to)}, {ToPointer(from)}, bytes, 1); });
}

SINCE(0, cuMemcpyDtoH_v2)(void* to, CUdeviceptr from, size_t bytes) {
  return Run(Call::kTransfer, [&] {
    model::CopyRows(nullptr, {to}, {ToPointer(from)}, bytes, 1);
    model::WaitForStream(nullptr);
  });
}

SINCE(0, cuMemcpy2DAsync_v2)(const CUDA_MEMCPY2D* copy, CUstream stream) {
  return Run(Call::kTransfer, [&] {
    const size_t width = copy->WidthInBytes;
    model::CopyRows(stream,
                    Side(copy->dstMemoryType, copy->dstHost, copy->dstDevice, copy->dstXInBytes,
                         copy->dstY, copy->dstPitch, width),
                    Side(copy->srcMemoryType, copy->srcHost, copy->srcDevice, copy->srcXInBytes,
                         copy->srcY, copy->srcPitch, width),
                    width, copy->Height);
  });
}

SINCE(0, cuMemsetD8Async)(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
  return Run(Call::kTransfer,
             [&] { model::SetRows(stream, {ToPointer(to)}, value, sizeof value, count, 1); });
}

SINCE(0, cuMemsetD2D8Async)(CUdeviceptr to, size_t pitch, unsigned char value, size_t width,
                            size_t height, CUstream stream) {
  return Run(Call::kTransfer, [&] {
    model::SetRows(stream, {ToPointer(to), pitch}, value, sizeof value, width, height);
  });
}

SINCE(0, cuMemsetD16Async)(CUdeviceptr to, unsigned short value, size_t count, CUstream stream) {
  return Run(Call::kTransfer,
             [&] { model::SetRows(stream, {ToPointer(to)}, value, sizeof value, count, 1); });
}

SINCE(0, cuMemsetD2D16Async)(CUdeviceptr to, size_t pitch, unsigned short value, size_t width,
                             size_t height, CUstream stream) {
  return Run(Call::kTransfer, [&] {
    model::SetRows(stream, {ToPointer(to), pitch}, value, sizeof value, width, height);
  });
}

SINCE(0, cuMemsetD32Async)(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  return Run(Call::kTransfer,
             [&] { model::SetRows(stream, {ToPointer(to)}, value, sizeof value, count, 1); });
}

SINCE(0, cuMemsetD2D32Async)(CUdeviceptr to, size_t pitch, unsigned value, size_t width,
                             size_t height, CUstream stream) {
  return Run(Call::kTransfer, [&] {
    model::SetRows(stream, {ToPointer(to), pitch}, value, sizeof value, width, height);
  });
}

SINCE(0, cuMemPrefetchAsync)(CUdeviceptr address, size_t bytes, CUdevice device, CUstream stream) {
  return Run(Call::kHint, [&] { model::Prefetch(stream, ToPointer(address), bytes, device); });
}

SINCE(0, cuMemAdvise)(CUdeviceptr address, size_t bytes, CUmem_advise advice, CUdevice device) {
  return Run(Call::kHint, [&] { model::Advise(ToPointer(address), bytes, advice, device); });
}
