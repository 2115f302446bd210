// What a device's pools, streams and blocks share, and keep alive after the Device has gone.
#ifndef USMM_LIB_FRONT_DEVICE_STATE_H_
#define USMM_LIB_FRONT_DEVICE_STATE_H_

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "lib/base/mutex.h"
#include "lib/base/settings.h"
#include "lib/streams/device_streams.h"
#include "usmm/device.h"

namespace usmm::internal {

class DeviceState : public std::enable_shared_from_this<DeviceState> {
 public:
  // Asks the backend for its limits, and lowers them by the options and the settings.
  static Result<std::shared_ptr<DeviceState>> Create(std::unique_ptr<Backend> backend,
                                                     const DeviceOptions& options,
                                                     const Settings& settings);

  DeviceState(DeviceInfo info, PerKind<std::size_t> capacity, Settings settings,
              std::shared_ptr<DeviceStreams> streams);
  // The caller holds nothing of the device any more, and so gets its context back.
  ~DeviceState();

  const DeviceInfo& info() const { return info_; }
  // The most that one pool can hold. Lowering MaxAllocSize does not change it.
  std::size_t capacity(Kind kind) const { return capacity_[kind]; }
  const Settings& settings() const { return settings_; }
  DeviceStreams& streams() const { return *streams_; }
  Backend& backend() const { return streams_->backend(); }

  // A Stream for the caller, which keeps this alive.
  Stream Wrap(DeviceStreams::Handle stream);

  // Appends the points that cover all work that could be using memory of this kind. `freed` is as
  // in DeviceStreams, or 0.
  Result<void> MarkAllWork(Kind kind, Address freed, Points& points);

  // Whether the caller may destroy the context as soon as the last block is freed.
  bool context_may_end() const { return context_may_end_; }
  void OnLastHandleGone() { context_may_end_ = backend().borrows_context(); }
  // For the waits before then. Once one has run out, other pools count their limits from its start,
  // since they wait for the same work, and the device makes no wait of its own.
  Clock::time_point ClosingWaitStart() const { return std::min(Clock::now(), stuck_since_.load()); }
  void OnClosingWaitRanOut(Clock::time_point start) { stuck_since_ = start; }

  // Held while peers change and while a new pool takes them on, so that no pool is missed.
  Mutex& peer_change_mutex() { return peer_change_mutex_; }
  std::vector<std::shared_ptr<DeviceStreams>> peers();
  bool HasPeer(const DeviceStreams& device);
  void SetPeer(DeviceStreams& peer, bool allowed);

 private:
  const DeviceInfo info_;
  const PerKind<std::size_t> capacity_;
  const Settings settings_;
  std::shared_ptr<DeviceStreams> streams_;

  Mutex peer_change_mutex_;
  Mutex peers_mutex_;  // A leaf.
  std::vector<std::shared_ptr<DeviceStreams>> peers_;
  Relaxed<bool> any_peers_ = false;
  std::atomic<bool> context_may_end_ = false;
  std::atomic<Clock::time_point> stuck_since_ = Clock::time_point::max();
};

// What a Device handle holds. The default pools close with it.
struct OpenDevice {
  OpenDevice(std::shared_ptr<DeviceState> device, const DeviceOptions& opened_with,
             const Stream& stream)
      : state(std::move(device)), options(opened_with), default_stream(stream) {}
  ~OpenDevice();

  std::shared_ptr<DeviceState> state;
  DeviceOptions options;
  Stream default_stream;
  PerKind<std::optional<Pool>> pools;
};

// DeviceOptions::host_memory_size, or the system's figure.
std::size_t HostMemorySize(const DeviceOptions& options);
// The limits and abilities that a device opened in this way would report.
Result<DeviceInfo> DescribeDevice(Backend& backend, const DeviceOptions& options,
                                  const Settings& settings);

}  // namespace usmm::internal

#endif  // USMM_LIB_FRONT_DEVICE_STATE_H_
