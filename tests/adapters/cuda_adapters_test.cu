// Thrust and CCCL on a real GPU. Without one, compiling this still checks the concepts. It is a
// plain program, as GoogleTest would double the time that nvcc takes.
#include <thrust/device_vector.h>
#include <thrust/functional.h>
#include <thrust/reduce.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>

#include <cstdio>
#include <cstdlib>

#include "usmm/cccl.h"
#include "usmm/thrust.h"
#include "usmm/usmm.h"

#define CHECK(condition)                                        \
  if (!(condition)) {                                           \
    std::printf("line %d: failed: %s\n", __LINE__, #condition); \
    std::exit(EXIT_FAILURE);                                    \
  }

namespace {

namespace mr = cuda::mr;
using DeviceResource = usmm::CcclResource<usmm::Kind::kDevice>;
using SharedResource = usmm::CcclResource<usmm::Kind::kShared>;
using Vector = thrust::device_vector<int, usmm::ThrustAllocator<int>>;

#if CCCL_VERSION < 3001000
static_assert(mr::async_resource_with<DeviceResource, mr::device_accessible>);
using DeviceRef = mr::async_resource_ref<mr::device_accessible>;
#else
using DeviceRef = mr::resource_ref<mr::device_accessible>;
#endif
static_assert(mr::resource_with<DeviceResource, mr::device_accessible>);
static_assert(!mr::resource_with<DeviceResource, mr::host_accessible>);
static_assert(mr::resource_with<SharedResource, mr::device_accessible, mr::host_accessible>);
static_assert(std::is_constructible_v<DeviceRef, DeviceResource&>);

constexpr int kSkipped = 77;
constexpr int kRounds = 200;

const usmm::Pool& DevicePool() { return usmm::CudaDevice(0).pool(usmm::Kind::kDevice); }

cudaStream_t NewStream() {
  cudaStream_t stream;
  CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess);
  return stream;
}

// Writes `value`, dawdles, and counts the times that someone else has changed it.
__global__ void HoldValue(volatile int* block, int value, int* overwritten) {
  *block = value;
  for (const long long start = clock64(); clock64() - start < 500'000;) {
  }
  if (*block != value) atomicAdd(overwritten, 1);
}

void ThrustSortsOnStreamsThatComeAndGo() {
  for (int round = 0; round < kRounds; ++round) {
    const int count = 100'000 + 997 * round;
    Vector keys(count);
    const cudaStream_t stream = NewStream();
    const auto before = DevicePool().stats().allocations;
    thrust::sequence(usmm::ThrustPolicy(stream), keys.begin(), keys.end(), count, -1);
    thrust::sort(usmm::ThrustPolicy(stream), keys.begin(), keys.end());
    CHECK(DevicePool().stats().allocations > before);
    CHECK(cudaStreamDestroy(stream) == cudaSuccess);
    CHECK(keys.front() == 1 && keys[count / 2] == count / 2 + 1 && keys.back() == count);

    const usmm::Stream own = *usmm::CudaDevice(0).CreateStream();
    const long sum =
        thrust::reduce(usmm::ThrustPolicy(DevicePool(), own), keys.begin(), keys.end(), 0L);
    CHECK(sum == count * (count + 1L) / 2);
  }
  CHECK(DevicePool().stats().peak_reserved_bytes < (std::size_t{512} << 20));
}

void ThrustContainersMoveAndReportRefusals() {
  const usmm::Pool pool = *usmm::CudaDevice(0).CreatePool(usmm::Kind::kDevice);
  Vector a(10, 1, usmm::ThrustAllocator<int>(pool));
  Vector b(20, 2);
  a.swap(b);
  b.resize(1000, 3);
  CHECK(b[0] == 1 && b[999] == 3 && pool.stats().live_blocks == 1);
  try {
    b.resize(pool.max_alloc_size());
    CHECK(false);
  } catch (const usmm::BadAlloc& refusal) {
    CHECK(refusal.error().code == usmm::ErrorCode::kInvalidSize);
  }
  CHECK(b.size() == 1000);
}

void CcclBlocksStayIntactWhenTheirStreamDiesBusy() {
  const usmm::Device& device = usmm::CudaDevice(0);
  const usmm::Stream usual = *device.CreateStream();
  DeviceResource resource(device, DevicePool(), usual);
  SharedResource shared(device);
  auto* overwritten = static_cast<int*>(shared.allocate_sync(sizeof(int)));
  *overwritten = 0;
  for (int round = 0; round < kRounds; ++round) {
    const cudaStream_t brief = NewStream();
    for (const cudaStream_t stream : {brief, static_cast<cudaStream_t>(usual.native())}) {
      void* block = resource.allocate(cuda::stream_ref(stream), 4096);
      HoldValue<<<1, 1, 0, stream>>>(static_cast<int*>(block), 2 * round + (stream == brief),
                                     overwritten);
      resource.deallocate(cuda::stream_ref(stream), block, 4096);
    }
    CHECK(cudaStreamDestroy(brief) == cudaSuccess);
  }
  CHECK(cudaDeviceSynchronize() == cudaSuccess);
  CHECK(*overwritten == 0);
  CHECK(resource.allocate_sync(0) == nullptr);
  shared.deallocate_sync(overwritten, sizeof(int));
}

}  // namespace

int main() {
  if (int count = 0; cudaGetDeviceCount(&count) != cudaSuccess || count == 0) {
    std::puts("skipped: there is no CUDA device");
    return kSkipped;
  }
  ThrustSortsOnStreamsThatComeAndGo();
  ThrustContainersMoveAndReportRefusals();
  CcclBlocksStayIntactWhenTheirStreamDiesBusy();
  CHECK(DevicePool().stats().live_bytes == 0);
  std::puts("passed");
}
