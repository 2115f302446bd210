// Streams: the order in which blocks are used, and so the order in which they may be reused.
//
//   usmm::Stream stream = device.CreateStream().value();
//   void* block = pool.AllocateAsync(bytes, stream).value();
//   MyKernel<<<grid, threads, 0, static_cast<cudaStream_t>(stream.native())>>>(block);
//   usmm::FreeAsync(block, stream).value();
//
// docs/streams.md states what is guaranteed.
#ifndef USMM_STREAM_H_
#define USMM_STREAM_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

#include "usmm/export.h"
#include "usmm/result.h"
#include "usmm/types.h"

namespace usmm {

namespace internal {
struct Access;
class StreamState;
}  // namespace internal

// Describes a stream that a runtime schedules itself. usmm may call these from any thread with its
// own locks held, so they must not block, throw or call usmm. No call follows the release of the
// last fence of a destroyed Stream.
struct StreamCallbacks {
  // Returns a fence that stands for all work submitted to the stream so far.
  std::function<std::uint64_t()> record;
  // Whether the work before the fence has finished.
  std::function<bool(std::uint64_t fence)> is_done;
  // Optional. Tells that the fence will not be asked about again.
  std::function<void(std::uint64_t fence)> release;
};

// A handle: copies name the same stream, and any thread may use them. Destroying the last one
// returns at once; queued work still runs, and the stream's blocks stay valid.
class USMM_API Stream {
 public:
  // There is no empty Stream, so a move is a copy.
  Stream(const Stream&) = default;
  Stream& operator=(const Stream&) = default;
  ~Stream() = default;

  // The vendor's handle. Null for the default stream and for one made of callbacks.
  NativeStream native() const;

  // Waits for the work queued so far, then applies the release thresholds of the device's pools.
  Result<void> Synchronize() const;

  // Makes later work on this stream wait for the work queued on `other` so far. Does not block.
  Result<void> WaitFor(const Stream& other) const;

  // Runs `work` on a host thread, in this stream's order. This is how the CPU device runs kernels.
  // `work` must not throw, and on a GPU it must call neither usmm nor the driver.
  Result<void> Enqueue(std::function<void()> work) const;

  friend bool operator==(const Stream& a, const Stream& b) { return a.state_ == b.state_; }
  friend bool operator!=(const Stream& a, const Stream& b) { return !(a == b); }

 private:
  friend struct internal::Access;
  friend class StreamRef;
  explicit Stream(std::shared_ptr<internal::StreamState> state) : state_(std::move(state)) {}

  std::shared_ptr<internal::StreamState> state_;
};

// The stream argument of a call: a Stream, or a bare handle from Device::Borrow. Like a
// string_view, it owns nothing.
class StreamRef {
 public:
  StreamRef(const Stream& stream) : state_(stream.state_.get()) {}

 private:
  friend struct internal::Access;
  StreamRef(internal::StreamState* state, NativeStream bare) : state_(state), bare_(bare) {}

  internal::StreamState* state_;
  NativeStream bare_ = nullptr;
};

}  // namespace usmm

#endif  // USMM_STREAM_H_
