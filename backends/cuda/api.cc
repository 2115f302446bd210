#include "backends/cuda/api.h"

#include <bit>

#include "absl/strings/str_cat.h"
#include "backends/common/gpu.h"
#include "lib/base/try.h"

namespace usmm::internal::cuda {
namespace {

std::string VersionText(int version) {
  return absl::StrCat("CUDA ", version / 1000, ".", version % 1000 / 10);
}

CUdeviceptr ToPointer(const void* address) { return std::bit_cast<CUdeviceptr>(address); }

}  // namespace

Result<Api> Api::Load() {
  USMM_ASSIGN(Library library, Library::Open({"libcuda.so.1"}));
  const Call<int*> get_version = library.Require("cuDriverGetVersion");
  USMM_TRY(library.CheckComplete());
  int version = 0;
  const Status status = get_version.call(&version);

  Api api(std::move(library), status == kSuccess ? version : kOldest);
  if (status != kSuccess) return Failure(api, get_version.name, status);
  if (!api.Has(kOldest)) {
    return Error(ErrorCode::kUnavailable, absl::StrCat("the driver is for ", api.Describe(),
                                                       ", and usmm needs ", VersionText(kOldest)));
  }
  USMM_TRY(api.library_.CheckComplete());
  USMM_TRY(Check(api, api.init, 0u));
  return api;
}

std::string Api::ErrorName(Status status) const {
  const char* name = nullptr;
  if (error_name && error_name.call(status, &name) == kSuccess && name != nullptr) return name;
  return absl::StrCat("CUDA_ERROR_", static_cast<int>(status));
}

std::string Api::Describe() const { return VersionText(version_); }

Result<std::size_t> Api::OptInLocalMemory(int ordinal) const {
  return QueryAttribute(*this, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, ordinal);
}

std::optional<CUmem_advise> Api::Translate(Advice advice) {
  switch (advice) {
    case Advice::kSetReadMostly:
      return CU_MEM_ADVISE_SET_READ_MOSTLY;
    case Advice::kClearReadMostly:
      return CU_MEM_ADVISE_UNSET_READ_MOSTLY;
    case Advice::kSetPreferredDevice:
    case Advice::kSetPreferredHost:
      return CU_MEM_ADVISE_SET_PREFERRED_LOCATION;
    case Advice::kClearPreferred:
      return CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION;
    case Advice::kSetAccessedByDevice:
    case Advice::kSetAccessedByHost:
      return CU_MEM_ADVISE_SET_ACCESSED_BY;
    case Advice::kClearAccessedByDevice:
    case Advice::kClearAccessedByHost:
      return CU_MEM_ADVISE_UNSET_ACCESSED_BY;
    default:
      return std::nullopt;
  }
}

Result<void> Api::Copy(Stream stream, void* to, const void* from, size_t bytes) const {
  return Check(*this, copy, ToPointer(to), ToPointer(from), bytes, stream);
}

Result<void> Api::Copy2D(Stream stream, void* to, size_t to_pitch, const void* from,
                         size_t from_pitch, Extent2D extent) const {
  CUDA_MEMCPY2D shape{};
  shape.dstMemoryType = CU_MEMORYTYPE_UNIFIED;
  shape.dstDevice = ToPointer(to);
  shape.dstPitch = to_pitch;
  shape.srcMemoryType = CU_MEMORYTYPE_UNIFIED;
  shape.srcDevice = ToPointer(from);
  shape.srcPitch = from_pitch;
  shape.WidthInBytes = extent.width;
  shape.Height = extent.height;
  return Check(*this, copy_2d, &shape, stream);
}

Result<void> Api::Set2D(Stream stream, void* to, size_t pitch, std::uint32_t value,
                        size_t value_size, Extent2D extent) const {
  const auto set = [&](const auto& function) {
    return Check(*this, function, ToPointer(to), pitch, value, extent.width / value_size,
                 extent.height, stream);
  };
  if (value_size == 1) return set(set_2d_8);
  return value_size == 2 ? set(set_2d_16) : set(set_2d_32);
}

Result<std::optional<Kind>> Api::KindOf(const void* address, int ordinal) const {
  unsigned type = 0;
  const Status status =
      pointer_query.call(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, ToPointer(address));
  if (status == kInvalidValue) return std::nullopt;
  if (status != kSuccess) return Failure(*this, pointer_query.name, status);
  unsigned managed = 0;
  USMM_TRY(
      Check(*this, pointer_query, &managed, CU_POINTER_ATTRIBUTE_IS_MANAGED, ToPointer(address)));
  if (managed != 0) return Kind::kShared;
  if (type == CU_MEMORYTYPE_HOST) return Kind::kHost;
  constexpr auto kOrdinal = static_cast<CUpointer_attribute>(9);  // Unnamed before 9.2.
  int owner = ordinal;
  if (Has(kPointerOrdinals))
    USMM_TRY(Check(*this, pointer_query, &owner, kOrdinal, ToPointer(address)));
  if (owner != ordinal) return MemoryOfAnotherDevice<Api>(owner);
  return Kind::kDevice;
}

Result<void> Api::CheckPoolCap() const {
  if (Has(kPoolMaxSize) && USMM_CUDA_HEADERS_HAVE_POOL_MAX_SIZE) return {};
  const std::string culprit =
      Has(kPoolMaxSize) ? absl::StrCat("usmm was built with ", VersionText(USMM_CUDA_HEADERS))
                        : absl::StrCat("the driver is for ", Describe());
  return Error(ErrorCode::kUnsupported,
               absl::StrCat("a driver pool's max_size needs ", VersionText(kPoolMaxSize), ", but ",
                            culprit, "; the arena strategy keeps a cap on every version"));
}

#if USMM_CUDA_HEADERS_HAVE_POOL_MAX_SIZE
void Api::SetMaxSize(PoolProperties& properties, size_t max_size) { properties.maxSize = max_size; }
#elif USMM_CUDA_HEADERS_HAVE_POOLS
void Api::SetMaxSize(PoolProperties& /*properties*/, size_t /*max_size*/) {}
#endif

}  // namespace usmm::internal::cuda
