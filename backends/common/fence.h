// What a NativeFence is on CUDA and HIP. Usually it is the driver's event itself. But making an
// event would create a context that does not exist yet, so a fence made then is a box, which gets
// its event when it is first recorded. Until then it has finished.
#ifndef USMM_BACKENDS_COMMON_FENCE_H_
#define USMM_BACKENDS_COMMON_FENCE_H_

#include <atomic>
#include <bit>
#include <cstdint>

#include "backends/common/gpu.h"

namespace usmm::internal {

template <typename Api>
class GpuFence {
 public:
  using Event = typename Api::Event;

  static Result<NativeFence> Create(Gpu<Api>& gpu) {
    if (gpu.context.IsAbsent()) {
      return std::bit_cast<NativeFence>(std::bit_cast<std::uintptr_t>(new Box(nullptr)) | kBoxed);
    }
    USMM_ASSIGN(const Event event, CreateEvent(gpu));
    return event;
  }

  static void Destroy(Gpu<Api>& gpu, NativeFence fence) {
    if (const Event event = EventOf(fence)) {
      gpu.GiveBack(Resource::kEvent, gpu.api.event_destroy, event);
    }
    delete BoxOf(fence);
  }

  // Null if the fence has never needed one.
  static Event EventOf(NativeFence fence) {
    const Box* box = BoxOf(fence);
    return box != nullptr ? box->load() : static_cast<Event>(fence);
  }

  // One thread at a time may record a fence.
  static Result<Event> EventToRecord(Gpu<Api>& gpu, NativeFence fence) {
    if (const Event event = EventOf(fence)) return event;
    USMM_ASSIGN(const Event created, CreateEvent(gpu));
    BoxOf(fence)->store(created);
    return created;
  }

 private:
  using Box = std::atomic<Event>;

  static constexpr std::uintptr_t kBoxed = 1;  // Events are pointers to aligned objects.

  static Box* BoxOf(NativeFence fence) {
    const auto bits = std::bit_cast<std::uintptr_t>(fence);
    return (bits & kBoxed) != 0 ? std::bit_cast<Box*>(bits & ~kBoxed) : nullptr;
  }

  static Result<Event> CreateEvent(Gpu<Api>& gpu) {
    Event event = nullptr;
    USMM_TRY(gpu.Call(gpu.api.event_create, &event, Api::kDisableTiming));
    return event;
  }
};

}  // namespace usmm::internal

#endif  // USMM_BACKENDS_COMMON_FENCE_H_
