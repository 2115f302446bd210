// Streams and fences on AMD's runtime.
//
// There an event keeps a pointer to the stream that it was recorded on. A query or a wait reads
// that stream even after it is destroyed, and fails or invalidates the capture if it is capturing
// by then. So a fence is recorded on a relay: a private stream that first waits for the real one,
// is never captured, and outlives the fence. Each stream with unfinished fences has a relay of its
// own, so that they wait for no other stream's work.
#ifndef USMM_BACKENDS_HIP_ROCM_STREAMS_H_
#define USMM_BACKENDS_HIP_ROCM_STREAMS_H_

#include <atomic>
#include <map>
#include <memory>
#include <mutex>

#include "backends/common/streams.h"
#include "backends/hip/api.h"
#include "backends/hip/context.h"

namespace usmm::internal::hip {

// Thread-safe.
class RocmStreams final : public GpuStreams<Api> {
 public:
  RocmStreams(Gpu<Api>& gpu, GpuCaptures<Api>& captures) : GpuStreams(gpu, captures), gpu_(gpu) {}
  ~RocmStreams() override;

  Result<NativeStream> Create() override;
  void Destroy(NativeStream stream) override;
  Result<void> SynchronizeAll() override;
  Result<void> RecordFence(NativeFence fence, NativeStream stream) override;

 private:
  struct Relay {
    hipStream_t stream = nullptr;
    hipEvent_t handover = nullptr;  // Recorded on the real stream, and waited for at once.
    std::mutex mutex;               // Held from that record to the fence's.
    std::atomic<int> users = 0;     // Raised only under mutex_.
  };
  // By the handle of the stream that each serves, or the thread for a per-thread handle.
  using Relays = std::map<const void*, std::unique_ptr<Relay>>;

  // The stream's relay, with one more user. These three run inside the context.
  Result<Relay*> Acquire(NativeStream stream);
  Relays::iterator FindIdleRelay();
  Result<bool> IsCapturing(hipStream_t stream) const;

  Gpu<Api>& gpu_;
  std::mutex mutex_;  // Guards the two below.
  Relays relays_;
  const void* last_examined_ = nullptr;
};

}  // namespace usmm::internal::hip

#endif  // USMM_BACKENDS_HIP_ROCM_STREAMS_H_
