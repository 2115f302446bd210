#include "backends/common/library.h"

#include <dlfcn.h>

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace usmm::internal {

Result<Library> Library::Open(std::initializer_list<const char*> sonames) {
  // The caller's streams mean nothing to a second copy of the driver, so a loaded one comes first.
  for (const char* soname : sonames) {
    if (void* handle = dlopen(soname, RTLD_NOW | RTLD_NOLOAD)) return Library(handle, soname);
  }
  std::vector<std::string> failures;
  for (const char* soname : sonames) {
    if (void* handle = dlopen(soname, RTLD_NOW)) return Library(handle, soname);
    failures.emplace_back(dlerror());
  }
  return Error(ErrorCode::kUnavailable,
               absl::StrCat("cannot load the driver: ", absl::StrJoin(failures, "; ")));
}

Symbol Library::Find(const char* name) const {
  return {handle_ == nullptr ? nullptr : dlsym(handle_, name), name};
}

Symbol Library::Require(const char* name) {
  const Symbol symbol = Find(name);
  if (symbol.address == nullptr) missing_.emplace_back(name);
  return symbol;
}

Result<void> Library::CheckComplete() const {
  if (missing_.empty()) return {};
  return Error(ErrorCode::kUnavailable,
               absl::StrCat(soname_, " lacks ", absl::StrJoin(missing_, ", ")));
}

Error DriverError(ErrorCode code, const char* call, int driver_code, std::string driver_name) {
  Error error(code, absl::StrCat(call, " failed with ", driver_name, " (", driver_code, ")"));
  error.driver_code = driver_code;
  error.driver_name = std::move(driver_name);
  return error;
}

Error Unavailable(Error error) {
  error.code = ErrorCode::kUnavailable;
  return error;
}

}  // namespace usmm::internal
