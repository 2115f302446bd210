// The CUDA backend: the shared GPU backend, with the abilities that this driver and device have.
#include <memory>
#include <utility>

#include "backends/backends.h"
#include "backends/common/driver_pools.h"
#include "backends/common/gpu_backend.h"
#include "backends/common/page_mapper.h"
#include "backends/cuda/api.h"
#include "backends/cuda/context.h"
#include "backends/cuda/context_fences.h"
#include "backends/cuda/sanitizer.h"
#include "lib/base/try.h"

namespace usmm::internal {
namespace cuda {
namespace {

// A driver is never asked about an attribute that is newer than itself.
Result<bool> Supports(const Gpu<Api>& gpu, Version since, CUdevice_attribute attribute) {
  if (!gpu.api.Has(since)) return false;
  USMM_ASSIGN(const std::size_t value, QueryAttribute(gpu.api, attribute, gpu.ordinal));
  return value != 0;
}

Result<void> ChooseHowToPin(GpuBackend<Api>& backend) {
  // compute-sanitizer is known to see the blocks inside the driver's own allocations.
  if (backend.checker() != nullptr) return {};
  USMM_ASSIGN(const bool same_address,
              Supports(backend.gpu(), kOldest,
                       CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM));
  if (same_address) backend.pinned_memory().RegisterLargeAllocations();
  return {};
}

Result<void> AddPageMapper([[maybe_unused]] GpuBackend<Api>& backend) {
#if USMM_CUDA_HEADERS_HAVE_PAGES
  Gpu<Api>& gpu = backend.gpu();
  USMM_ASSIGN(const bool supported,
              Supports(gpu, kPages, CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED));
  if (!supported) return {};
  CUmemAllocationProp properties{};
  properties.type = Api::kPinned;
  properties.location.type = Api::kDeviceLocation;
  properties.location.id = gpu.ordinal;
#if USMM_CUDA_HEADERS_HAVE_RDMA_PAGES
  // Network cards can reach plain allocations unasked, but pages only with this flag.
  USMM_ASSIGN(
      properties.allocFlags.gpuDirectRDMACapable,
      Supports(gpu, kRdmaPages, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED));
#endif
  // compute-sanitizer sees the blocks of plain allocations only.
  const bool recommended = backend.checker() == nullptr;
  USMM_ASSIGN(auto pages,
              GpuPageMapper<Api>::IfSupported(gpu, properties, {.recommended = recommended}));
  backend.set_page_mapper(std::move(pages));
#endif
  return {};
}

Result<void> AddDriverPools([[maybe_unused]] GpuBackend<Api>& backend) {
#if USMM_CUDA_HEADERS_HAVE_POOLS
  USMM_ASSIGN(const bool supported,
              Supports(backend.gpu(), kPools, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED));
  if (supported) backend.set_driver_pools(GpuDriverPools<Api>::IfBound(backend.gpu()));
#endif
  return {};
}

Result<std::unique_ptr<Backend>> Open(const BackendRequest& request) {
  USMM_ASSIGN(auto backend, GpuBackend<Api>::Open(request));
  backend->set_checker(AttachedSanitizer(backend->gpu()));
  if (backend->gpu().api.context_record) {
    backend->set_device_fences(std::make_unique<ContextFences>(backend->gpu()));
  }
  USMM_TRY(ChooseHowToPin(*backend));
  USMM_TRY(AddPageMapper(*backend));
  USMM_TRY(AddDriverPools(*backend));
  return backend;
}

}  // namespace
}  // namespace cuda

const BackendFactory kCudaBackend = {cuda::Api::kName, CountGpus<cuda::Api>, cuda::Open};

}  // namespace usmm::internal
