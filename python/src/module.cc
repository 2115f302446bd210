// usmm._core: the native part of the Python package. usmm/_core.pyi declares it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstddef>
#include <cstdint>
#include <exception>
#include <string>
#include <string_view>

#include "python/src/cupy_hook.h"
#include "usmm/adapter.h"
#include "usmm/usmm.h"

namespace usmm::python {
namespace {

namespace nb = nanobind;
using nb::literals::operator""_a;

// For calls that may wait for the device, and so for a host callback that needs the GIL.
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

void Raise(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Exception& exception) {
    const Error& error = exception.error();
    const char* const name = error.code == ErrorCode::kOutOfMemory ? "OutOfMemoryError" : "Error";
    const nb::object type = nb::module_::import_("usmm._errors").attr(name);
    // A message may quote a path or a setting that is not UTF-8.
    const nb::object message = nb::bytes(error.message.data(), error.message.size())
                                   .attr("decode")("utf-8", "backslashreplace");
    const nb::object raised =
        type(message, ToString(error.code), error.requested_bytes, error.limit_bytes);
    PyErr_SetObject(type.ptr(), raised.ptr());
  }
}

// The PyTorch hook uses CudaDevice, so this does too: both then share a pool even if a setting in
// the environment changes in between.
Device Open(std::string_view id) {
  const Device device = *Device::Open(id);
  const std::string& name = device.info().id;
  return name.starts_with("cuda:") ? CudaDevice(std::stoi(name.substr(name.find(':') + 1)))
                                   : device;
}

std::uintptr_t Allocate(const Pool& pool, std::size_t bytes, std::size_t alignment) {
  return reinterpret_cast<std::uintptr_t>(*pool.Allocate(bytes, alignment));
}

void BindDevices(nb::module_& module) {
  nb::class_<DeviceInfo>(module, "DeviceInfo")
      .def_ro("id", &DeviceInfo::id)
      .def_ro("name", &DeviceInfo::name)
      .def_ro("driver", &DeviceInfo::driver)
      .def_ro("global_mem_size", &DeviceInfo::global_mem_size)
      .def_ro("local_mem_size", &DeviceInfo::local_mem_size)
      .def(
          "max_alloc_size",
          [](const DeviceInfo& info, std::string_view kind) {
            return info.max_alloc_size[*ParseKind(kind)];
          },
          "kind"_a = "device")
      .def("__repr__", [](const DeviceInfo& info) {
        return "<" + info.id + ": " + info.name + ", " + FormatSize(info.global_mem_size) + ">";
      });
  nb::class_<Device>(module, "Device")
      .def_prop_ro("info", [](const Device& device) { return device.info(); })
      .def("was_reset", &internal::WasReset)
      .def("copy_caps_to", &internal::CopyCaps, Unlocked())
      .def("pool", [](const Device& device, std::string_view kind) {
        return device.pool(*ParseKind(kind));
      });
  module.def("open_device", &Open, Unlocked());
  module.def("list_devices", [] { return ListDevices()->devices; }, Unlocked());
}

void BindPools(nb::module_& module) {
  nb::class_<Pool>(module, "Pool")
      .def("allocate", &Allocate, Unlocked())
      .def("stats",
           [](const Pool& pool) {
             const PoolStats s = pool.stats();
             return nb::make_tuple(s.live_bytes, s.reserved_bytes, s.pending_bytes, s.cached_bytes,
                                   s.peak_live_bytes, s.peak_reserved_bytes, s.live_blocks,
                                   s.allocations, pool.max_size(), s.graph_bytes);
           })
      .def(
          "trim", [](const Pool& pool, std::size_t keep) { return *pool.Trim(keep); }, Unlocked())
      .def(
          "set_max_size",
          [](const Pool& pool, std::size_t bytes) { pool.SetMaxSize(bytes).value(); }, Unlocked())
      .def("reset_peaks", [](const Pool& pool) { pool.ResetPeaks().value(); });
  module.def(
      "free", [](std::uintptr_t block) { Free(reinterpret_cast<void*>(block)).value(); },
      Unlocked());
}

}  // namespace
}  // namespace usmm::python

NB_MODULE(_core, module) {
  // Arrays in globals outlive the module, which is no leak.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(usmm::python::Raise);
  usmm::python::BindDevices(module);
  usmm::python::BindPools(module);
  usmm::python::BindCupyHook(module);

  module.def("version", &usmm::Version);
  module.def("parse_size", [](std::string_view text) { return *usmm::ParseSize(text); });
  module.def("start_trace", [](const nanobind::bytes& path) {
    usmm::StartTrace(std::string(path.c_str(), path.size())).value();
  });
  module.def("stop_trace", [] { usmm::StopTrace().value(); });
  module.def("push_tag", &usmm::PushTag);
  module.def("pop_tag", &usmm::PopTag);
}
