// usmm's subclass of cupy.cuda.BaseMemory: the Python object that owns a block.
//
// A free names no stream, and comes whenever an array dies. So each block holds a reference to the
// cupy.cuda.Stream that allocated it, which keeps CuPy from destroying the handle.
#ifndef USMM_PYTHON_SRC_CUPY_MEMORY_H_
#define USMM_PYTHON_SRC_CUPY_MEMORY_H_

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "python/src/framework_pool.h"
#include "usmm/usmm.h"

namespace usmm::python {

// CuPy's own limit for one device, which counts its arrays alone. The GIL guards it.
struct CupyBudget {
  const std::size_t* limit = nullptr;  // CuPy's default pool keeps it, with 0 for none.
  std::size_t applied_limit = 0;       // The value that usmm's pool was last told of.
  std::size_t used_bytes = 0;          // Each block rounded, as CuPy does.
};

// How requests on one CuPy stream reach usmm.
struct CupyRoute {
  nanobind::object cupy_stream;  // Declared first, so that it outlives `adopted`.
  int ordinal;
  Device device;
  FrameworkPool* pool;
  std::shared_ptr<CupyBudget> budget;
  NativeStream handle;
  // Empty where the reference does not keep the handle valid: for an ExternalStream, and for the
  // per-thread stream.
  std::optional<Stream> adopted;

  StreamRef stream() const { return adopted ? *adopted : device.Borrow(handle); }
};

// All its calls need the GIL.
class CupyMemoryType {
 public:
  // Throws if the classes of `cuda`, the module cupy.cuda, are not laid out as expected.
  explicit CupyMemoryType(nanobind::handle cuda);

  // Returns a MemoryPointer to `block`, which may be null. The block is freed with its last one,
  // or at once if this throws, and is then taken off the route's budget.
  nanobind::object Own(void* block, std::size_t bytes,
                       std::shared_ptr<const CupyRoute> route) const;

 private:
  nanobind::object type_;
  nanobind::object pointer_type_;
  newfunc new_pointer_;
  nanobind::tuple no_arguments_;
};

}  // namespace usmm::python

#endif  // USMM_PYTHON_SRC_CUPY_MEMORY_H_
