#include "backends/backends.h"

#include <array>

#include "lib/base/at_load.h"

namespace usmm::internal {
namespace {

[[maybe_unused]] Result<int> NotBuilt() {
  return Error(ErrorCode::kUnavailable, "usmm was built without this backend");
}

}  // namespace

#ifndef USMM_HAS_CUDA
const BackendFactory kCudaBackend = {"cuda", NotBuilt, nullptr};
#endif
#ifndef USMM_HAS_HIP
const BackendFactory kHipBackend = {"hip", NotBuilt, nullptr};
#endif

std::span<const BackendFactory> BuiltInBackends() {
  static const std::array kBackends = {kCudaBackend, kHipBackend, kCpuBackend};
  return kBackends;
}

USMM_CREATE_AT_LOAD(BuiltInBackends());

}  // namespace usmm::internal
