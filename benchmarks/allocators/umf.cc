// UMF's disjoint pool over its CUDA provider, set to pool every size and to keep every slab.
#include <umf.h>
#include <umf/memory_pool.h>
#include <umf/pools/pool_disjoint.h>
#include <umf/providers/provider_cuda.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>

#include "benchmarks/allocators/cuda_streams.h"
#include "benchmarks/harness/player.h"

namespace usmm::bench {
namespace {

void Check(umf_result_t result) {
  if (result != UMF_RESULT_SUCCESS) throw std::runtime_error("UMF error " + std::to_string(result));
}

umf_memory_provider_handle_t CreateProvider() {
  umf_cuda_memory_provider_params_handle_t params = nullptr;
  Check(umfCUDAMemoryProviderParamsCreate(&params));
  Check(umfCUDAMemoryProviderParamsSetContext(params, EnterContext()));
  Check(umfCUDAMemoryProviderParamsSetDevice(params, 0));
  Check(umfCUDAMemoryProviderParamsSetMemoryType(params, UMF_MEMORY_TYPE_DEVICE));
  umf_memory_provider_handle_t provider = nullptr;
  Check(umfMemoryProviderCreate(umfCUDAMemoryProviderOps(), params, &provider));
  Check(umfCUDAMemoryProviderParamsDestroy(params));
  return provider;
}

class Disjoint : public CudaStreams {
 public:
  explicit Disjoint(const Setup& setup) : CudaStreams(setup) {
    umf_disjoint_pool_params_handle_t params = nullptr;
    Check(umfDisjointPoolParamsCreate(&params));
    Check(umfDisjointPoolParamsSetSlabMinSize(params, std::size_t{2} << 20));
    Check(umfDisjointPoolParamsSetMinBucketSize(params, 256));
    Check(umfDisjointPoolParamsSetMaxPoolableSize(params, SIZE_MAX));
    Check(umfDisjointPoolParamsSetCapacity(params, SIZE_MAX));
    Check(umfPoolCreate(umfDisjointPoolOps(), CreateProvider(), params,
                        UMF_POOL_CREATE_FLAG_OWN_PROVIDER, &pool_));
    Check(umfDisjointPoolParamsDestroy(params));
  }
  ~Disjoint() { umfPoolDestroy(pool_); }

  void* Allocate(std::size_t bytes, std::size_t /*on*/) const {
    void* block = umfPoolMalloc(pool_, bytes);
    if (block == nullptr) throw std::bad_alloc();
    return block;
  }
  void Free(void* block, std::size_t /*bytes*/, std::size_t /*on*/) const {
    Check(umfPoolFree(pool_, block));
  }
  static void Query(void* address) {
    umf_memory_pool_handle_t owner = nullptr;
    Check(umfPoolByPtr(address, &owner));
  }
  // The pool keeps all that it takes, and no other worker runs meanwhile.
  std::size_t PeakReserved() const { return free_at_start_ - FreeDeviceBytes(); }

 private:
  const std::size_t free_at_start_ = FreeDeviceBytes();
  umf_memory_pool_handle_t pool_ = nullptr;
};

}  // namespace

std::unique_ptr<Player> MakePlayer(const Setup& setup) {
  return std::make_unique<PlayerOf<Disjoint>>(setup);
}

std::string DescribeWorker(const std::string& /*device*/) {
  EnterContext();
  const int version = umfGetCurrentVersion();
  return "UMF with API " + std::to_string(UMF_MAJOR_VERSION(version)) + "." +
         std::to_string(UMF_MINOR_VERSION(version));
}

}  // namespace usmm::bench
