// CuPy's interface for C allocators tells no stream and cannot fail, so this one is a Python
// callable, though a native one: a request runs no bytecode. The GIL guards all state here.
#include "python/src/cupy_hook.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "python/src/cupy_memory.h"
#include "python/src/refusal.h"
#include "usmm/adapter.h"
#include "usmm/usmm.h"

namespace usmm::python {
namespace {

namespace nb = nanobind;

// How many streams stay adopted, and so alive, after their last array has gone.
constexpr std::size_t kRecentRoutes = 16;

constexpr std::size_t kNoLimit = 0;

class CupyAllocator {
 public:
  CupyAllocator(const nb::object& cuda, nb::callable open_device, nb::object limits)
      : open_device_(std::move(open_device)),
        limits_(std::move(limits)),
        runtime_(cuda.attr("runtime")),
        get_device_(runtime_.attr("getDevice")),
        get_current_stream_(cuda.attr("get_current_stream")),
        stream_type_(cuda.attr("Stream")),
        out_of_memory_error_(cuda.attr("memory").attr("OutOfMemoryError")),
        memory_type_(cuda) {
    recent_.reserve(kRecentRoutes + 1);
  }

  nb::object Allocate(std::size_t bytes) {
    std::shared_ptr<const CupyRoute> route = CurrentRoute();
    void* const block = bytes == 0 ? nullptr : AllocateOn(route, bytes);
    return memory_type_.Own(block, bytes, std::move(route));
  }

 private:
  // After a reset of the device, it replaces `route`.
  void* AllocateOn(std::shared_ptr<const CupyRoute>& route, std::size_t bytes) {
    if (CupyBudget& budget = *route->budget; *budget.limit != budget.applied_limit) [[unlikely]] {
      const std::size_t limit = *budget.limit;
      limits_.attr("apply")(route->ordinal, limit);
      budget.applied_limit = limit;
    }
    const Result<void*> block = AllocateWithinLimit(*route, bytes);
    if (block) [[likely]] {
      return *block;
    }
    return Retry(route, bytes, block);
  }

  static Result<void*> AllocateWithinLimit(const CupyRoute& route, std::size_t bytes) {
    CupyBudget& budget = *route.budget;
    const std::size_t limit = *budget.limit;
    const std::size_t charge = FrameworkPool::RoundUp(bytes);
    if (limit != kNoLimit && (bytes > limit || budget.used_bytes + charge > limit)) [[unlikely]] {
      return OverLimit(budget, bytes);
    }
    if (void* const block = route.pool->TryAllocate(bytes, route.stream())) [[likely]] {
      budget.used_bytes += charge;
      return block;
    }
    return AllocateSlowly(route, bytes);
  }

  // This may wait for the device, and so for a host callback that needs the GIL. Other threads may
  // allocate in the meantime, so the budget is charged first.
  [[gnu::noinline]] static Result<void*> AllocateSlowly(const CupyRoute& route, std::size_t bytes) {
    const std::size_t charge = FrameworkPool::RoundUp(bytes);
    route.budget->used_bytes += charge;
    try {
      Result<void*> block = [&] {
        const nb::gil_scoped_release unlocked;
        return route.pool->Allocate(bytes, route.stream());
      }();
      if (!block) route.budget->used_bytes -= charge;
      return block;
    } catch (...) {
      route.budget->used_bytes -= charge;
      throw;
    }
  }

  [[gnu::cold]] static Error OverLimit(const CupyBudget& budget, std::size_t bytes) {
    Error error(ErrorCode::kOutOfMemory,
                FormatSize(bytes) + " requested, but that would exceed CuPy's limit of " +
                    FormatSize(*budget.limit) +
                    " (CUPY_GPU_MEMORY_LIMIT or set_limit). Its arrays hold " +
                    FormatSize(budget.used_bytes));
    error.live_bytes = budget.used_bytes;
    return error;
  }

  [[gnu::cold]] void* Retry(std::shared_ptr<const CupyRoute>& route, std::size_t bytes,
                            Result<void*> block) {
    if (internal::WasReset(route->device)) {
      // The routes die after the list is in order, since a stream's finalizer may let a thread in.
      const std::vector<std::shared_ptr<const CupyRoute>> before = recent_;
      std::erase_if(recent_, [&](const auto& other) { return other->device == route->device; });
      route = CurrentRoute();
      block = AllocateWithinLimit(*route, bytes);
    }
    if (block.code() == ErrorCode::kOutOfMemory) {
      // As CuPy's own pool does, since arrays may be waiting in reference cycles.
      nb::module_::import_("gc").attr("collect")();
      block = AllocateWithinLimit(*route, bytes);
    }
    if (block) return *block;
    if (CountsAsOutOfMemory(block.error())) RaiseOutOfMemory(bytes, block.error());
    return *block;
  }

  // The most recent route is the first.
  std::shared_ptr<const CupyRoute> CurrentRoute() {
    const nb::object device = only_device_.is_valid() ? only_device_ : get_device_();
    const nb::object cupy_stream = get_current_stream_(device);
    const int ordinal = device.is(zero_) ? 0 : nb::cast<int>(device);
    const auto known = std::ranges::find_if(recent_, [&](const auto& route) {
      return route->cupy_stream.is(cupy_stream) && route->ordinal == ordinal;
    });
    if (known != recent_.end()) [[likely]] {
      std::rotate(recent_.begin(), known, known + 1);
      return recent_.front();
    }
    // Not asked at installation, which would start the driver.
    if (nb::cast<int>(runtime_.attr("getDeviceCount")()) == 1) only_device_ = device;
    std::shared_ptr<const CupyRoute> route = NewRoute(cupy_stream, ordinal);
    recent_.insert(recent_.begin(), route);
    if (recent_.size() > kRecentRoutes) {
      // Its stream's finalizer may let another thread in, so it dies after the list is in order.
      const std::shared_ptr<const CupyRoute> oldest = std::move(recent_.back());
      recent_.pop_back();
    }
    return route;
  }

  std::shared_ptr<const CupyRoute> NewRoute(const nb::object& cupy_stream, int ordinal) {
    const auto device = nb::cast<Device>(open_device_(ordinal));
    auto* const handle =
        reinterpret_cast<NativeStream>(nb::cast<std::uintptr_t>(cupy_stream.attr("ptr")));
    std::optional<Stream> adopted;
    if (handle == nullptr || handle == kLegacyHandle ||
        (handle != kPerThreadHandle && nb::isinstance(cupy_stream, stream_type_))) {
      adopted = *device.AdoptStream(handle);
    }
    return std::make_shared<const CupyRoute>(CupyRoute{cupy_stream, ordinal, device,
                                                       &FrameworkPool::Of(device),
                                                       BudgetOf(ordinal), handle, adopted});
  }

  std::shared_ptr<CupyBudget> BudgetOf(int ordinal) {
    if (const auto known = budgets_.find(ordinal); known != budgets_.end()) return known->second;
    const auto address = nb::cast<std::uintptr_t>(limits_.attr("address")(ordinal));
    const auto* limit = reinterpret_cast<const std::size_t*>(address);
    return budgets_.try_emplace(ordinal, std::make_shared<CupyBudget>(CupyBudget{limit}))
        .first->second;
  }

  [[noreturn]] void RaiseOutOfMemory(std::size_t bytes, const Error& error) const {
    const nb::object exception = out_of_memory_error_(bytes, error.live_bytes);
    exception.attr("args") = nb::make_tuple(("Out of memory. usmm: " + error.message).c_str());
    PyErr_SetObject(out_of_memory_error_.ptr(), exception.ptr());
    throw nb::python_error();
  }

  const nb::object open_device_, limits_, runtime_, get_device_, get_current_stream_, stream_type_;
  const nb::object out_of_memory_error_;
  const nb::object zero_ = nb::int_(0);
  const CupyMemoryType memory_type_;
  nb::object only_device_;  // Set if the process has one device, which spares a call.
  std::vector<std::shared_ptr<const CupyRoute>> recent_;
  std::map<int, std::shared_ptr<CupyBudget>> budgets_;
};

}  // namespace

void BindCupyHook(nb::module_& module) {
  module.def("cupy_allocator", [](const nb::object& cuda, nb::callable open_device,
                                  nb::object limits) {
    const auto allocator =
        std::make_shared<CupyAllocator>(cuda, std::move(open_device), std::move(limits));
    return nb::cpp_function([allocator](std::size_t bytes) { return allocator->Allocate(bytes); });
  });
}

}  // namespace usmm::python
