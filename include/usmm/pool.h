// Pools: where blocks come from. A pool serves one kind of memory on one device.
//
//   const usmm::Pool& pool = device.pool(usmm::Kind::kDevice);
//   usmm::Result<void*> block = pool.AllocateAsync(bytes, stream);
//
//   usmm::PoolOptions options;
//   options.max_size = std::size_t{8} << 30;
//   usmm::Result<usmm::Pool> capped = device.CreatePool(usmm::Kind::kDevice, options);
//
// Blocks are freed through usmm/memory.h, with no need to name their pool.
#ifndef USMM_POOL_H_
#define USMM_POOL_H_

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "usmm/export.h"
#include "usmm/result.h"
#include "usmm/stream.h"
#include "usmm/types.h"

namespace usmm {

namespace internal {
class PoolState;
}  // namespace internal

// Called with no lock held when a request is about to fail for lack of memory. It may free blocks,
// and returns true to have the request tried again. It is asked at most 64 times for one request,
// and not for requests that it makes itself.
using OutOfMemoryHandler = std::function<bool(const Error& error)>;

// A block that was still live when its pool closed.
struct Leak {
  void* base = nullptr;
  std::size_t size = 0;
  std::string tag;  // The ScopedTag under which it was allocated, if any.
};

struct PoolOptions {
  // Unset means USMM_STRATEGY and USMM_BACKING, or else kArena and kAuto.
  std::optional<Strategy> strategy;
  std::optional<Backing> backing;

  // A hard cap: on reserved bytes for kArena, on live bytes for kDriver. 0 means none.
  std::size_t max_size = 0;
  // Reserved when the pool is created.
  std::size_t initial_size = 0;
  // Reserved bytes above this go back to the driver at each Synchronize of a Stream or the Device.
  std::size_t release_threshold = kUnlimited;
  // How long one request may block for pending frees: when there is no other memory, or when those
  // of Free pile up.
  std::chrono::milliseconds wait_limit{10'000};

  // Lets other processes open the pool's blocks; see usmm/sharing.h.
  bool shareable = false;
  // Surrounds blocks with canaries and quarantines freed ones; USMM_GUARD=1 sets it for every pool.
  bool guard = false;
  // Receives the blocks that are live when the pool closes, if there are any.
  std::function<void(const std::vector<Leak>& leaks)> on_leaks;
};

// For an arena, reserved = live + pending + cached.
struct PoolStats {
  std::size_t live_bytes = 0;      // In live blocks, as requested.
  std::size_t reserved_bytes = 0;  // Held from the driver.
  std::size_t pending_bytes = 0;   // Freed, but waiting for another stream, a graph or the device.
  std::size_t cached_bytes = 0;    // The rest: free memory, and padding.
  // Exact, unless threads race on several streams. Then it may be off by the requests in flight,
  // and up to a sixteenth too low.
  std::size_t peak_live_bytes = 0;
  std::size_t peak_reserved_bytes = 0;
  std::size_t live_blocks = 0;
  std::uint64_t allocations = 0;  // Successful ones, ever.
  // The part of the pending and cached bytes that no one else can use while some graph lives.
  std::size_t graph_bytes = 0;
};

struct PitchedBlock {
  void* base = nullptr;
  std::size_t pitch = 0;  // Bytes from the start of one row to the next.
};

// A handle: copies name the same pool, and any thread may use them. The pool closes when the last
// one is destroyed. Its live blocks stay valid, and its memory goes back once they are freed and
// the work that uses them has finished. Closing does not wait for that.
class USMM_API Pool {
 public:
  // There is no empty Pool, so a move is a copy.
  Pool(const Pool&) = default;
  Pool& operator=(const Pool&) = default;
  ~Pool() = default;

  // `bytes` runs from 1 to max_alloc_size(). `alignment` is a power of two up to kMaxAlignment, or
  // 0 for the device's default, which is also the least that a block gets.
  //
  // The block of an Async call is usable in the stream's order; the others, anywhere at once.
  Result<void*> Allocate(std::size_t bytes, std::size_t alignment = 0) const;
  Result<void*> AllocateAsync(std::size_t bytes, StreamRef stream, std::size_t alignment = 0) const;
  // AllocateAsync, if what the stream has at hand can serve it. Else null, with no error and no
  // wait. For a caller who has to give up a lock of its own before any call that might block.
  void* TryAllocateAsync(std::size_t bytes, StreamRef stream) const;

  // count x size bytes, checked for overflow.
  Result<void*> AllocateArray(std::size_t count, std::size_t size, std::size_t alignment = 0) const;
  Result<void*> AllocateArrayAsync(std::size_t count, std::size_t size, StreamRef stream,
                                   std::size_t alignment = 0) const;

  // Filled with zeros, also when the memory is reused.
  Result<void*> AllocateZeroed(std::size_t bytes, std::size_t alignment = 0) const;
  Result<void*> AllocateZeroedAsync(std::size_t bytes, StreamRef stream,
                                    std::size_t alignment = 0) const;

  // Rows that each start on a multiple of `alignment`. Here 0 means 512, which textures need.
  Result<PitchedBlock> AllocatePitched(Extent2D extent, std::size_t alignment = 0) const;
  Result<PitchedBlock> AllocatePitchedAsync(Extent2D extent, StreamRef stream,
                                            std::size_t alignment = 0) const;

  // Gives idle memory back until at most `bytes_to_keep` are reserved, and returns how much went.
  // Memory that a stream may still use stays.
  Result<std::size_t> Trim(std::size_t bytes_to_keep = 0) const;
  // The part of that which needs no wait and no fence over the device. It leaves a GPU's slabs and
  // unfenced plain frees, and so suits a thread that cannot know when others capture.
  Result<std::size_t> TrimInBackground(std::size_t bytes_to_keep = 0) const;

  // As the PoolOptions of the same name. A cap below what the pool cannot give back is refused.
  // A default pool's cap stays within USMM_MAX_SIZE, whatever is asked.
  Result<void> SetMaxSize(std::size_t bytes) const;
  Result<void> SetReleaseThreshold(std::size_t bytes) const;
  void SetOutOfMemoryHandler(OutOfMemoryHandler handler) const;

  PoolStats stats() const;
  // Lowers both peaks to the present figures.
  Result<void> ResetPeaks() const;

  Kind kind() const;
  Strategy strategy() const;
  bool guarded() const;
  const DeviceInfo& device_info() const;
  std::size_t max_alloc_size() const;
  std::size_t max_size() const;
  std::size_t release_threshold() const;
  // The vendor's pool behind Strategy::kDriver, else null.
  NativePool native() const;

  friend bool operator==(const Pool& a, const Pool& b) { return a.state_ == b.state_; }
  friend bool operator!=(const Pool& a, const Pool& b) { return !(a == b); }

 private:
  friend struct internal::Access;
  explicit Pool(std::shared_ptr<internal::PoolState> state) : state_(std::move(state)) {}

  std::shared_ptr<internal::PoolState> state_;
};

}  // namespace usmm

#endif  // USMM_POOL_H_
