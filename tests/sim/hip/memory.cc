// The simulated HIP runtime: memory, pages, pools and transfers.
#include "tests/sim/hip/api.h"

namespace {

using model::Memory;

struct PointerAttributes {
  int type;
  int device;
  const void* device_pointer;
  const void* host_pointer;
  int is_managed;
  unsigned flags;
};

// 6.0 renumbered the memory types, and made a foreign pointer a success of type 0.
PointerAttributes AttributesOf(const void* address) {
  const bool renumbered = kSimulatedVersion >= 600;
  const auto info = model::Describe(address);
  Require(info || renumbered);
  if (!info) return {0, hipInvalidDeviceId, nullptr, nullptr, 0, 0};
  if (info->memory == Memory::kDevice)
    return {renumbered ? 2 : 1, info->device, address, nullptr, 0, 0};
  const bool managed = info->memory == Memory::kManaged;
  const int type = managed ? (renumbered ? 3 : 4) : (renumbered ? 1 : 0);
  return {type, info->device, address, address, managed, 0};
}

void* AllocateOrNull(Memory memory, size_t bytes) {
  return bytes == 0 ? nullptr : model::Allocate(memory, bytes);
}

}  // namespace

SINCE(0, hipMalloc)(void** base, size_t bytes) {
  return Run(Call::kAllocate, [&] { Store(base, AllocateOrNull(Memory::kDevice, bytes)); });
}

SINCE(0, hipMallocManaged)(void** base, size_t bytes, unsigned flags) {
  return Run(Call::kAllocate, [&] {
    Require(flags == hipMemAttachGlobal || flags == hipMemAttachHost);
    Store(base, model::Allocate(Memory::kManaged, bytes));
  });
}

SINCE(0, hipHostMalloc)(void** base, size_t bytes, unsigned /*flags*/) {
  return Run(Call::kAllocate, [&] { Store(base, AllocateOrNull(Memory::kPinned, bytes)); });
}

SINCE(0, hipFree)(void* base) {
  return Run(Call::kFree, [&] { model::Free(base, /*pinned=*/false); });
}

SINCE(0, hipHostFree)(void* base) {
  return Run(Call::kFree, [&] { model::Free(base, /*pinned=*/true); });
}

SINCE(0, hipHostRegister)(void* address, size_t bytes, unsigned /*flags*/) {
  return Run(Call::kRegister, [&] { model::RegisterHost(address, bytes); });
}

SINCE(0, hipHostUnregister)(void* address) {
  return Run(Call::kUnregister, [&] { model::UnregisterHost(address); });
}

SINCE(0, hipPointerGetAttributes)(hipPointerAttribute_t* out, const void* address) {
  return Run(Call::kQueryPointer, [&] {
    const PointerAttributes attributes = AttributesOf(address);
    std::memcpy(out, &attributes, sizeof attributes);
  });
}

// A buffer's id has 32 bits here.
SINCE(0, hipPointerGetAttribute)(void* out, hipPointer_attribute attribute, void* address) {
  return Run(Call::kQueryPointer, [&] {
    const auto info = model::Describe(address);
    if (!info || attribute != HIP_POINTER_ATTRIBUTE_BUFFER_ID) model::Refuse(Status::kInvalidValue);
    Store(static_cast<std::uint32_t*>(out), info->id);
  });
}

SINCE(0, hipMemGetAddressRange)(void** base, size_t* size, void* address) {
  return Run(Call::kQueryPointer, [&] {
    const auto info = model::Describe(address);
    if (!info) model::Refuse(Status::kNotFound);
    StoreIfWanted(base, info->base);
    StoreIfWanted(size, info->size);
  });
}

SINCE(0, hipIpcGetMemHandle)(hipIpcMemHandle_t* handle, void* address) {
  return Run(Call::kOpenShared, [&] { model::ExportMemory(address, handle); });
}

SINCE(0, hipIpcOpenMemHandle)(void** base, hipIpcMemHandle_t handle, unsigned /*flags*/) {
  return Run(Call::kOpenShared, [&] { Store(base, model::ImportMemory(&handle)); });
}

SINCE(0, hipIpcCloseMemHandle)(void* base) {
  return Run(Call::kCloseShared, [&] { model::CloseMemory(base); });
}

SINCE(0, hipMemGetAllocationGranularity)(size_t* granularity,
                                         const hipMemAllocationProp* properties,
                                         hipMemAllocationGranularity_flags /*option*/) {
  return Run(Call::kDescribe, [&] {
    model::ConfigOf(sim::abi::DeviceOf(sim::abi::Read<sim::abi::PageProperties>(properties)));
    Store(granularity, model::kGranularity);
  });
}

SINCE(0, hipMemAddressReserve)(void** address, size_t bytes, size_t alignment, void* /*hint*/,
                               unsigned long long flags) {
  return Run(Call::kReserve, [&] {
    Require(flags == 0);
    Store(address, model::Reserve(bytes, alignment));
  });
}

SINCE(0, hipMemAddressFree)(void* address, size_t bytes) {
  return Run(Call::kUnreserve, [&] { model::Unreserve(address, bytes); });
}

SINCE(0, hipMemCreate)(hipMemGenericAllocationHandle_t* page, size_t bytes,
                       const hipMemAllocationProp* properties, unsigned long long flags) {
  return Run(Call::kCreatePage, [&] {
    Require(flags == 0);
    Store(page,
          model::NewPage(sim::abi::DeviceOf(sim::abi::Read<sim::abi::PageProperties>(properties)),
                         bytes));
  });
}

SINCE(0, hipMemRelease)(hipMemGenericAllocationHandle_t page) {
  return Run(Call::kReleasePage, [&] { model::ReleasePage(page); });
}

SINCE(0, hipMemMap)(void* address, size_t bytes, size_t offset,
                    hipMemGenericAllocationHandle_t page, unsigned long long flags) {
  return Run(Call::kMap, [&] {
    Require(flags == 0);
    model::Map(address, bytes, offset, page);
  });
}

SINCE(0, hipMemUnmap)(void* address, size_t bytes) {
  return Run(Call::kUnmap, [&] { model::Unmap(address, bytes); });
}

SINCE(0, hipMemSetAccess)(void* address, size_t bytes, const hipMemAccessDesc* list, size_t count) {
  return Run(Call::kSetAccess, [&] {
    sim::abi::ForEachAccess(list, count, [&](int device, bool allowed) {
      model::SetAccess(address, bytes, device, allowed);
    });
  });
}

SINCE(0, hipMemPoolCreate)(hipMemPool_t* pool, const hipMemPoolProps* properties) {
  return Run(Call::kCreatePool,
             [&] { Store(pool, sim::abi::CreatePool(properties, kSimulatedVersion >= 602)); });
}

SINCE(0, hipDeviceGetDefaultMemPool)(hipMemPool_t* pool, int device) {
  return Run(Call::kDescribe, [&] { Store(pool, model::DefaultPool(device)); });
}

SINCE(0, hipMemPoolDestroy)(hipMemPool_t pool) {
  return Run(Call::kDestroyPool, [&] { model::DeletePool(pool); });
}

SINCE(0, hipMemPoolSetAttribute)(hipMemPool_t pool, hipMemPoolAttr attribute, void* value) {
  return Run(Call::kConfigurePool, [&] { model::SetPoolAttribute(pool, attribute, value); });
}

SINCE(0, hipMemPoolGetAttribute)(hipMemPool_t pool, hipMemPoolAttr attribute, void* value) {
  return Run(Call::kConfigurePool, [&] { model::GetPoolAttribute(pool, attribute, value); });
}

SINCE(0, hipMemPoolSetAccess)(hipMemPool_t pool, const hipMemAccessDesc* list, size_t count) {
  return Run(Call::kSetAccess, [&] {
    sim::abi::ForEachAccess(list, count, [&](int device, bool allowed) {
      model::SetPoolAccess(pool, device, allowed);
    });
  });
}

SINCE(0, hipMemPoolTrimTo)(hipMemPool_t pool, size_t bytes_to_keep) {
  return Run(Call::kTrimPool, [&] { model::TrimPool(pool, bytes_to_keep); });
}

SINCE(0, hipMallocFromPoolAsync)(void** block, size_t bytes, hipMemPool_t pool,
                                 hipStream_t stream) {
  return Run(Call::kPoolAllocate, [&] { Store(block, model::PoolAllocate(pool, bytes, stream)); });
}

SINCE(0, hipMallocAsync)(void** block, size_t bytes, hipStream_t stream) {
  return Run(Call::kPoolAllocate, [&] {
    const sim::Handle pool = model::DefaultPool(model::DescribeStream(stream).device);
    Store(block, model::PoolAllocate(pool, bytes, stream));
  });
}

SINCE(0, hipFreeAsync)(void* address, hipStream_t stream) {
  return Run(Call::kPoolFree, [&] {
    if (address == nullptr && kSimulatedVersion >= 700) return;
    model::PoolFree(address, stream);
  });
}

SINCE(0, hipMemcpyAsync)(void* to, const void* from, size_t bytes, hipMemcpyKind /*kind*/,
                         hipStream_t stream) {
  return Run(Call::kTransfer, [&] { model::CopyRows(stream, {to}, {from}, bytes, 1); });
}

SINCE(0, hipMemcpy2DAsync)(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                           size_t width, size_t height, hipMemcpyKind /*kind*/,
                           hipStream_t stream) {
  return Run(Call::kTransfer, [&] {
    Require(width <= std::min(to_pitch, from_pitch) &&
            std::max(to_pitch, from_pitch) < model::kMaxPitch);
    model::CopyRows(stream, {to, to_pitch}, {from, from_pitch}, width, height);
  });
}

SINCE(0, hipMemsetAsync)(void* to, int value, size_t bytes, hipStream_t stream) {
  return Run(Call::kTransfer, [&] { model::SetRows(stream, {to}, value, 1, bytes, 1); });
}

SINCE(0, hipMemsetD8Async)(void* to, unsigned char value, size_t count, hipStream_t stream) {
  return Run(Call::kTransfer, [&] { model::SetRows(stream, {to}, value, sizeof value, count, 1); });
}

SINCE(0, hipMemsetD16Async)(void* to, unsigned short value, size_t count, hipStream_t stream) {
  return Run(Call::kTransfer, [&] { model::SetRows(stream, {to}, value, sizeof value, count, 1); });
}

SINCE(0, hipMemsetD32Async)(void* to, int value, size_t count, hipStream_t stream) {
  return Run(Call::kTransfer, [&] { model::SetRows(stream, {to}, value, sizeof value, count, 1); });
}

SINCE(0, hipMemset2DAsync)(void* to, size_t pitch, int value, size_t width, size_t height,
                           hipStream_t stream) {
  return Run(Call::kTransfer,
             [&] { model::SetRows(stream, {to, pitch}, value, 1, width, height); });
}

SINCE(0, hipMemPrefetchAsync)(const void* address, size_t bytes, int device, hipStream_t stream) {
  return Run(Call::kHint, [&] { model::Prefetch(stream, address, bytes, device); });
}

SINCE(0, hipMemAdvise)(const void* address, size_t bytes, hipMemoryAdvise advice, int device) {
  return Run(Call::kHint, [&] { model::Advise(address, bytes, advice, device); });
}
