// The allocator that usmm/cupy.py hands to cupy.cuda.set_allocator.
#ifndef USMM_PYTHON_SRC_CUPY_HOOK_H_
#define USMM_PYTHON_SRC_CUPY_HOOK_H_

#include <nanobind/nanobind.h>

namespace usmm::python {

void BindCupyHook(nanobind::module_& module);

}  // namespace usmm::python

#endif  // USMM_PYTHON_SRC_CUPY_HOOK_H_
