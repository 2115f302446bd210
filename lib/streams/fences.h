// The makers of fences behind a timeline: a driver, or a runtime's callbacks.
#ifndef USMM_LIB_STREAMS_FENCES_H_
#define USMM_LIB_STREAMS_FENCES_H_

#include <cstdint>
#include <memory>
#include <optional>

#include "lib/streams/timeline.h"
#include "usmm/backend.h"
#include "usmm/stream.h"

namespace usmm::internal {

// Not thread-safe.
class Fences : public Interface {
 public:
  using Fence = std::uint64_t;

  virtual Timeline::Source source() const = 0;
  // Whether a fence recorded now would end up in a graph, where it proves nothing.
  virtual Result<bool> WouldBeCaptured(NativeStream /*stream*/) { return false; }
  // As Timeline::CoversCaller. Any thread may ask.
  virtual bool CoversCaller() const { return false; }
  // False while no further fence can be had until an earlier one finishes.
  virtual bool CanRecord() { return true; }
  // A new fence at the end of the stream's work, or `reused` moved there.
  virtual Result<Fence> Record(NativeStream stream, std::optional<Fence> reused) = 0;
  virtual Result<bool> IsDone(Fence fence) = 0;
  // Allocates nothing.
  virtual void Release(Fence fence) = 0;
  virtual bool OrderBefore(Fence /*fence*/, Backend& /*backend*/, NativeStream /*stream*/) {
    return false;
  }
  // Tells that the device has just been idle.
  virtual void OnDeviceIdle() {}
};

std::unique_ptr<Fences> StreamFences(Backend& backend);
// For a backend that has DeviceFences. They ignore the stream that they are given.
std::unique_ptr<Fences> WholeDeviceFences(Backend& backend);
// The same, for the work that the calling thread runs.
std::unique_ptr<Fences> InsideWorkFences(Backend& backend, DeviceFences::Scope scope);
std::unique_ptr<Fences> CallbackFences(StreamCallbacks callbacks);

// As Captures::MayBeCapturing, but a driver that fails gives its error. `captures` may be null.
Result<bool> IsCapturing(Captures* captures, NativeStream stream);

// Makes the later work of `waiter` wait for that of `signaller` so far, in a capture too.
Result<void> OrderStreams(Backend& signaller_backend, NativeStream signaller,
                          Backend& waiter_backend, NativeStream waiter);

}  // namespace usmm::internal

#endif  // USMM_LIB_STREAMS_FENCES_H_
