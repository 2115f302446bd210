// cupy.cuda.UnownedMemory with an owner would do the same, but those two objects cost more than all
// the rest of a request.
#include "python/src/cupy_memory.h"

#include <array>
#include <stdexcept>
#include <utility>

namespace usmm::python {
namespace {

namespace nb = nanobind;

struct BaseMemory {
  PyObject head;
  void* ptr;
  std::size_t size;
  int device_id;
};

struct Memory {
  BaseMemory base;
  void* block;  // Python code can overwrite base.ptr.
  std::shared_ptr<const CupyLane> lane;
  std::uint64_t thread;
};

// Unlike a std::thread::id, it is not reused by a later thread.
std::uint64_t ThisThread() {
  static std::uint64_t threads = 0;
  thread_local const std::uint64_t number = ++threads;
  return number;
}

Result<void> Release(const Memory& memory) {
  const CupyLane& lane = *memory.lane;
  if (lane.adopted || (reinterpret_cast<std::uintptr_t>(lane.handle) == kPerThreadHandle &&
                       memory.thread == ThisThread())) {
    return FreeAsync(memory.block, lane.stream());
  }
  // This may wait for the device, and so for a host callback that needs the GIL.
  const nb::gil_scoped_release unlocked;
  return Free(memory.block);
}

void Deallocate(PyObject* object) noexcept {
  auto* const memory = reinterpret_cast<Memory*>(object);
  if (memory->block != nullptr) {
    if (const Result<void> freed = Release(*memory);
        !freed && freed.code() != ErrorCode::kDriverGone) {
      const nb::error_scope keep_pending_exception;
      PyErr_Format(PyExc_RuntimeError, "usmm: %s", freed.error().message.c_str());
      PyErr_WriteUnraisable(nullptr);
    }
  }
  std::destroy_at(&memory->lane);
  const nb::object type = nb::steal(reinterpret_cast<PyObject*>(Py_TYPE(object)));
  PyObject_Free(object);
}

bool HasExpectedLayout(nb::handle base_memory) {
  if (nb::cast<std::size_t>(base_memory.attr("__basicsize__")) != sizeof(BaseMemory)) return false;
  const nb::object probe = base_memory();
  probe.attr("ptr") = 1;
  probe.attr("size") = 2;
  probe.attr("device_id") = 3;
  const auto& fields = *reinterpret_cast<const BaseMemory*>(probe.ptr());
  return fields.ptr == reinterpret_cast<void*>(1) && fields.size == 2 && fields.device_id == 3;
}

}  // namespace

CupyMemoryType::CupyMemoryType(nb::handle base_memory) {
  if (!HasExpectedLayout(base_memory)) {
    throw std::runtime_error("this version of CuPy is not supported: its BaseMemory has changed");
  }
  std::array<PyType_Slot, 2> slots = {{{Py_tp_dealloc, reinterpret_cast<void*>(Deallocate)}, {}}};
  PyType_Spec spec = {"usmm.cupy.Memory", sizeof(Memory), 0,
                      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots.data()};
  type_ = nb::steal(PyType_FromSpecWithBases(&spec, base_memory.ptr()));
  if (!type_.is_valid()) throw nb::python_error();
}

nb::object CupyMemoryType::Own(void* block, std::size_t bytes,
                               std::shared_ptr<const CupyLane> lane) const {
  Memory* const memory = PyObject_New(Memory, reinterpret_cast<PyTypeObject*>(type_.ptr()));
  if (memory == nullptr) {
    static_cast<void>(FreeAsync(block, lane->stream()));
    throw nb::python_error();
  }
  memory->block = memory->base.ptr = block;
  memory->base.size = bytes;
  memory->base.device_id = lane->ordinal;
  memory->thread = lane->adopted ? 0 : ThisThread();
  std::construct_at(&memory->lane, std::move(lane));
  return nb::steal(&memory->base.head);
}

}  // namespace usmm::python
