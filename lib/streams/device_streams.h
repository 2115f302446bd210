// All the streams of one device: it opens them, and resolves bare handles and captures.
#ifndef USMM_LIB_STREAMS_DEVICE_STREAMS_H_
#define USMM_LIB_STREAMS_DEVICE_STREAMS_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "absl/hash/hash.h"
#include "lib/base/mutex.h"
#include "lib/base/process_flags.h"
#include "lib/base/range.h"
#include "lib/base/weak_list.h"
#include "lib/streams/capture_followers.h"
#include "lib/streams/capture_group.h"
#include "lib/streams/stream_state.h"
#include "lib/streams/stream_timeline.h"
#include "usmm/stream.h"

namespace usmm::internal {

// Equal for one device and context, with whatever options it was opened.
struct DeviceKey {
  const void* family = nullptr;
  std::string id;
  NativeContext context = nullptr;

  friend bool operator==(const DeviceKey&, const DeviceKey&) = default;
};

// Thread-safe. Its mutex is a leaf, and is not held across a driver call that can block.
// device_work.cc has the part that concerns the device as a whole.
class DeviceStreams : public std::enable_shared_from_this<DeviceStreams> {
 public:
  // The stream closes when the last copy of its handle goes.
  using Handle = std::shared_ptr<StreamState>;

  static std::shared_ptr<DeviceStreams> Make(std::shared_ptr<Backend> backend,
                                             std::string device_id, NativeContext context);
  DeviceStreams(std::shared_ptr<Backend> backend, std::string device_id, NativeContext context);
  ~DeviceStreams();

  // For a device in a context of the caller's, once the caller holds nothing of it. Other devices'
  // pools may still depend on its work, which then has until the deadline to finish. It never
  // throws.
  static void ReturnContext(std::shared_ptr<DeviceStreams> device, Clock::time_point deadline);

  Result<Handle> Create();
  Result<Handle> Adopt(NativeStream stream);
  Handle FromCallbacks(StreamCallbacks callbacks);
  Handle DefaultHandle() { return {shared_from_this(), default_.get()}; }
  StreamState& default_stream() const { return *default_; }
  StreamState& borrowed() const { return *borrowed_; }

  // `handle` is the stream's own, or with `is_borrowed`, one from Device::Borrow.
  Result<ResolvedStream> Resolve(StreamState& stream, NativeStream handle, bool is_borrowed);

  // For a hit on a bare handle: the key of its stream, or kNoStream if it has to be resolved.
  StreamKey KeyForHit(NativeStream handle) const {
    const std::optional<std::uint64_t> id = driver_streams_.IdIfUndiverted(handle);
    return id ? bare_keys_.Find(*id) : kNoStream;
  }
  // Makes the capture that the stream is in a part of `group`.
  Result<void> JoinCapture(StreamState& stream, NativeStream handle, bool is_borrowed,
                           const std::shared_ptr<CaptureGroup>& group, bool group_has_blocks);

  Point WholeDevice() const { return Now(whole_device_); }
  // Appends the points that cover all work queued so far, known to usmm or not. If the calling
  // thread is freeing a block from inside a stream's work, that is the caller and is left out. If
  // the same work allocated the block, so may be work that is older than the block and has not
  // started.
  Result<void> MarkAllWork(Address freed, Points& points);
  // The same for every device.
  Result<void> MarkAllWorkEverywhere(Address freed, Points& points);
  // Tells of a block that is usable anywhere. It never throws.
  void NotePlainBlock(Address block) {
    if (has_freed_inside_work_ || CurrentWork() != 0) NoteTemporary(block);
  }
  // The device whose work the calling thread is running, or null.
  static std::shared_ptr<DeviceStreams> Runner();

  // Waits for the whole device, unless that would break a capture.
  Result<void> Synchronize();
  // Whether the streams that usmm knows have been seen idle, by the deadline.
  Result<bool> AwaitKnownWork(Clock::time_point deadline);
  // Whether freeing plain memory of this kind, for which the driver waits for the device, would
  // return at once and break no known capture. Gives the work until the deadline to finish.
  Result<bool> AwaitIdle(Kind kind, Clock::time_point deadline);

  // Whether a pool of some device of the family has a lane or a block of a bare handle other than
  // `stream`, which may be null. Such a handle may have begun a capture that usmm has not seen.
  bool KnowsBareHandlesBesides(const StreamState* stream) const;
  // Whether a wait for this device leaves no other that freeing memory of this kind would wait for.
  bool IsAloneFor(Kind kind) const;

  Backend& backend() const { return *backend_; }
  const std::shared_ptr<Backend>& shared_backend() const { return backend_; }
  const std::string& device_id() const { return key_.id; }
  bool IsSameDevice(const DeviceStreams& other) const {
    return this == &other || key_ == other.key_;
  }
  // Whether a call about `caller`, which may be null, may work on this device too. A context of the
  // program's own is known to exist only while the call holds something of it.
  bool IsOpenTo(const DeviceStreams* caller) const {
    return !backend_->borrows_context() || (caller != nullptr && IsSameDevice(*caller));
  }
  // Whether the backend takes new work: not after a fork or a reset, nor while the process exits.
  bool IsUsable() const { return !returned_ && !IsGone(*backend_) && !backend_->WasReset(); }
  Result<void> CheckDriver() const;

 private:
  using Shared = std::shared_ptr<StreamState>;
  using Devices = WeakList<DeviceStreams>::Held;

  enum class KeyType : std::uint8_t { kStreamId, kHandle, kThread, kDefault, kInsideWork };
  using BareKey = std::tuple<KeyType, std::uint64_t, std::uint64_t>;  // With the subcontext last.

  struct Capture {
    std::shared_ptr<GraphLifetime> graph;               // Of this capture's own graph.
    std::shared_ptr<CaptureGroup> group;                // Its own, until it joins a graph pool's.
    std::unordered_map<std::uint64_t, Shared> streams;  // By the serial of the real stream.
    bool followed = false;
    bool joined = false;
    bool inherits_blocks = false;  // It may free blocks of the graph pool's other captures.
  };

  static WeakList<DeviceStreams>& All();
  // Those that can be called and have this key, or with `whole_family`, its family.
  static Devices Matching(const DeviceKey& key, bool whole_family);
  static Result<bool> AnyCapturing(const DeviceKey& key, bool whole_family);
  static std::uint64_t ThreadSerial();

  Shared NewLazyStream(StreamState::Type type, std::unique_ptr<Fences> fences, NativeStream native,
                       NativeStream fenced);
  Handle Open(Shared stream, bool destroy_on_close);
  void Close(StreamState& stream, bool destroy);
  // Any of them may close at any moment.
  std::vector<Shared> OpenStreams();

  Result<void> CheckOwnership(NativeStream stream);
  Result<Shared> FindBare(NativeStream handle);
  Shared FindBare(const BareKey& key);
  Shared AddBare(const BareKey& key, StreamState::Type type, std::unique_ptr<Fences> fences);
  // As Resolve, but for a capturing stream it gives the real one, and sets `capture` to its ID.
  Result<ResolvedStream> ResolveReal(StreamState& stream, NativeStream handle, bool is_borrowed,
                                     std::optional<std::uint64_t>& capture);
  // device_captures.cc has these two. The entry stays while the capture is in progress.
  Result<Capture*> FindCapture(std::uint64_t id, const ResolvedStream& real);
  Result<Shared> FindCaptureStream(std::uint64_t id, const ResolvedStream& real);
  // Forgets bare streams and captures that nothing depends on.
  void Sweep() USMM_REQUIRES(mutex_);

  bool waits_break_all_captures() const;
  Result<bool> AnyOwnCapturing();
  std::uint64_t CurrentWork() const {
    return device_fences_ != nullptr ? device_fences_->CurrentWork() : 0;
  }
  void NoteTemporary(Address block);
  Result<void> MarkDriverWork(Address freed, Points& points);
  void MarkUnscheduledWork(Points& points);
  void MarkKnownWork(Points& points);

  const std::shared_ptr<Backend> backend_;
  Streams& driver_streams_;
  Captures* const captures_;
  DeviceFences* const device_fences_;
  const DeviceKey key_;
  const std::shared_ptr<DeviceTimeline> whole_device_;
  const Shared default_;
  const Shared borrowed_;
  CaptureFollowers followers_;
  // Work also allocates from other devices' pools. This spares all other threads the search for it.
  static inline constinit thread_local bool has_freed_inside_work_ = false;
  std::atomic<bool> returned_ = false;  // By ReturnContext.

  Mutex mutex_;
  std::unordered_map<const StreamState*, Shared> open_ USMM_GUARDED_BY(mutex_);
  std::unordered_map<BareKey, Shared, absl::Hash<BareKey>> bare_ USMM_GUARDED_BY(mutex_);
  std::unordered_map<std::uint64_t, Capture> captures_by_id_ USMM_GUARDED_BY(mutex_);
  BareKeyCache bare_keys_;  // Written under mutex_.
  std::size_t sweep_at_ USMM_GUARDED_BY(mutex_) = 0;
  // Of streams made of callbacks, which a fence over the device does not cover.
  std::vector<std::shared_ptr<Timeline>> unscheduled_ USMM_GUARDED_BY(mutex_);
  static inline constinit Relaxed<bool> any_unscheduled_ = false;  // On any device.
};

}  // namespace usmm::internal

#endif  // USMM_LIB_STREAMS_DEVICE_STREAMS_H_
