// The HIP backend: the shared GPU backend, with the abilities that this runtime and device have.
#include <bit>
#include <cstddef>
#include <memory>
#include <type_traits>
#include <utility>

#include "backends/backends.h"
#include "backends/common/driver_pools.h"
#include "backends/common/gpu_backend.h"
#include "backends/common/page_mapper.h"
#include "backends/hip/abi.h"
#include "backends/hip/api.h"
#include "backends/hip/context.h"
#include "backends/hip/rocm_streams.h"
#include "lib/base/try.h"

namespace usmm::internal {
namespace hip {
namespace {

// Each set of headers vouches for the layouts of its own release.
template <typename Layout>
constexpr bool kMatchesHeaders =
    offsetof(Layout, type) == offsetof(hipMemAllocationProp, type) &&
    offsetof(Layout, ordinal) == offsetof(hipMemAllocationProp, location.id);
static_assert(kMatchesHeaders<PageProperties> ||
              (kMatchesHeaders<EarlyPageProperties> && HIP_VERSION < kSettledPageProperties));
static_assert(offsetof(PointerAttributes, is_managed) ==
              offsetof(hipPointerAttribute_t, isManaged));

template <typename Layout>
Result<std::unique_ptr<PageMapper>> CreatePageMapperWith(Gpu<Api>& gpu) {
  const auto properties = std::bit_cast<hipMemAllocationProp>(Layout{.ordinal = gpu.ordinal});
  // This backend has never run on an AMD card, so there it defaults to the plainest calls.
  return GpuPageMapper<Api>::IfSupported(gpu, properties,
                                         {.recommended = kOnNvidia, .can_map_twice = kOnNvidia});
}

Result<std::unique_ptr<PageMapper>> CreatePageMapper(Gpu<Api>& gpu) {
  if (gpu.api.keeps_released_pages()) return nullptr;
  if (gpu.api.Has(kPagesAttribute)) {
    const auto attribute = static_cast<hipDeviceAttribute_t>(kPagesSupportedAttribute);
    USMM_ASSIGN(const bool supported, QueryAttribute(gpu.api, attribute, gpu.ordinal));
    if (!supported) return nullptr;
  }
  if (!gpu.api.Has(kSettledPageProperties)) {
    USMM_ASSIGN(auto pages, CreatePageMapperWith<EarlyPageProperties>(gpu));
    if (pages != nullptr) return pages;
  }
  return CreatePageMapperWith<PageProperties>(gpu);
}

Result<std::unique_ptr<Backend>> Open(const BackendRequest& request) {
  using HipBackend = GpuBackend<Api, std::conditional_t<kOnNvidia, GpuStreams<Api>, RocmStreams>>;
  USMM_ASSIGN(auto backend, HipBackend::Open(request));
  Gpu<Api>& gpu = backend->gpu();
  USMM_ASSIGN(auto pages, CreatePageMapper(gpu));
  backend->set_page_mapper(std::move(pages));
  USMM_ASSIGN(const bool has_pools,
              QueryAttribute(gpu.api, hipDeviceAttributeMemoryPoolsSupported, gpu.ordinal));
  if (has_pools) backend->set_driver_pools(GpuDriverPools<Api>::IfBound(gpu));
  return backend;
}

}  // namespace
}  // namespace hip

const BackendFactory kHipBackend = {hip::Api::kName, CountGpus<hip::Api>, hip::Open};

}  // namespace usmm::internal
