// The two makers of fences behind a stream's timeline: a driver, or a runtime's callbacks.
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
  // Whether a fence recorded now might end up in a graph, where it proves nothing.
  virtual bool MayBeCapturing(NativeStream /*stream*/) { return false; }
  // A new fence at the end of the stream's work, or `reused` moved there.
  virtual Result<Fence> Record(NativeStream stream, std::optional<Fence> reused) = 0;
  virtual Result<bool> IsDone(Fence fence) = 0;
  virtual void Release(Fence fence) = 0;
  virtual bool OrderBefore(Fence /*fence*/, Backend& /*backend*/, NativeStream /*stream*/) {
    return false;
  }
};

std::unique_ptr<Fences> DriverFences(Backend& backend);
std::unique_ptr<Fences> CallbackFences(StreamCallbacks callbacks);

}  // namespace usmm::internal

#endif  // USMM_LIB_STREAMS_FENCES_H_
