// A pool behind its handles: the general path of every request, whatever the strategy.
#ifndef USMM_LIB_FRONT_POOL_STATE_H_
#define USMM_LIB_FRONT_POOL_STATE_H_

#include <atomic>
#include <chrono>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>

#include "lib/arena/arena.h"
#include "lib/base/detours.h"
#include "lib/diagnostics/leak_list.h"
#include "lib/front/device_state.h"
#include "lib/front/validation.h"
#include "lib/trace/recorder.h"
#include "usmm/pool.h"

namespace usmm::internal {

// Thread-safe.
class PoolState : public std::enable_shared_from_this<PoolState> {
 public:
  // `options` has every choice made. `quick` allows the shortcuts, which no observer hears of.
  static Pool Open(std::shared_ptr<DeviceState> device, Kind kind, const PoolOptions& options,
                   std::unique_ptr<Allocator> allocator, bool quick);

  PoolState(std::shared_ptr<DeviceState> device, Kind kind, const PoolOptions& options,
            std::unique_ptr<Allocator> allocator, bool quick);

  // Whether a request is valid, has the default alignment, and may take a shortcut.
  bool IsQuick(std::size_t bytes, std::size_t alignment, const StreamState* stream) const {
    return bytes - 1 < quick_max_bytes_ &&
           (alignment == 0 || (alignment <= default_alignment_ && IsPowerOfTwoOrZero(alignment))) &&
           !AnyDetour() && (stream == nullptr || !stream->MayBeCapturing());
  }
  // For such a request: a hit in an arena, or else 0.
  Address TryAllocate(const StreamState& stream, std::size_t bytes) const {
    return quick_arena_ != nullptr ? quick_arena_->TryAllocate(&stream, bytes) : 0;
  }

  Result<void*> Allocate(std::size_t bytes, std::size_t alignment, const StreamRef* stream);
  // `block` is live, and from this pool. With no stream, it waits for every device unless `idle`.
  Result<void> Free(const Block& block, const ResolvedStream* stream, bool idle);
  // Puts a refusal made outside Allocate into the trace.
  Error Refuse(Error error, std::size_t alignment, const StreamRef* stream) const;

  // Gives pending frees `patience` to finish.
  Result<std::size_t> Trim(std::size_t bytes_to_keep, Clock::duration patience);
  Result<void> SetMaxSize(std::size_t bytes);
  Result<void> SetReleaseThreshold(std::size_t bytes);
  void SetHandler(OutOfMemoryHandler handler);
  PoolStats Stats() const;

  bool needs_upkeep() const { return closed_ || release_threshold_ != kUnlimited; }
  void Upkeep();

  // Empty once the pool has closed.
  std::optional<Pool> handle() const;
  DeviceState& device() const { return *device_; }
  Allocator& allocator() const { return *allocator_; }
  Kind kind() const { return kind_; }
  Strategy strategy() const { return strategy_; }
  bool shareable() const { return shareable_; }
  std::size_t max_size() const { return max_size_; }
  // The cap, or else the device's capacity.
  std::size_t limit() const { return LimitFor(*device_, kind_, max_size_); }
  std::size_t release_threshold() const { return release_threshold_; }
  std::chrono::milliseconds wait_limit() const { return wait_limit_; }
  OutOfMemoryHandler handler();
  // "the pool of device memory on cuda:0"
  std::string name() const { return NameFor(*device_, kind_); }

  static std::size_t LimitFor(const DeviceState& device, Kind kind, std::size_t max_size);
  static std::string NameFor(const DeviceState& device, Kind kind);
  static Result<void> CheckMaxSize(Strategy strategy, std::size_t max_size);

 private:
  Result<void*> AllocateUnobserved(std::size_t bytes, std::size_t alignment,
                                   const StreamRef* stream, std::uint64_t& stream_serial);
  TracedRequest ForTrace(std::size_t bytes, std::size_t alignment, std::uint64_t stream) const;
  void CountPlainFree(std::size_t bytes, const Points& all_work);
  void Close();

  Arena* const quick_arena_;
  const std::size_t quick_max_bytes_;  // 0 if there are no shortcuts.
  const std::size_t default_alignment_;

  const std::shared_ptr<DeviceState> device_;
  const std::unique_ptr<Allocator> allocator_;
  const Kind kind_;
  const Strategy strategy_;
  const bool shareable_;
  const std::chrono::milliseconds wait_limit_;
  std::optional<LeakList> leaks_;
  std::weak_ptr<PoolState> handle_;

  std::atomic<std::size_t> max_size_;
  std::atomic<std::size_t> release_threshold_;
  std::atomic<bool> closed_ = false;
  // How near the plain frees since the last wait for the device are to a full batch.
  alignas(64) std::atomic<std::size_t> batch_fill_ = 0;

  Mutex handler_mutex_;
  OutOfMemoryHandler handler_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_FRONT_POOL_STATE_H_
