// What a pool's strategy does for the front end, which has validated every request and resolved its
// stream. A strategy never blocks unless told that it may.
#ifndef USMM_LIB_STRATEGY_ALLOCATOR_H_
#define USMM_LIB_STRATEGY_ALLOCATOR_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "lib/base/range.h"
#include "lib/streams/stream_state.h"
#include "usmm/pool.h"

namespace usmm::internal {

class PoolState;

struct Request {
  enum class Attempt : std::uint8_t {
    kFirst,
    kAgain,    // After running out.
    kMayWait,  // The same, and driver calls that wait for the whole device are allowed.
  };

  std::size_t bytes = 0;
  std::size_t alignment = 0;               // At least the device's default.
  const ResolvedStream* stream = nullptr;  // Null if the block must be usable anywhere at once.
  Attempt attempt = Attempt::kFirst;

  StreamState* stream_state() const { return stream != nullptr ? stream->state : nullptr; }
};

// What a freed block has to wait for, besides the stream that allocated it.
struct Disposal {
  const ResolvedStream* stream = nullptr;  // That of FreeAsync.
  Points after;
  bool idle = false;  // The caller knows that no work uses the block.
};

// What lies at an address.
struct Block {
  enum class State : std::uint8_t { kForeign, kFreed, kLive };

  State state = State::kForeign;
  Range range;  // As requested. This and the rest are set for a live block only.
  std::shared_ptr<PoolState> pool;
  Uses uses;
  std::uint64_t capture = 0;  // The StreamState::capture of the stream that allocated it.
};

// Thread-safe.
class Allocator : public Interface {
 public:
  // A kOutOfMemory with a message is the backend's. One without means that the limit leaves no
  // room. The front end explains both.
  virtual Result<void*> Allocate(const Request& request) = 0;
  // A shortcut for the default alignment and a stream, or none, that is not capturing and has not
  // been resolved. Null if the request needs Allocate. Without a stream it does not fail.
  virtual Result<void*> AllocateQuickly(StreamState* /*stream*/, std::size_t /*bytes*/) {
    return nullptr;
  }
  // Takes pending memory by making the request's stream wait for it. Null if that does not serve.
  virtual void* AllocateBehindPending(const Request& /*request*/) { return nullptr; }
  // These two fail with kAlreadyFreed if another thread has freed the block meanwhile.
  virtual Result<void> Free(Address block, Disposal& disposal) = 0;
  virtual Result<void> AddUse(Address block, std::shared_ptr<StreamState> stream) = 0;

  // What freed memory is waiting for.
  virtual Points Awaited() = 0;
  // Called when a wait for the whole device has just ended.
  virtual void OnDeviceIdle() = 0;
  virtual Result<void> Reserve(std::size_t bytes) = 0;
  // Returns the bytes released.
  virtual Result<std::size_t> Trim(std::size_t bytes_to_keep, bool may_wait) = 0;
  // Whether it holds memory that can only go back once the whole device is idle.
  virtual bool release_would_wait() = 0;
  // No allocation follows, and every later free has to come through Free.
  virtual void Close() {}

  // False, with nothing changed, if the pool holds more than `bytes`.
  virtual bool SetLimit(std::size_t bytes) = 0;
  virtual Result<void> SetReleaseThreshold(std::size_t /*bytes*/) { return {}; }
  virtual Result<void> SetPeerAccess(const std::shared_ptr<Backend>& peer, bool allowed) = 0;

  virtual PoolStats Stats() = 0;
  // A figure that takes no lock, and may leave out what a vendor's pool has cached.
  virtual std::size_t RoughReservedBytes() const = 0;
  virtual std::size_t LargestFree() { return 0; }
  virtual Result<void> ResetPeaks() = 0;
  // Whether nothing is live, pending or still to be given back.
  virtual bool IsEmpty() = 0;

  virtual NativePool native() const { return nullptr; }
  // For a shareable pool, the start of the plain allocation around a live block.
  virtual Address PlainAllocationOf(Address block) = 0;

  std::shared_ptr<PoolState> pool() const { return pool_.lock(); }
  virtual void set_pool(const std::weak_ptr<PoolState>& pool) { pool_ = pool; }

 private:
  std::weak_ptr<PoolState> pool_;
};

inline Error LostRace() { return {ErrorCode::kAlreadyFreed, "another thread has freed the block"}; }

inline void AddOnce(Uses& uses, std::shared_ptr<StreamState> stream) {
  if (std::find(uses.begin(), uses.end(), stream) == uses.end()) uses.push_back(std::move(stream));
}

}  // namespace usmm::internal

#endif  // USMM_LIB_STRATEGY_ALLOCATOR_H_
