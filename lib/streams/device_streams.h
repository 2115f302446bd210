// All the streams of one device: it opens them, resolves bare handles and captures, and as a
// Timeline stands for the work of the whole device.
#ifndef USMM_LIB_STREAMS_DEVICE_STREAMS_H_
#define USMM_LIB_STREAMS_DEVICE_STREAMS_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "lib/base/mutex.h"
#include "lib/base/weak_list.h"
#include "lib/streams/fences.h"
#include "lib/streams/stream_state.h"
#include "usmm/stream.h"

namespace usmm::internal {

// Thread-safe. Its mutex is a leaf, and is not held across a driver call that can block.
class DeviceStreams final : public Timeline, public std::enable_shared_from_this<DeviceStreams> {
 public:
  // The stream closes when the last copy of its handle goes.
  using Handle = std::shared_ptr<StreamState>;

  static std::shared_ptr<DeviceStreams> Make(std::shared_ptr<Backend> backend,
                                             std::string device_id, NativeContext context);
  DeviceStreams(std::shared_ptr<Backend> backend, std::string device_id, NativeContext context);
  ~DeviceStreams() override;

  Result<Handle> Create();
  Result<Handle> Adopt(NativeStream stream);
  Handle FromCallbacks(StreamCallbacks callbacks);
  Handle DefaultHandle() { return {shared_from_this(), default_.get()}; }
  StreamState& default_stream() const { return *default_; }
  StreamState& borrowed() const { return *borrowed_; }

  // `handle` is the stream's own, or the one that came with a kBorrowed stream.
  Result<ResolvedStream> Resolve(StreamState& stream, NativeStream handle);

  Point WholeDevice() { return Now(shared_from_this()); }
  // Appends the points that cover all work queued so far, known to usmm or not.
  void MarkAllWork(Points& points);
  // The same for every device.
  void MarkAllWorkEverywhere(Points& points);
  // Waits for the whole device.
  Result<void> Synchronize();
  // The same, unless a capture is known, which that would break.
  void Force() override;
  Points KnownWork() override;
  // Whether a call that waits for the whole device would, as far as usmm knows, return at once and
  // break nothing. Gives the known work until the deadline to finish.
  bool AwaitQuiet(Clock::time_point deadline);

  Backend& backend() const { return *backend_; }
  const std::shared_ptr<Backend>& shared_backend() const { return backend_; }
  const std::string& device_id() const { return device_id_; }
  // Also true for the same device and context, opened with other options.
  bool IsSameDevice(const DeviceStreams& other) const;
  // An error if the backend must not be called any more.
  Result<void> CheckDriver() const;

 private:
  using Shared = std::shared_ptr<StreamState>;
  enum class KeyType : std::uint8_t { kStreamId, kHandle, kThread };

  struct Capture {
    std::shared_ptr<std::atomic<bool>> released;
    absl::flat_hash_map<std::uint64_t, Shared> streams;  // By the serial of the real stream.
    std::uint64_t number = 0;                            // For StreamState::capture.
  };

  Shared NewLazyStream(StreamState::Type type, std::unique_ptr<Fences> fences, NativeStream native);
  Handle Open(Shared stream, bool destroy_on_close);
  void Close(StreamState& stream, bool destroy);
  // Any of them may close at any moment.
  std::vector<Shared> OpenStreams();

  Result<void> CheckOwnership(NativeStream stream);
  Result<Shared> FindBare(NativeStream handle);
  Result<Shared> FindCapture(std::uint64_t id, const ResolvedStream& real);
  void NoteBareCapture(NativeStream handle, bool capturing);
  bool AnyCapturing();
  bool AnyOwnCapturing();
  void ListOwnWork(Points& points);
  void MarkUnscheduledWork(Points& points);
  // This and every other for which IsSameDevice holds. A wait for the device concerns them all.
  WeakList<DeviceStreams>::Held Twins() const;
  // Forgets bare streams and captures that nothing depends on. Needs mutex_.
  void Sweep();

  const std::shared_ptr<Backend> backend_;
  Captures* const captures_;
  const std::string device_id_;
  NativeContext context_;
  const Shared default_;
  const Shared borrowed_;

  Mutex mutex_;
  absl::flat_hash_map<const StreamState*, Shared> open_;
  absl::flat_hash_map<std::pair<KeyType, std::uint64_t>, Shared> bare_;
  absl::flat_hash_map<std::uint64_t, Capture> captures_by_id_;
  std::size_t sweep_at_ = 0;
  // Bare handles that were capturing when last seen, and until when that is taken to hold.
  absl::flat_hash_map<NativeStream, Clock::time_point> bare_captures_;
  Relaxed<bool> any_bare_capture_ = false;
  // Of streams made of callbacks, which a wait for the device does not cover.
  std::vector<std::shared_ptr<Timeline>> unscheduled_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_STREAMS_DEVICE_STREAMS_H_
