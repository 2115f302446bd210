// CuPy's interface for C allocators tells no stream and cannot fail, so this one is a Python
// callable, though a native one: a request runs no bytecode. The GIL guards all state here.
//
// A free names no stream either, and comes whenever an array dies. So each block holds a reference
// to the cupy.cuda.Stream that allocated it, which keeps CuPy from destroying the handle.
#include "python/src/cupy_hook.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "python/src/refusal.h"
#include "usmm/usmm.h"

namespace usmm::python {
namespace {

namespace nb = nanobind;

constexpr std::uintptr_t kPerThreadHandle = 2;
// How many streams stay adopted, and so alive, after their last array has gone.
constexpr std::size_t kRecentLanes = 16;

// How requests on one CuPy stream reach usmm.
struct Lane {
  nb::object cupy_stream;  // Declared first, so that it outlives `adopted`.
  int ordinal;
  Device device;
  NativeStream handle;
  // Empty where the reference does not keep the handle valid: for an ExternalStream, and for the
  // per-thread stream.
  std::optional<Stream> adopted;

  StreamRef stream() const { return adopted ? *adopted : device.Borrow(handle); }
};

// The owner of a cupy.cuda.UnownedMemory.
class CupyBlock {
 public:
  CupyBlock(void* address, std::shared_ptr<const Lane> lane)
      : address_(address), lane_(std::move(lane)) {}
  CupyBlock(CupyBlock&& other) noexcept
      : address_(other.address_), lane_(std::move(other.lane_)), thread_(other.thread_) {}
  ~CupyBlock() {
    if (lane_ == nullptr) return;
    const Result<void> freed = Release();
    if (freed || freed.code() == ErrorCode::kDriverGone) return;
    const nb::error_scope keep_pending_exception;
    PyErr_Format(PyExc_RuntimeError, "usmm: %s", freed.error().message.c_str());
    PyErr_WriteUnraisable(nullptr);
  }

 private:
  Result<void> Release() const {
    const bool same_stream = reinterpret_cast<std::uintptr_t>(lane_->handle) == kPerThreadHandle &&
                             thread_ == ThisThread();
    if (lane_->adopted || same_stream) return FreeAsync(address_, lane_->stream());
    // This may wait for the device, and so for a host callback that needs the GIL.
    const nb::gil_scoped_release unlocked;
    return Free(address_);
  }

  // Unlike a std::thread::id, it is not reused by a later thread.
  static std::uint64_t ThisThread() {
    static std::uint64_t threads = 0;
    thread_local const std::uint64_t number = ++threads;
    return number;
  }

  void* address_;
  std::shared_ptr<const Lane> lane_;
  std::uint64_t thread_ = lane_->adopted ? 0 : ThisThread();
};

class CupyAllocator {
 public:
  CupyAllocator(const nb::object& cuda, nb::callable open_device)
      : open_device_(std::move(open_device)),
        get_device_(cuda.attr("runtime").attr("getDevice")),
        get_current_stream_(cuda.attr("get_current_stream")),
        stream_type_(cuda.attr("Stream")),
        unowned_memory_(cuda.attr("UnownedMemory")),
        memory_pointer_(cuda.attr("MemoryPointer")),
        out_of_memory_error_(cuda.attr("memory").attr("OutOfMemoryError")) {}

  nb::object Allocate(std::size_t bytes) {
    const nb::object ordinal = get_device_();
    if (bytes == 0) return memory_pointer_(unowned_memory_(0, 0, nb::none(), ordinal), 0);
    std::shared_ptr<const Lane> lane =
        FindLane(get_current_stream_(ordinal), nb::cast<int>(ordinal));
    const Pool& pool = lane->device.pool(Kind::kDevice);
    Result<void*> block = pool.AllocateAsync(bytes, lane->stream());
    if (block.code() == ErrorCode::kOutOfMemory) [[unlikely]] {
      // As CuPy's own pool does, since arrays may be waiting in reference cycles.
      nb::module_::import_("gc").attr("collect")();
      block = pool.AllocateAsync(bytes, lane->stream());
    }
    if (CountsAsOutOfMemory(block.error())) RaiseOutOfMemory(bytes, block.error());
    const nb::object owner = nb::cast(CupyBlock(*block, std::move(lane)));
    const auto address = reinterpret_cast<std::uintptr_t>(*block);
    return memory_pointer_(unowned_memory_(address, bytes, owner, ordinal), 0);
  }

 private:
  // The most recent lane is the first.
  std::shared_ptr<const Lane> FindLane(const nb::object& cupy_stream, int ordinal) {
    const auto known = std::ranges::find_if(recent_, [&](const auto& lane) {
      return lane->cupy_stream.is(cupy_stream) && lane->ordinal == ordinal;
    });
    if (known != recent_.end()) [[likely]] {
      std::rotate(recent_.begin(), known, known + 1);
      return recent_.front();
    }
    std::shared_ptr<const Lane> lane = NewLane(cupy_stream, ordinal);
    recent_.insert(recent_.begin(), lane);
    if (recent_.size() > kRecentLanes) {
      // Its stream's finalizer may let another thread in, so it dies after the list is in order.
      const std::shared_ptr<const Lane> oldest = std::move(recent_.back());
      recent_.pop_back();
    }
    return lane;
  }

  std::shared_ptr<const Lane> NewLane(const nb::object& cupy_stream, int ordinal) const {
    const auto device = nb::cast<Device>(open_device_(ordinal));
    const auto value = nb::cast<std::uintptr_t>(cupy_stream.attr("ptr"));
    auto* const handle = reinterpret_cast<NativeStream>(value);
    std::optional<Stream> adopted;
    if (value < kPerThreadHandle ||
        (value > kPerThreadHandle && nb::isinstance(cupy_stream, stream_type_))) {
      adopted = *device.AdoptStream(handle);
    }
    return std::make_shared<const Lane>(Lane{cupy_stream, ordinal, device, handle, adopted});
  }

  [[noreturn]] void RaiseOutOfMemory(std::size_t bytes, const Error& error) const {
    const nb::object exception = out_of_memory_error_(bytes, error.live_bytes);
    exception.attr("args") = nb::make_tuple(("Out of memory. usmm: " + error.message).c_str());
    PyErr_SetObject(out_of_memory_error_.ptr(), exception.ptr());
    throw nb::python_error();
  }

  nb::object open_device_, get_device_, get_current_stream_, stream_type_;
  nb::object unowned_memory_, memory_pointer_, out_of_memory_error_;
  std::vector<std::shared_ptr<const Lane>> recent_;
};

}  // namespace

void BindCupyHook(nb::module_& module) {
  nb::class_<CupyBlock>(module, "_CupyBlock");  // NOLINT(bugprone-unused-raii): it registers.
  nb::class_<CupyAllocator>(module, "CupyAllocator")
      .def(nb::init<const nb::object&, nb::callable>())
      .def("allocate", &CupyAllocator::Allocate);
}

}  // namespace usmm::python
