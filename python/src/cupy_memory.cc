// The constructors of cupy.cuda.UnownedMemory and MemoryPointer would do the same, but they cost
// more than all the rest of a request. So the fields are set directly, once their places are
// checked.
#include "python/src/cupy_memory.h"

#include <array>
#include <exception>
#include <stdexcept>
#include <utility>

#include "usmm/adapter.h"

namespace usmm::python {
namespace {

namespace nb = nanobind;

struct BaseMemory {
  PyObject head;
  void* ptr;
  std::size_t size;
  int device_id;
};

struct MemoryPointer {
  PyObject head;
  void* vtable;
  void* ptr;
  int device_id;
  PyObject* mem;
};

struct Memory {
  BaseMemory base;
  void* block;  // Python code can overwrite base.ptr and base.size.
  std::size_t charged_bytes;
  std::shared_ptr<const CupyRoute> route;
  std::uint64_t thread;
};

// Unlike a std::thread::id, it is not reused by a later thread.
std::uint64_t ThisThread() {
  static std::uint64_t threads = 0;
  thread_local const std::uint64_t number = ++threads;
  return number;
}

Result<void> Release(const Memory& memory) {
  const CupyRoute& route = *memory.route;
  const std::uint64_t serial = route.pool->serial();
  if (route.adopted) return internal::FreeInDestructor(memory.block, serial, &*route.adopted);
  if (route.handle == kPerThreadHandle && memory.thread == ThisThread()) {
    return internal::FreeInDestructor(memory.block, route.pool->pool(), route.stream());
  }
  // This calls the driver, which may be busy with a host callback that needs the GIL.
  const nb::gil_scoped_release unlocked;
  return internal::FreeInDestructor(memory.block, serial, nullptr);
}

void ReportRefusedFree(const char* reason) {
  const nb::error_scope keep_pending_exception;
  PyErr_Format(PyExc_RuntimeError, "usmm: %s", reason);
  PyErr_WriteUnraisable(nullptr);
}

void Deallocate(PyObject* object) noexcept {
  auto* const memory = reinterpret_cast<Memory*>(object);
  memory->route->budget->used_bytes -= memory->charged_bytes;
  try {
    const Result<void> freed = memory->block != nullptr ? Release(*memory) : Result<void>();
    if (!freed && freed.code() != ErrorCode::kDriverGone) {
      ReportRefusedFree(freed.error().message.c_str());
    }
  } catch (const std::exception& exception) {
    ReportRefusedFree(exception.what());
  }
  std::destroy_at(&memory->route);
  const nb::object type = nb::steal(reinterpret_cast<PyObject*>(Py_TYPE(object)));
  PyObject_Free(object);
}

bool HaveExpectedLayout(nb::handle base_type, nb::handle pointer_type) {
  if (nb::cast<std::size_t>(base_type.attr("__basicsize__")) != sizeof(BaseMemory) ||
      nb::cast<std::size_t>(pointer_type.attr("__basicsize__")) != sizeof(MemoryPointer)) {
    return false;
  }
  const nb::object base_probe = base_type();
  base_probe.attr("ptr") = 1;
  base_probe.attr("size") = 2;
  base_probe.attr("device_id") = 3;
  const nb::object pointer_probe = pointer_type(base_probe, 0);
  const auto& base = *reinterpret_cast<const BaseMemory*>(base_probe.ptr());
  const auto& pointer = *reinterpret_cast<const MemoryPointer*>(pointer_probe.ptr());
  return base.ptr == reinterpret_cast<void*>(1) && base.size == 2 && base.device_id == 3 &&
         pointer.ptr == base.ptr && pointer.device_id == 3 && pointer.mem == base_probe.ptr();
}

PyTypeObject* AsType(nb::handle type) { return reinterpret_cast<PyTypeObject*>(type.ptr()); }

}  // namespace

CupyMemoryType::CupyMemoryType(nb::handle cuda) : pointer_type_(cuda.attr("MemoryPointer")) {
  const nb::object base_memory = cuda.attr("BaseMemory");
  if (!HaveExpectedLayout(base_memory, pointer_type_)) {
    throw std::runtime_error("this version of CuPy is not supported: its memory classes differ");
  }
  new_pointer_ = reinterpret_cast<newfunc>(PyType_GetSlot(AsType(pointer_type_), Py_tp_new));
  std::array<PyType_Slot, 2> slots = {{{Py_tp_dealloc, reinterpret_cast<void*>(Deallocate)}, {}}};
  PyType_Spec spec = {"usmm.cupy.Memory", sizeof(Memory), 0,
                      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots.data()};
  type_ = nb::steal(PyType_FromSpecWithBases(&spec, base_memory.ptr()));
  if (!type_.is_valid()) throw nb::python_error();
}

nb::object CupyMemoryType::Own(void* block, std::size_t bytes,
                               std::shared_ptr<const CupyRoute> route) const {
  nb::object result = nb::steal(new_pointer_(AsType(pointer_type_), no_arguments_.ptr(), nullptr));
  Memory* const memory = result.is_valid() ? PyObject_New(Memory, AsType(type_)) : nullptr;
  if (memory == nullptr) {
    route->budget->used_bytes -= FrameworkPool::RoundUp(bytes);
    FrameworkPool::PutBack(block, route->stream());
    throw nb::python_error();
  }
  memory->block = memory->base.ptr = block;
  memory->base.size = bytes;
  memory->charged_bytes = FrameworkPool::RoundUp(bytes);
  memory->base.device_id = route->ordinal;
  memory->thread = route->adopted ? 0 : ThisThread();
  std::construct_at(&memory->route, std::move(route));

  auto& pointer = *reinterpret_cast<MemoryPointer*>(result.ptr());
  pointer.ptr = block;
  pointer.device_id = memory->base.device_id;
  Py_XDECREF(std::exchange(pointer.mem, &memory->base.head));
  return result;
}

}  // namespace usmm::python
