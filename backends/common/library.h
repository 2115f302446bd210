// A vendor's driver, loaded at run time so that one binary starts with any driver or none.
#ifndef USMM_BACKENDS_COMMON_LIBRARY_H_
#define USMM_BACKENDS_COMMON_LIBRARY_H_

#include <initializer_list>
#include <string>
#include <vector>

#include "usmm/result.h"

namespace usmm::internal {

struct Symbol {
  void* address = nullptr;  // Null if the driver lacks it.
  const char* name = "";
};

// One of the driver's functions. It keeps its name for error messages.
template <typename Signature>
struct Function {
  Function() = default;
  Function(Signature* function, const char* function_name) : call(function), name(function_name) {}
  Function(Symbol symbol) : Function(reinterpret_cast<Signature*>(symbol.address), symbol.name) {}

  explicit operator bool() const { return call != nullptr; }

  Signature* call = nullptr;
  const char* name = "";
};

// Never unloaded, because drivers leave threads and exit handlers behind. Not thread-safe.
class Library {
 public:
  // The first of `sonames` that the process has loaded already, or else the first that loads.
  static Result<Library> Open(std::initializer_list<const char*> sonames);

  // Stands for a driver that is linked into the program. It finds no symbol.
  Library() = default;

  Symbol Find(const char* name) const;
  // As Find, but CheckComplete reports the symbol if it is missing.
  Symbol Require(const char* name);
  Result<void> CheckComplete() const;

 private:
  Library(void* handle, const char* soname) : handle_(handle), soname_(soname) {}

  void* handle_ = nullptr;
  const char* soname_ = "";
  std::vector<std::string> missing_;
};

// The Error for a failed `call`. `driver_name` is the driver's name for `driver_code`.
Error DriverError(ErrorCode code, const char* call, int driver_code, std::string driver_name);

// Marks a failure met while starting a driver as the reason that it has no devices.
Error Unavailable(Error error);

}  // namespace usmm::internal

#endif  // USMM_BACKENDS_COMMON_LIBRARY_H_
