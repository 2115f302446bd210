// The stream-ordered pools of CUDA and HIP.
#ifndef USMM_BACKENDS_COMMON_DRIVER_POOLS_H_
#define USMM_BACKENDS_COMMON_DRIVER_POOLS_H_

#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "backends/common/gpu.h"

namespace usmm::internal {

template <typename Api>
class GpuDriverPool final : public DriverPool {
 public:
  enum class Origin : std::uint8_t { kCreated, kAdopted };

  GpuDriverPool(Gpu<Api>& gpu, typename Api::Pool pool, Origin origin)
      : gpu_(gpu), pool_(pool), origin_(origin) {}

  ~GpuDriverPool() override {
    if (origin_ == Origin::kCreated) gpu_.GiveBack(Resource::kPool, gpu_.api.pool_destroy, pool_);
  }

  NativePool native() const override { return pool_; }

  Result<void*> Allocate(std::size_t bytes, NativeStream stream) override {
    USMM_TRY(gpu_.CheckNotReset());
    typename Api::Pointer block{};
    USMM_TRY(CallOnStream(stream, gpu_.api.pool_allocate, &block, bytes, pool_));
    return std::bit_cast<void*>(block);
  }

  Result<void> Free(void* block, NativeStream stream) override {
    const Api& api = gpu_.api;
    // A reset leaves no stream to free it on, and no work to wait for.
    if (gpu_.context.WasReset()) {
      return ToResult(api, gpu_.GiveBack(Resource::kPool, api.free_device, gpu_.ToPointer(block)));
    }
    return CallOnStream(stream, api.pool_free, gpu_.ToPointer(block));
  }

  Result<void> SetReleaseThreshold(std::size_t bytes) override {
    return Write(Api::kReleaseThreshold, bytes);
  }

  Result<void> Trim(std::size_t bytes_to_keep) override {
    return ToResult(gpu_.api,
                    gpu_.GiveBack(Resource::kPool, gpu_.api.pool_trim, pool_, bytes_to_keep));
  }

  Result<Usage> GetUsage() override {
    USMM_TRY(CheckCounters());
    Usage usage;
    USMM_ASSIGN(usage.reserved_bytes, Read(Api::kReserved));
    USMM_ASSIGN(usage.peak_reserved_bytes, Read(Api::kPeakReserved));
    // The driver resets its peak to 0, and raises it only when the pool next grows.
    if (usage.peak_reserved_bytes < usage.reserved_bytes) {
      usage.peak_reserved_bytes = usage.reserved_bytes;
    }
    return usage;
  }

  Result<void> ResetPeak() override {
    if (!gpu_.api.pools_count()) return {};
    return Write(Api::kPeakReserved, 0);
  }

  Result<void> SetPeerAccess(Backend& peer, bool allowed) override {
    USMM_ASSIGN(const Gpu<Api>* other, GpuOwner<Api>::GpuOf(peer));
    if (other->ordinal == gpu_.ordinal) return {};
    const auto access = AccessFor<Api>(other->ordinal, allowed);
    return gpu_.Call(gpu_.api.pool_set_access, pool_, &access, std::size_t{1});
  }

 private:
  // The stream is the function's last argument.
  template <typename Signature, typename... Args>
  Result<void> CallOnStream(NativeStream stream, const Function<Signature>& function,
                            Args... args) {
    const auto call = [&] {
      const RelaxedMode relaxed(gpu_.api);
      return Ask(gpu_.api, function, args..., gpu_.ToStream(stream));
    };
    return ToResult(gpu_.api, gpu_.AskOnStream(stream, call));
  }

  Result<void> CheckCounters() const {
    if (gpu_.api.pools_count()) return {};
    return Error(ErrorCode::kUnsupported, "this driver's pools do not count their memory");
  }

  Result<std::size_t> Read(typename Api::PoolAttribute attribute) {
    std::uint64_t value = 0;
    USMM_TRY(gpu_.Call(gpu_.api.pool_get, pool_, attribute, &value));
    return value;
  }

  Result<void> Write(typename Api::PoolAttribute attribute, std::uint64_t value) {
    return gpu_.Call(gpu_.api.pool_set, pool_, attribute, &value);
  }

  Gpu<Api>& gpu_;
  const typename Api::Pool pool_;
  const Origin origin_;
};

template <typename Api>
class GpuDriverPools final : public DriverPools {
 public:
  // Null if the driver lacks a function.
  static std::unique_ptr<DriverPools> IfBound(Gpu<Api>& gpu) {
    const Api& api = gpu.api;
    if (!api.pool_create || !api.pool_destroy || !api.pool_allocate || !api.pool_free ||
        !api.pool_get || !api.pool_set || !api.pool_trim || !api.pool_set_access) {
      return nullptr;
    }
    return std::make_unique<GpuDriverPools>(gpu);
  }

  explicit GpuDriverPools(Gpu<Api>& gpu) : gpu_(gpu) {}

  Result<std::unique_ptr<DriverPool>> Create(std::size_t max_size) override {
    typename Api::PoolProperties properties{};
    properties.allocType = Api::kPinned;
    properties.location.type = Api::kDeviceLocation;
    properties.location.id = gpu_.ordinal;
    if (max_size > 0) {
      USMM_TRY(gpu_.api.CheckPoolCap());
      Api::SetMaxSize(properties, max_size);
    }
    typename Api::Pool pool = nullptr;
    USMM_TRY(gpu_.Call(gpu_.api.pool_create, &pool, &properties));
    absl::Cleanup destroy = [&] { gpu_.GiveBack(Resource::kPool, gpu_.api.pool_destroy, pool); };
    auto created = std::make_unique<Pool>(gpu_, pool, Pool::Origin::kCreated);
    std::move(destroy).Cancel();
    return created;
  }

  Result<std::unique_ptr<DriverPool>> Adopt(NativePool pool) override {
    if (pool == nullptr) return Error(ErrorCode::kInvalidArgument, "the native pool is null");
    // Entering the context starts the watch for a reset, which allocating from a pool does not.
    return gpu_.Inside([&]() -> Result<std::unique_ptr<DriverPool>> {
      return std::make_unique<Pool>(gpu_, static_cast<typename Api::Pool>(pool),
                                    Pool::Origin::kAdopted);
    });
  }

 private:
  using Pool = GpuDriverPool<Api>;

  Gpu<Api>& gpu_;
};

}  // namespace usmm::internal

#endif  // USMM_BACKENDS_COMMON_DRIVER_POOLS_H_
