// What a pool's strategy does for the front end, which has validated every request and resolved its
// stream. A strategy never blocks unless told that it may. A method that throws std::bad_alloc has
// lost nothing, and has neither made nor freed a block.
#ifndef USMM_LIB_STRATEGY_ALLOCATOR_H_
#define USMM_LIB_STRATEGY_ALLOCATOR_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "lib/base/range.h"
#include "lib/base/try.h"
#include "lib/streams/stream_state.h"
#include "usmm/pool.h"

namespace usmm::internal {

struct Request {
  enum class Attempt : std::uint8_t {
    kFirst,
    kAgain,    // After running out.
    kMayWait,  // The same, and driver calls that wait for the whole device are allowed.
  };

  std::size_t bytes = 0;
  std::size_t alignment = 0;               // At least the device's default.
  const ResolvedStream* stream = nullptr;  // Null if the block must be usable anywhere at once.
  WaitBudget* budget = nullptr;
  Attempt attempt = Attempt::kFirst;

  StreamState* stream_state() const { return stream != nullptr ? stream->state : nullptr; }
};

// What a freed block has to wait for, as DecideWaits found.
struct Disposal {
  Points after;
  // The stream of FreeAsync, whose work counts too. It is not among the points yet, because a
  // vendor's pool waits for it with no fence.
  const ResolvedStream* stream = nullptr;
  bool parked = false;  // The block is no longer live; see Allocator::Park.

  // Makes the stream's work the last of the points.
  Result<void> MarkStream() {
    if (stream == nullptr) return {};
    USMM_ASSIGN(Point freed_on, stream->Mark());
    after.push_back(std::move(freed_on));
    return {};
  }
};

// What calls have told of a live block, for its free to act on. Most blocks have none.
struct Notes {
  absl::InlinedVector<std::shared_ptr<StreamState>, 1> uses;  // From RecordUse.
  std::uint32_t advice_to_clear = 0;                          // A bit for each Advice.
  // For a block that lies in another stream's lane: the stream that allocated it, or null.
  std::optional<std::shared_ptr<StreamState>> guest_stream;
};

// Shared and never changed, so that looking a block up allocates nothing.
using SharedNotes = std::shared_ptr<const Notes>;
using NotesChange = absl::FunctionRef<void(Notes&)>;

inline SharedNotes Changed(const SharedNotes& notes, NotesChange change) {
  auto changed = notes != nullptr ? std::make_shared<Notes>(*notes) : std::make_shared<Notes>();
  change(*changed);
  return changed;
}

// What lies at an address.
struct Block {
  enum class State : std::uint8_t { kForeign, kFreed, kLive };

  State state = State::kForeign;
  Range range = {};  // As requested. This and the rest are set for a live block only.
  std::shared_ptr<void> owner = nullptr;          // As in Allocator.
  std::shared_ptr<StreamState> stream = nullptr;  // The one that allocated it, if any.
  SharedNotes notes = nullptr;
};

// Thread-safe.
class Allocator : public Interface {
 public:
  // What has to hold before all of its idle memory can go back.
  enum class ReleaseNeeds : std::uint8_t {
    kNothing,
    kKnownWorkDone,  // A vendor's pool gives back only the frees that the host has seen finish.
    kIdleDevice,     // The driver's free waits for the whole device.
  };
  enum class Listing : std::uint8_t { kLive, kParked };

  // A kOutOfMemory with a message is the backend's. One without means that the limit leaves no
  // room. The front end explains both.
  virtual Result<void*> Allocate(const Request& request) = 0;
  // The hit: for the default alignment and a stream, or none, that is not capturing. A bare handle
  // has only its key. Null if the request needs Allocate.
  virtual void* TryAllocate(StreamKey /*key*/, StreamState* /*stream*/, std::size_t /*bytes*/) {
    return nullptr;
  }
  // Null unless memory that the pool holds can serve the request.
  virtual void* AllocateWithoutGrowing(const Request& /*request*/) { return nullptr; }
  // Takes pending memory by making the request's stream wait for it. Null if that does not serve.
  virtual void* AllocateBehindPending(const Request& /*request*/) { return nullptr; }

  // These fail, the first two with kAlreadyFreed, if another thread has freed the block meanwhile.
  virtual Result<void> Free(Address block, Disposal& disposal) = 0;
  virtual Result<void> Annotate(Address block, NotesChange change) = 0;
  // Ends a block's life with no allocation. It counts as pending, and keeps its memory and its
  // notes until a Free with Disposal::parked.
  virtual bool Park(Address block) = 0;
  // Each as it was while live.
  virtual std::vector<Block> List(Listing which) = 0;

  // What freed memory is waiting for.
  virtual Points Awaited() = 0;
  // Called when a batch of plain frees has finished.
  virtual void CollectPlainFrees() = 0;
  // Idle memory that serves few requests, and that only an idle device takes back.
  virtual std::size_t stranded_bytes() const { return 0; }
  virtual Result<void> Reserve(std::size_t bytes, WaitBudget& budget) = 0;
  // Returns the bytes released.
  virtual Result<std::size_t> Trim(std::size_t bytes_to_keep, bool may_wait) = 0;
  // The bytes to keep in a trim that it would like at the next synchronisation, or kUnlimited.
  virtual std::size_t trim_wanted() const { return kUnlimited; }
  virtual ReleaseNeeds release_needs() = 0;
  // No allocation follows, and every later free has to come through Free. It never throws.
  virtual void Close() {}
  // Its memory will never go back, and the driver may hand the addresses out again. So they stop
  // leading here. Nothing else is called afterwards. It never throws.
  virtual void Abandon() = 0;

  // False, with nothing changed, if the pool holds more than `bytes`.
  virtual bool SetLimit(std::size_t bytes) = 0;
  virtual Result<void> SetReleaseThreshold(std::size_t /*bytes*/) { return {}; }
  virtual Result<void> SetPeerAccess(const std::shared_ptr<Backend>& peer, bool allowed) = 0;

  // It never throws.
  virtual PoolStats Stats() = 0;
  // A figure that takes no lock, and may leave out what a vendor's pool has cached.
  virtual std::size_t RoughReservedBytes() const = 0;
  virtual std::size_t LargestFree() { return 0; }
  virtual Result<void> ResetPeaks() = 0;
  // Whether nothing is live, pending or still to be given back.
  virtual bool IsEmpty() = 0;

  virtual NativePool native() const { return nullptr; }
  // Whether allocating is itself work on the block's stream, as in a vendor's pool.
  virtual bool allocates_on_stream() const { return false; }
  // For a shareable pool, the start of the driver's allocation around a live block.
  virtual Address DriverAllocationOf(Address block) = 0;

  // Whatever keeps the allocator alive. A block that is looked up holds it.
  std::shared_ptr<void> owner() const { return owner_.lock(); }
  virtual void set_owner(const std::weak_ptr<void>& owner) { owner_ = owner; }

 private:
  std::weak_ptr<void> owner_;
};

// A kAlreadyFreed that allocates nothing.
inline Result<void> LostRace() { return TerseFailure(ErrorCode::kAlreadyFreed); }

}  // namespace usmm::internal

#endif  // USMM_LIB_STRATEGY_ALLOCATOR_H_
