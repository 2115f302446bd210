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
#include "lib/base/process_flags.h"
#include "lib/diagnostics/leak_list.h"
#include "lib/front/device_state.h"
#include "lib/front/disposal.h"
#include "lib/front/parked_frees.h"
#include "lib/front/plain_frees.h"
#include "lib/front/validation.h"
#include "lib/trace/recorder.h"
#include "usmm/pool.h"

namespace usmm::internal {

// Thread-safe. pool_upkeep.cc has the part that gives memory back.
class PoolState : public std::enable_shared_from_this<PoolState> {
 public:
  // `options` has every choice made. No observer hears of a hit, so some pools allow none.
  static Pool Open(std::shared_ptr<DeviceState> device, Kind kind, const PoolOptions& options,
                   std::unique_ptr<Allocator> allocator, bool allows_hits);

  PoolState(std::shared_ptr<DeviceState> device, Kind kind, const PoolOptions& options,
            std::unique_ptr<Allocator> allocator, bool allows_hits);
  ~PoolState();

  // Whether a request is valid, has the default alignment, and may be a hit. `watched` is that of
  // its stream, if any.
  bool MayHit(std::size_t bytes, std::size_t alignment, const Backend* watched) const {
    if (MayHitAtOnce(bytes, alignment, watched)) return true;
    return bytes - 1 < largest_hit_ && !AnyProcessFlag() && alignment <= default_alignment_ &&
           IsPowerOfTwoOrZero(alignment) && (watched == &backend_ || !backend_.WasReset());
  }
  // The part of that which needs no question to the backend.
  bool MayHitAtOnce(std::size_t bytes, std::size_t alignment, const Backend* watched) const {
    return bytes - 1 < largest_hit_ && !AnyProcessFlag() && alignment == 0 && watched == &backend_;
  }
  // Null under another strategy.
  Arena* arena() const { return arena_; }

  // Allocator::TryAllocate. Naming the usual strategy lets the compiler inline its hit.
  void* TryAllocate(StreamKey key, StreamState* stream, std::size_t bytes) const {
    if (arena_ != nullptr) [[likely]] {
      return arena_->TryAllocate(key, stream, bytes);
    }
    return allocator_->TryAllocate(key, stream, bytes);
  }

  Result<void*> Allocate(std::size_t bytes, std::size_t alignment, const StreamRef* stream);
  // `block` is live, and from this pool. `stream` is set for kOnStream. It never throws.
  Result<void> Free(const Block& block, FreeForm form, const StreamRef* stream);
  // Puts a refusal made outside Allocate into the trace.
  Error Refuse(Error error, std::size_t alignment, const StreamRef* stream) const;

  // Gives pending frees until the deadline to finish.
  Result<std::size_t> Trim(std::size_t bytes_to_keep, Clock::time_point deadline,
                           bool device_is_idle = false);
  // Whether a Trim with `may_wait` would give more back, and now do so without blocking.
  Result<bool> AwaitReleasable(Clock::time_point deadline);
  void FinishParkedFrees();
  Result<void> SetMaxSize(std::size_t bytes);
  // Before anyone else has the pool: no later cap is higher than the present one.
  void MakeMaxSizeACeiling() { ceiling_ = limit(); }
  Result<void> SetReleaseThreshold(std::size_t bytes);
  void SetHandler(OutOfMemoryHandler handler);
  PoolStats Stats() const;

  bool needs_upkeep() const {
    return !abandoned_ &&
           (closed_ || release_threshold_ != kUnlimited || allocator_->trim_wanted() != kUnlimited);
  }
  // It never throws, and blocks only before a caller's context may end.
  void Upkeep(bool device_is_idle = false);
  // After a reset of the device: frees the live blocks too.
  void DropEverything();
  void AfterForkInChild();

  // Whether the pool's memory must be left alone: its driver or its context is gone, or it is
  // shared with the parent of this process.
  bool IsGone() const { return inherited_ || abandoned_ || internal::IsGone(backend_); }
  Result<void> CheckUsable() const;

  // Empty once the pool has closed.
  std::optional<Pool> handle() const;
  DeviceState& device() const { return *device_; }
  Allocator& allocator() const { return *allocator_; }
  std::uint64_t serial() const { return serial_; }
  Kind kind() const { return kind_; }
  Strategy strategy() const { return strategy_; }
  bool guarded() const { return guarded_; }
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
  void Close();

  Arena* const arena_;       // The allocator, if it is one.
  std::size_t largest_hit_;  // 0 if it allows none.
  const std::size_t default_alignment_;
  Backend& backend_;

  const std::shared_ptr<DeviceState> device_;
  std::unique_ptr<Allocator> allocator_;
  static inline constinit std::atomic<std::uint64_t> serials_ = 0;
  const std::uint64_t serial_ = ++serials_;
  const Kind kind_;
  const Strategy strategy_;
  const bool guarded_;
  const bool shareable_;
  const std::chrono::milliseconds wait_limit_;
  std::optional<LeakList> leaks_;
  std::weak_ptr<PoolState> handle_;
  std::size_t ceiling_ = kUnlimited;
  bool inherited_ = false;

  std::atomic<std::size_t> max_size_;
  std::atomic<std::size_t> release_threshold_;
  std::atomic<bool> closed_ = false;
  std::atomic<bool> abandoned_ = false;
  ParkedFrees parked_frees_;
  PlainFrees plain_frees_;

  Mutex handler_mutex_;
  OutOfMemoryHandler handler_;
};

// For a live block from a pool.
inline PoolState& PoolOf(const Block& block) { return *static_cast<PoolState*>(block.owner.get()); }

}  // namespace usmm::internal

#endif  // USMM_LIB_FRONT_POOL_STATE_H_
