// Device memory mapped page by page, on CUDA and HIP.
#ifndef USMM_BACKENDS_COMMON_PAGE_MAPPER_H_
#define USMM_BACKENDS_COMMON_PAGE_MAPPER_H_

#include <bit>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "backends/common/gpu.h"

namespace usmm::internal {

template <typename Api>
class GpuPageMapper final : public PageMapper {
 public:
  using Properties = typename Api::PageProperties;

  struct Traits {
    bool recommended = true;
    bool can_map_twice = true;
  };

  // Null if the driver lacks a function or refuses `properties`.
  static Result<std::unique_ptr<PageMapper>> IfSupported(Gpu<Api>& gpu,
                                                         const Properties& properties,
                                                         Traits traits) {
    const Api& api = gpu.api;
    if (!api.page_granularity || !api.address_reserve || !api.address_free || !api.page_create ||
        !api.page_release || !api.page_map || !api.page_unmap || !api.page_set_access) {
      return nullptr;
    }
    std::size_t granularity = 0;
    const auto status =
        Invoke(api, api.page_granularity, &granularity, &properties, Api::kGranularity);
    if (status == Api::kInvalidValue || status == Api::kNotSupported) return nullptr;
    if (status != Api::kSuccess) return Failure(api, api.page_granularity.name, status);
    if (!std::has_single_bit(granularity)) return nullptr;
    return std::make_unique<GpuPageMapper>(gpu, properties, granularity, traits);
  }

  GpuPageMapper(Gpu<Api>& gpu, const Properties& properties, std::size_t granularity, Traits traits)
      : gpu_(gpu), properties_(properties), granularity_(granularity), traits_(traits) {}

  std::size_t granularity() const override { return granularity_; }
  bool recommended() const override { return traits_.recommended; }
  bool can_map_twice() const override { return traits_.can_map_twice; }

  Result<void*> Reserve(std::size_t bytes, std::size_t alignment) override {
    USMM_ASSIGN(void* address, ReserveRange(bytes, alignment));
    if (alignment == 0 || std::bit_cast<std::uintptr_t>(address) % alignment == 0) return address;

    // Some HIP runtimes ignore the alignment.
    FreeRange({address, bytes});
    std::size_t room = bytes + alignment;
    USMM_ASSIGN(address, ReserveRange(room, alignment));
    const Range whole = {address, room};
    absl::Cleanup unreserve = [&] { FreeRange(whole); };
    std::align(alignment, bytes, address, room);
    const std::lock_guard lock(mutex_);
    padded_[address] = whole;
    std::move(unreserve).Cancel();
    return address;
  }

  void Unreserve(void* address, std::size_t bytes) override {
    Range range = {address, bytes};
    {
      const std::lock_guard lock(mutex_);
      if (const auto padded = padded_.extract(address)) range = padded.mapped();
    }
    FreeRange(range);
  }

  Result<Page> Create(std::size_t bytes) override {
    Handle handle{};
    USMM_TRY(gpu_.Call(gpu_.api.page_create, &handle, bytes, &properties_, 0ull));
    return std::bit_cast<Page>(handle);
  }

  void Release(Page page, std::size_t /*bytes*/) override {
    gpu_.GiveBack(Resource::kPage, gpu_.api.page_release, std::bit_cast<Handle>(page));
  }

  Result<void> Map(void* address, std::size_t bytes, Page page) override {
    const Api& api = gpu_.api;
    const auto pointer = gpu_.ToPointer(address);
    return gpu_.Inside([&]() -> Result<void> {
      USMM_TRY(Check(api, api.page_map, pointer, bytes, std::size_t{0}, std::bit_cast<Handle>(page),
                     0ull));
      absl::Cleanup unmap = [&] { (void)Invoke(api, api.page_unmap, pointer, bytes); };
      const auto access = AccessFor<Api>(gpu_.ordinal, true);
      USMM_TRY(Check(api, api.page_set_access, pointer, bytes, &access, std::size_t{1}));
      std::move(unmap).Cancel();
      return {};
    });
  }

  Result<void> Unmap(void* address, std::size_t bytes) override {
    const Api& api = gpu_.api;
    return ToResult(api,
                    gpu_.GiveBack(Resource::kPage, api.page_unmap, gpu_.ToPointer(address), bytes));
  }

  Result<void> SetPeerAccess(void* address, std::size_t bytes, Backend& peer,
                             bool allowed) override {
    USMM_ASSIGN(const Gpu<Api>* other, GpuOwner<Api>::GpuOf(peer));
    if (other->ordinal == gpu_.ordinal) return {};
    const auto access = AccessFor<Api>(other->ordinal, allowed);
    return gpu_.Call(gpu_.api.page_set_access, gpu_.ToPointer(address), bytes, &access,
                     std::size_t{1});
  }

 private:
  using Handle = typename Api::PageHandle;

  struct Range {
    void* base;
    std::size_t bytes;
  };

  Result<void*> ReserveRange(std::size_t bytes, std::size_t alignment) {
    typename Api::Pointer base{};
    USMM_TRY(gpu_.Call(gpu_.api.address_reserve, &base, bytes, alignment, typename Api::Pointer{},
                       0ull));
    return std::bit_cast<void*>(base);
  }

  void FreeRange(Range range) {
    gpu_.GiveBack(Resource::kAddresses, gpu_.api.address_free, gpu_.ToPointer(range.base),
                  range.bytes);
  }

  Gpu<Api>& gpu_;
  const Properties properties_;
  const std::size_t granularity_;
  const Traits traits_;

  std::mutex mutex_;
  std::map<void*, Range> padded_;  // The driver's range around each address that had to be aligned.
};

}  // namespace usmm::internal

#endif  // USMM_BACKENDS_COMMON_PAGE_MAPPER_H_
