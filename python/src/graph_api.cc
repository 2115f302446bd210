#include "python/src/graph_api.h"

#include <dlfcn.h>

namespace usmm::python {
namespace {

constexpr int kNotSupported = 801;

template <typename... Arguments>
void Find(int (*&function)(Arguments...), void* library, const char* name) {
  void* const found = library != nullptr ? dlsym(library, name) : nullptr;
  function = found != nullptr ? reinterpret_cast<int (*)(Arguments...)>(found)
                              : +[](Arguments...) { return kNotSupported; };
}

CudaDriver Load() {
  void* const library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  CudaDriver driver = {};
  Find(driver.exchange_capture_mode, library, "cuThreadExchangeStreamCaptureMode");
  Find(driver.capture_info, library, "cuStreamGetCaptureInfo_v2");
  Find(driver.graph_clone, library, "cuGraphClone");
  Find(driver.graph_destroy, library, "cuGraphDestroy");
  Find(driver.user_object_create, library, "cuUserObjectCreate");
  Find(driver.user_object_release, library, "cuUserObjectRelease");
  Find(driver.graph_retain, library, "cuGraphRetainUserObject");
  return driver;
}

}  // namespace

CudaDriver& CudaDriver::Get() noexcept {
  static CudaDriver driver = Load();
  return driver;
}

}  // namespace usmm::python
