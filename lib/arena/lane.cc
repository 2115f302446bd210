#include "lib/arena/lane.h"

#include <utility>

#include "lib/base/at_load.h"
#include "lib/base/mutex.h"

namespace usmm::internal {

// Every lane that was ever made. A fork holds all their locks.
class LaneStore {
 public:
  static LaneStore& Get() {
    static LaneStore& store = *new LaneStore;
    return store;
  }

  Lane& Take() {
    const Lock lock(mutex_);
    if (spare_.empty()) spare_.push_back(all_.emplace_back(std::make_unique<Lane>()).get());
    Lane& lane = *spare_.back();
    spare_.pop_back();
    return lane;
  }

  void Put(Lane& lane) {
    const Lock lock(mutex_);
    spare_.push_back(&lane);
  }

 private:
  LaneStore() { AddForkHooks({LockAll, UnlockAll, UnlockAll}); }

  static void LockAll() {
    for (const std::unique_ptr<Lane>& lane : Get().all_) lane->lock_.lock();
  }
  static void UnlockAll() {
    for (const std::unique_ptr<Lane>& lane : Get().all_) lane->lock_.unlock();
  }

  Mutex mutex_;
  std::vector<std::unique_ptr<Lane>> all_;
  std::vector<Lane*> spare_;
};

// Below, whatever may hold the last reference to a timeline is declared before the guard: dropping
// one calls the driver, and so has to wait until the lock is released.

Lane& Lane::Open(Options options) {
  Lane& lane = LaneStore::Get().Take();
  const Guard guard(lane.lock_);
  lane.blocks_.emplace(options.rounding);
  lane.account_.Open(*options.ledger);
  lane.arena_ = options.arena;
  lane.stream_ = options.stream.get();
  lane.quick_stream_ = options.quick && options.ordered ? options.stream.get() : nullptr;
  lane.timeline_ = options.stream != nullptr ? options.stream->timeline.get() : nullptr;
  lane.quick_ = options.quick;
  lane.ordered_ = options.ordered;
  lane.shared_stream_ = std::move(options.stream);
  return lane;
}

void Lane::Recycle() {
  {
    std::shared_ptr<StreamState> stream;
    const Guard guard(lock_);
    stream = std::move(shared_stream_);
    account_.Close();
    blocks_.reset();
    arena_ = nullptr;
    stream_ = nullptr;
    quick_stream_ = nullptr;
    quick_ = false;
    last_free_ = 0;
    allocations_ = 0;
    frees_ = 0;
    frees_at_recall_ = 0;
    held_bytes_ = 0;
  }
  LaneStore::Get().Put(*this);
}

void Lane::StopQuickFrees() {
  const Guard guard(lock_);
  quick_stream_ = nullptr;
  quick_ = false;
}

bool Lane::TryFreeOn(const StreamState& stream, Address block) {
  const Guard guard(lock_);
  const bool own = stream_ == &stream;
  if (!quick_ || !(ordered_ || own || stream_ == nullptr)) return false;
  Blocks::Entry* entry = blocks_->FindPlain(block);
  if (entry == nullptr) return false;
  const bool waits = !(ordered_ && own);
  if (waits) inbox_.Add(stream.timeline, block, entry->bytes);
  if (ordered_) NoteStreamWork();
  CountFree(entry->bytes);
  waits ? blocks_->Withhold(*entry) : blocks_->ReleasePlain(*entry);
  return true;
}

Address Lane::Allocate(const Allocator* arena, const StreamState* stream, std::size_t bytes) {
  const Guard guard(lock_);
  const Address block = Serves(arena, stream) ? blocks_->Allocate(bytes) : 0;
  if (block != 0) CountAllocation(bytes);
  return block;
}

Address Lane::Allocate(const Allocator* arena, const Request& request, const Extent* loan) {
  const Guard guard(lock_);
  if (!Serves(arena, request.stream_state())) return 0;
  if (loan != nullptr) AddExtent(*loan);
  Address block = request.alignment <= blocks_->unit() ? blocks_->Allocate(request.bytes) : 0;
  if (block == 0) block = blocks_->AllocateThoroughly(request.bytes, request.alignment);
  if (block != 0) CountAllocation(request.bytes);
  return block;
}

bool Lane::Free(Address block, Disposal& disposal, std::optional<Point> freed_on) {
  Uses uses;
  const Guard guard(lock_);
  if (!blocks_) return false;
  Blocks::Entry& entry = blocks_->Find(block);
  if (entry.key == 0 || (entry.key & Blocks::kFreed) != 0) return false;

  // An ordered lane accounts for its own stream when its memory is recalled. Any other has to wait
  // for that stream now.
  const bool on_own_stream = freed_on && freed_on->timeline.get() == timeline_;
  if (freed_on && !(ordered_ && on_own_stream)) disposal.after.push_back(*std::move(freed_on));
  if (ordered_) {
    NoteStreamWork();
  } else if (timeline_ != nullptr && !on_own_stream && !disposal.idle) {
    disposal.after.push_back(Now(shared_stream_->timeline));
  }

  const std::size_t bytes = blocks_->SizeOf(entry);
  const bool waits = !AllPassed(disposal.after);
  if (waits) inbox_.Add(disposal.after, block, bytes);
  if ((entry.key & Blocks::kMarked) != 0) uses = std::move(uses_.extract(block).mapped());
  entry.key &= ~Blocks::kMarked;
  CountFree(bytes);
  waits ? blocks_->Withhold(entry) : blocks_->Release(entry);
  return true;
}

bool Lane::AddUse(Address block, std::shared_ptr<StreamState> stream) {
  const Guard guard(lock_);
  Blocks::Entry* entry = blocks_ ? blocks_->FindLive(block) : nullptr;
  if (entry == nullptr) return false;
  AddOnce(uses_[entry->address()], std::move(stream));
  entry->key |= Blocks::kMarked;
  return true;
}

Block Lane::Locate(Address address) {
  Block block;
  const Guard guard(lock_);
  const Blocks::Entry* entry = blocks_ ? blocks_->FindLive(address) : nullptr;
  block.state = entry != nullptr ? Block::State::kLive : Block::State::kFreed;
  if (entry == nullptr) return block;
  block.range = {entry->address(), entry->address() + blocks_->SizeOf(*entry)};
  block.pool = arena_.get()->pool();
  if (shared_stream_ != nullptr) block.capture = shared_stream_->capture;
  if ((entry->key & Blocks::kMarked) != 0) block.uses = uses_.at(entry->address());
  return block;
}

template <typename Predicate>
bool Lane::ReleasePending(const Predicate& is_safe) {
  std::vector<Deferred<Address>::Batch> batches;
  const Guard guard(lock_);
  batches = inbox_.Take(is_safe);
  for (const auto& batch : batches) {
    for (const Address block : batch.items) blocks_->Release(blocks_->Find(block));
    frees_at_recall_ = kChanged;
  }
  return !batches.empty();
}

bool Lane::Collect() {
  if (pending_bytes() == 0) return false;
  Points awaited;
  ListAwaited(awaited);
  Poll(awaited);
  return ReleasePending(AllPassed);
}

void Lane::ListAwaited(Points& awaited) {
  if (pending_bytes() == 0) return;
  const Guard guard(lock_);
  inbox_.ListAwaited(awaited);
}

std::optional<Points> Lane::FindPending(std::size_t bytes) {
  const Guard guard(lock_);
  for (const auto& batch : inbox_.batches()) {
    if (batch.bytes >= bytes) return batch.after;
  }
  return std::nullopt;
}

void Lane::AcceptPending(const Points& after) {
  ReleasePending([&](const Points& points) {
    NoteStreamWork();
    return points == after;
  });
}

void Lane::AddOrdered(const Extent& extent) {
  const Guard guard(lock_);
  NoteStreamWork();
  AddExtent(extent);
}

void Lane::AddExtent(const Extent& extent) {
  blocks_->Add(extent);
  held_bytes_ = blocks_->held_bytes();
  frees_at_recall_ = kChanged;
}

Lane::Recalled Lane::Recall(std::size_t bytes) {
  Recalled recalled;
  const Guard guard(lock_);
  if (bytes == 0) {
    recalled.ranges = blocks_->RemoveFreeGranules();
    frees_at_recall_ = frees_.get();
  } else if (const Range piece = blocks_->RemoveFreeGranules(bytes); !piece.empty()) {
    recalled.ranges = {piece};
  }
  if (ordered_) recalled.after.push_back({shared_stream_->timeline, last_free_});
  held_bytes_ = blocks_->held_bytes();
  return recalled;
}

void Lane::DrainCacheFor(std::size_t bytes) {
  const Guard guard(lock_);
  blocks_->DrainCacheFor(bytes);
}

Range Lane::tail() {
  const Guard guard(lock_);
  return blocks_->placement().tail();
}

std::size_t Lane::LargestFree() {
  const Guard guard(lock_);
  return blocks_->placement().LargestFree();
}

USMM_CREATE_AT_LOAD(LaneStore::Get());

}  // namespace usmm::internal
