// RMM's resources, called on their own types so that no type erasure is in the way.
#include <cstddef>
#include <cuda/stream>
#include <memory>
#include <rmm/aligned.hpp>
#include <rmm/mr/arena_memory_resource.hpp>
#include <rmm/mr/binning_memory_resource.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>
#include <rmm/version_config.hpp>
#include <string>

#include "benchmarks/allocators/cuda_streams.h"
#include "benchmarks/harness/player.h"

namespace usmm::bench {
namespace {

// RMM is fastest in one range that it takes at the start. Half the card is its arena's default.
std::size_t HalfTheCard() { return rmm::align_down(FreeDeviceBytes() / 2, std::size_t{2} << 20); }

rmm::mr::pool_memory_resource Pool(std::size_t initial_size) {
  return rmm::mr::pool_memory_resource(rmm::mr::cuda_memory_resource(), initial_size);
}
auto ReadyPool() { return Pool(HalfTheCard()); }
auto GrowingPool() { return Pool(0); }
auto Binning() { return rmm::mr::binning_memory_resource(ReadyPool(), 8, 20); }  // 256 B to 1 MiB
auto Arena() {
  return rmm::mr::arena_memory_resource(rmm::mr::cuda_memory_resource(), HalfTheCard());
}

template <auto kMake>
class Rmm : public CudaStreams {
 public:
  using CudaStreams::CudaStreams;

  void* Allocate(std::size_t bytes, std::size_t on) {
    return resource_.allocate(cuda::stream_ref(stream(on)), bytes, rmm::CUDA_ALLOCATION_ALIGNMENT);
  }
  void Free(void* block, std::size_t bytes, std::size_t on) {
    resource_.deallocate(cuda::stream_ref(StreamForFree(on)), block, bytes,
                         rmm::CUDA_ALLOCATION_ALIGNMENT);
  }

 protected:
  decltype(kMake()) resource_ = kMake();
};

struct RmmGrowing : Rmm<GrowingPool> {
  using Rmm::Rmm;
  std::size_t PeakReserved() const { return resource_.pool_size(); }  // It never shrinks.
};

}  // namespace

std::unique_ptr<Player> MakePlayer(const Setup& setup) {
  const std::string& name = setup.job.allocator;
  if (name == "rmm-pool") return std::make_unique<PlayerOf<Rmm<ReadyPool>>>(setup);
  if (name == "rmm-binning") return std::make_unique<PlayerOf<Rmm<Binning>>>(setup);
  if (name == "rmm-arena") return std::make_unique<PlayerOf<Rmm<Arena>>>(setup);
  return std::make_unique<PlayerOf<RmmGrowing>>(setup);
}

std::string DescribeWorker(const std::string& /*device*/) {
  EnterContext();
  return "RMM " + std::to_string(RMM_VERSION_MAJOR) + "." + std::to_string(RMM_VERSION_MINOR);
}

}  // namespace usmm::bench
