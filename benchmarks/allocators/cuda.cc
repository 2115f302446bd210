// The CUDA driver itself: its stream-ordered pool, and its plain calls for each kind.
#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "benchmarks/allocators/cuda_streams.h"
#include "benchmarks/harness/player.h"

namespace usmm::bench {
namespace {

CUdeviceptr Address(void* block) { return reinterpret_cast<CUdeviceptr>(block); }

class AsyncPool : public CudaStreams {
 public:
  explicit AsyncPool(const Setup& setup) : CudaStreams(setup) {
    CUmemPoolProps properties{};
    properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    Check(cuMemPoolCreate(&pool_, &properties));
    cuuint64_t keep_all = UINT64_MAX;
    Check(cuMemPoolSetAttribute(pool_, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep_all));
  }
  ~AsyncPool() { cuMemPoolDestroy(pool_); }

  void* Allocate(std::size_t bytes, std::size_t on) const {
    CUdeviceptr block = 0;
    Check(cuMemAllocFromPoolAsync(&block, bytes, pool_, stream(on)));
    return reinterpret_cast<void*>(block);
  }
  void Free(void* block, std::size_t /*bytes*/, std::size_t on) const {
    Check(cuMemFreeAsync(Address(block), StreamForFree(on)));
  }
  static void Query(void* address) {
    CUmemorytype type{};
    Check(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, Address(address)));
  }
  std::size_t PeakReserved() const {
    cuuint64_t bytes = 0;
    Check(cuMemPoolGetAttribute(pool_, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, &bytes));
    return bytes;
  }

 private:
  CUmemoryPool pool_ = nullptr;
};

class Plain : public CudaStreams {
 public:
  explicit Plain(const Setup& setup)
      : CudaStreams(setup), host_(setup.job.kind == "host"), shared_(setup.job.kind == "shared") {}

  void* Allocate(std::size_t bytes, std::size_t /*on*/) const {
    if (host_) {
      void* block = nullptr;
      Check(cuMemHostAlloc(&block, bytes, CU_MEMHOSTALLOC_PORTABLE));
      return block;
    }
    CUdeviceptr block = 0;
    Check(shared_ ? cuMemAllocManaged(&block, bytes, CU_MEM_ATTACH_GLOBAL)
                  : cuMemAlloc(&block, bytes));
    return reinterpret_cast<void*>(block);
  }
  void Free(void* block, std::size_t /*bytes*/, std::size_t /*on*/) const {
    Check(host_ ? cuMemFreeHost(block) : cuMemFree(Address(block)));
  }

 private:
  const bool host_;
  const bool shared_;
};

}  // namespace

std::unique_ptr<Player> MakePlayer(const Setup& setup) {
  if (setup.job.allocator == "cuda-pool") return std::make_unique<PlayerOf<AsyncPool>>(setup);
  return std::make_unique<PlayerOf<Plain>>(setup);
}

std::string DescribeWorker(const std::string& /*device*/) {
  EnterContext();
  int version = 0;
  Check(cuDriverGetVersion(&version));
  return "CUDA " + std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

}  // namespace usmm::bench
