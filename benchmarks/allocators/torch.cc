// Whichever allocator PyTorch has in this process, through its C++ interface: its own caching
// allocator, or usmm's hook. frameworks.py loads this worker as a library, once it has chosen.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/headeronly/version.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "benchmarks/allocators/cuda_streams.h"
#include "benchmarks/harness/player.h"

// libtorch calls this as it loads, and c10 creates no stream until someone has. It is in no header.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*answer)(DeviceIndex));
}  // namespace c10::cuda::_internal

namespace usmm::bench {
namespace {

using c10::cuda::CUDAStream;
using c10::cuda::getDefaultCUDAStream;
using c10::cuda::getStreamFromPool;
namespace caching = c10::cuda::CUDACachingAllocator;

class Torch {
 public:
  explicit Torch(const Setup& setup) {
    // These are the streams that a PyTorch program has. Each is used once as the current one, which
    // is how a hook meets it in such a program.
    for (std::size_t i = 0; i < setup.streams; ++i) {
      const CUDAStream stream = i == 0 ? getDefaultCUDAStream() : getStreamFromPool();
      setCurrentCUDAStream(stream);
      caching::raw_delete(caching::raw_alloc(1));
      streams_.push_back(stream.stream());
    }
    setCurrentCUDAStream(getDefaultCUDAStream());
    caching::emptyCache();
    if (!native_) return;
    std::size_t total = 0;
    Check(cuDeviceTotalMem(&total, 0));
    const std::size_t cap = setup.cap == 0 ? total : std::min(setup.cap, total);
    caching::setMemoryFraction(static_cast<double>(cap) / static_cast<double>(total), 0);
    caching::resetPeakStats(0);
  }
  ~Torch() { caching::emptyCache(); }

  void* Allocate(std::size_t bytes, std::size_t on) const {
    return caching::raw_alloc_with_stream(bytes, streams_[on]);
  }
  static void Free(void* block, std::size_t /*bytes*/, std::size_t /*on*/) {
    caching::raw_delete(block);
  }
  void Fill(void* block, std::size_t bytes, std::size_t on) const {
    Check(cuMemsetD8Async(reinterpret_cast<CUdeviceptr>(block), 1, bytes, streams_[on]));
  }
  static void Synchronize() { CudaStreams::Synchronize(); }
  std::size_t PeakReserved() const {
    return native_ ? caching::getDeviceStats(0).reserved_bytes[0].peak : 0;
  }

 private:
  const bool native_ = caching::name() == "native";
  std::vector<cudaStream_t> streams_;
};

}  // namespace

std::unique_ptr<Player> MakePlayer(const Setup& setup) {
  return std::make_unique<PlayerOf<Torch>>(setup);
}

std::string DescribeWorker(const std::string& /*device*/) {
  EnterContext();
  if (!caching::get()->initialized()) {
    // PyTorch itself is not loaded, which saves seconds.
    c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
    caching::init(1);
  }
  return "PyTorch " TORCH_VERSION " (" + caching::name() + ")";
}

}  // namespace usmm::bench
