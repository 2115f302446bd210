// What usmm knows of one stream.
#ifndef USMM_LIB_STREAMS_STREAM_STATE_H_
#define USMM_LIB_STREAMS_STREAM_STATE_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"
#include "lib/base/relaxed.h"
#include "lib/streams/stream_key.h"
#include "lib/streams/stream_timeline.h"

namespace usmm::internal {

class DeviceStreams;

class StreamState : public std::enable_shared_from_this<StreamState> {
 public:
  enum class Type : std::uint8_t {
    kNative,     // Created, adopted or the default stream.
    kCallbacks,  // Run by the caller's scheduler.
    kBorrowed,   // Stands in a StreamRef for a bare handle, which each call resolves anew.
    kBare,       // A bare handle's stream, told from others by its ID.
    kAnonymous,  // Whichever streams a bare handle has meant, where the driver has no IDs.
    kCapture,    // One stream's part in a capture, or in all those of a graph pool.
  };

  StreamState(Type stream_type, DeviceStreams& streams, std::shared_ptr<Timeline> stream_timeline,
              NativeStream stream = nullptr, Captures* capture_queries = nullptr);
  ~StreamState() { ReleaseStreamKey(key); }

  // Whether its work may not go where it usually does, so that a call has to resolve it.
  bool MayBeDiverted() const { return captures != nullptr && captures->MayBeDiverted(native); }
  // For a stream that is not diverted: whether a driver call on it breaks no capture. One on the
  // default stream breaks that of any stream that synchronises with it.
  bool TakesDriverCalls() const {
    return native != nullptr || captures == nullptr || !captures->MayBeCapturing(native);
  }
  // Runs `action` if this is an open Stream that may be capturing. The caller need not hold it: its
  // owner cannot close it, and so destroy the native one, until the action is over.
  void IfCapturing(absl::FunctionRef<void()> action) const;
  // Whether later work on this stream runs after all earlier work, so that it may reuse its frees.
  bool in_order() const { return type != Type::kAnonymous; }
  // Whether its handle may be dead without usmm having been told.
  bool is_bare() const { return type == Type::kBare || type == Type::kAnonymous; }

  // The end of its work so far, for a call that was made on another stream.
  Point WorkSoFar() const { return Now(stand_in != nullptr ? stand_in : timeline); }

  // For kNative and kCallbacks.
  LazyTimeline& lazy_timeline() const { return static_cast<LazyTimeline&>(*timeline); }

  // An error unless the driver can be given work for it.
  Result<void> CheckTakesWork() const;

  Captures* const captures;
  void* const native;
  // The backend whose reset a request on this stream notices with no further question, if any.
  const Backend* const watched;
  const Type type;
  const std::uint64_t serial;  // Never 0, and never repeats.
  const StreamKey key;
  DeviceStreams& device;  // Valid while a caller holds the stream.
  const std::shared_ptr<Timeline> timeline;

  // For a green context's default stream, which a call from elsewhere can neither name nor fence:
  // the device's timeline. Else null.
  std::shared_ptr<Timeline> stand_in;
  // For kCapture, a number that all streams of the capture, or of its graph pool, share. Else 0.
  std::uint64_t capture = 0;

  Relaxed<bool> used = false;  // Some memory may depend on the timeline.
  Relaxed<bool> closed = false;
};

inline StreamKey KeyOf(const StreamState* stream) {
  return stream != nullptr ? stream->key : kNoStream;
}

// The stream that a call's work goes to: a bare handle is identified, and a capture is a stream of
// its own. Valid during that call.
struct ResolvedStream {
  StreamState* state = nullptr;
  NativeStream handle = nullptr;
  // The stream is in no usable capture, yet a driver call on it could break one.
  bool off_limits = false;
  std::shared_ptr<StreamState> keep_alive;
  StreamState* named = nullptr;  // The Stream that the caller passed. Null for a bare handle.

  // Whether the driver can be given work for it that runs now, not in a graph.
  bool takes_work_now() const {
    return !off_limits && state->type != StreamState::Type::kCapture &&
           state->type != StreamState::Type::kCallbacks;
  }
  // The end of the stream's work so far. With a bare handle, this records a fence.
  Result<Point> Mark() const;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_STREAMS_STREAM_STATE_H_
