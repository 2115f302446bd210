#include "backends/hip/api.h"

#include <bit>

#include "absl/strings/str_cat.h"
#include "backends/common/gpu.h"
#include "lib/base/try.h"

namespace usmm::internal::hip {

Result<Api> Api::Load() {
  Library library;
  if (!kOnNvidia) {
    USMM_ASSIGN(library,
                Library::Open({"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"}));
  }
  Api api(std::move(library));
  USMM_TRY(api.library_.CheckComplete());
  // With no card every call fails, and this one gives the clearest reason.
  USMM_TRY(Check(api, api.device_count, &api.devices_));

  if (kOnNvidia) {
    api.version_ = HIP_VERSION;  // The runtime's is CUDA's.
  } else {
    USMM_TRY(Check(api, api.runtime_version, &api.version_));
    // hipGraphExecUpdate gives the executable a graph's work but not its user objects, so their
    // release does not prove that the work can run no more.
    api.user_object_create = {};
  }
  return api;
}

std::string Api::ErrorName(Status status) const {
  const char* name = error_name ? error_name.call(status) : nullptr;
  return name != nullptr ? name : absl::StrCat("hipError", static_cast<int>(status));
}

std::string Api::Describe() const {
  return absl::StrCat("HIP ", version_ / 10'000'000, ".", version_ / 100'000 % 100,
                      kOnNvidia ? " on CUDA" : "");
}

Result<std::size_t> Api::OptInLocalMemory(int ordinal) const {
#ifdef __HIP_PLATFORM_NVIDIA__
  // The wrappers do not translate this attribute.
  int bytes = 0;
  const Status status = hipCUDAErrorTohipError(
      cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal));
  if (status != kSuccess) return Failure(*this, "cudaDeviceGetAttribute", status);
  return static_cast<std::size_t>(bytes);
#else
  return QueryAttribute(*this, hipDeviceAttributeSharedMemPerBlockOptin, ordinal);
#endif
}

std::optional<hipMemoryAdvise> Api::Translate(Advice advice) {
  switch (advice) {
    case Advice::kSetReadMostly:
      return hipMemAdviseSetReadMostly;
    case Advice::kClearReadMostly:
      return hipMemAdviseUnsetReadMostly;
    case Advice::kSetPreferredDevice:
    case Advice::kSetPreferredHost:
      return hipMemAdviseSetPreferredLocation;
    case Advice::kClearPreferred:
      return hipMemAdviseUnsetPreferredLocation;
    case Advice::kSetAccessedByDevice:
    case Advice::kSetAccessedByHost:
      return hipMemAdviseSetAccessedBy;
    case Advice::kClearAccessedByDevice:
    case Advice::kClearAccessedByHost:
      return hipMemAdviseUnsetAccessedBy;
#ifndef __HIP_PLATFORM_NVIDIA__
    case Advice::kSetNonCoherent:
      return hipMemAdviseSetCoarseGrain;
    case Advice::kClearNonCoherent:
      return hipMemAdviseUnsetCoarseGrain;
#endif
    default:
      return std::nullopt;
  }
}

Result<void> Api::Copy(Stream stream, void* to, const void* from, size_t bytes) const {
  return Check(*this, copy, to, from, bytes, hipMemcpyDefault, stream);
}

Result<void> Api::Copy2D(Stream stream, void* to, size_t to_pitch, const void* from,
                         size_t from_pitch, Extent2D extent) const {
  return Check(*this, copy_2d, to, to_pitch, from, from_pitch, extent.width, extent.height,
               hipMemcpyDefault, stream);
}

Result<void> Api::Set2D(Stream stream, void* to, size_t pitch, std::uint32_t value,
                        size_t /*value_size*/, Extent2D extent) const {
  return Check(*this, set_2d, to, pitch, static_cast<int>(value & 0xff), extent.width,
               extent.height, stream);
}

Result<std::optional<Kind>> Api::KindOf(const void* address, int ordinal) const {
  hipPointerAttribute_t attributes{};
  const Status status = Invoke(*this, pointer_query, &attributes, address);
  // Before 6.0 an unknown address is an error, and from then on a type of its own.
  if (status == kInvalidValue) return std::nullopt;
  if (status != kSuccess) return Failure(*this, pointer_query.name, status);
  const std::optional<Kind> kind = std::bit_cast<PointerAttributes>(attributes).kind(version_);
  if (kind == Kind::kDevice && attributes.device != ordinal) {
    return MemoryOfAnotherDevice<Api>(attributes.device);
  }
  return kind;
}

}  // namespace usmm::internal::hip
