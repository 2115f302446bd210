#include "lib/arena/lane.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "lib/base/at_load.h"
#include "lib/base/host_heap.h"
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
    if (spare_.empty()) {
      ReserveFor(spare_, all_.size() + 1);  // So that Put cannot fail.
      spare_.push_back(all_.emplace_back(std::make_unique<Lane>()).get());
    }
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
  absl::Cleanup put_back = [&] { LaneStore::Get().Put(lane); };
  const Guard guard(lane.lock_);
  lane.blocks_.emplace(options.rounding);
  std::move(put_back).Cancel();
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
  if (waits && !IfHeapAllows([&] { inbox_.Add(stream.timeline, block, entry->bytes); })) {
    return false;
  }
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
  if (loan != nullptr) {
    blocks_->PrepareForAdd();
    AddExtent(*loan);
  }
  Address block = request.alignment <= blocks_->unit() ? blocks_->Allocate(request.bytes) : 0;
  if (block == 0) block = blocks_->AllocateThoroughly(request.bytes, request.alignment);
  if (block != 0) CountAllocation(request.bytes);
  return block;
}

Blocks::Entry* Lane::FindStart(Address block, bool parked) {
  if (!blocks_) return nullptr;
  Blocks::Entry& entry = blocks_->Find(block);
  const Address state = entry.key & (Blocks::kFreed | Blocks::kParked);
  const bool found = entry.key != 0 && state == (parked ? Blocks::kFreed | Blocks::kParked : 0);
  return found ? &entry : nullptr;
}

bool Lane::Free(Address block, Points& after, bool parked) {
  SharedNotes notes;
  const Guard guard(lock_);
  Blocks::Entry* entry = FindStart(block, parked);
  if (entry == nullptr) return false;

  // An ordered lane waits for its own stream only when its memory is recalled.
  const auto is_own = [&](const Point& point) {
    return ordered_ && point.timeline.get() == timeline_;
  };
  const bool waits = std::any_of(after.begin(), after.end(), [&](const Point& point) {
    return !is_own(point) && !point.passed();
  });
  const std::size_t bytes = blocks_->SizeOf(*entry);
  if (ordered_) NoteStreamWork();
  if (waits) {
    if (ordered_) after.erase(std::remove_if(after.begin(), after.end(), is_own), after.end());
    inbox_.Add(after, block, bytes);
  }
  if ((entry->key & Blocks::kNoted) != 0) notes = std::move(notes_.extract(block).mapped());
  entry->key &= ~(Blocks::kNoted | Blocks::kParked);
  if (parked) {
    parked_bytes_ -= bytes;
    frees_at_recall_ = kChanged;
  } else {
    CountFree(bytes);
  }
  waits ? blocks_->Withhold(*entry) : blocks_->Release(*entry);
  return true;
}

bool Lane::Annotate(Address block, NotesChange change) {
  const Guard guard(lock_);
  Blocks::Entry* entry = FindStart(block, /*parked=*/false);
  if (entry == nullptr) return false;
  const bool noted = (entry->key & Blocks::kNoted) != 0;
  notes_.insert_or_assign(block, Changed(noted ? notes_.at(block) : nullptr, change));
  entry->key |= Blocks::kNoted;
  return true;
}

bool Lane::Park(Address block) {
  const Guard guard(lock_);
  Blocks::Entry* entry = FindStart(block, /*parked=*/false);
  if (entry == nullptr) return false;
  const std::size_t bytes = blocks_->SizeOf(*entry);
  entry->key |= Blocks::kFreed | Blocks::kParked;
  parked_bytes_ += bytes;
  CountFree(bytes);
  return true;
}

void Lane::List(Allocator::Listing which, std::vector<Block>& blocks) {
  const bool parked = which == Allocator::Listing::kParked;
  const Guard guard(lock_);
  if (parked && parked_bytes_ == 0) return;
  for (const Blocks::Entry& entry : blocks_->entries()) {
    if (entry.key != 0 && FindStart(entry.address(), parked) != nullptr) {
      blocks.push_back(Describe(entry));
    }
  }
}

Block Lane::Describe(const Blocks::Entry& entry) const {
  const Address begin = entry.address();
  return {Block::State::kLive,
          {begin, begin + blocks_->SizeOf(entry)},
          arena_.get()->pool(),
          shared_stream_,
          (entry.key & Blocks::kNoted) != 0 ? notes_.at(begin) : nullptr};
}

Block Lane::Locate(Address address) {
  const Guard guard(lock_);
  const Blocks::Entry* entry = blocks_ ? blocks_->FindLive(address) : nullptr;
  return entry != nullptr ? Describe(*entry) : Block{Block::State::kFreed};
}

template <typename Predicate>
bool Lane::ReleasePending(const Predicate& is_safe) {
  Deferred<Address>::Batches batches;
  const Guard guard(lock_);
  batches = inbox_.Take(is_safe);
  for (const auto& batch : batches) {
    for (const Address block : batch.items) blocks_->Release(blocks_->Find(block));
    frees_at_recall_ = kChanged;
  }
  return !batches.empty();
}

bool Lane::Collect() {
  if (inbox_.bytes() == 0) return false;
  Points awaited;
  ListAwaited(awaited);
  Poll(awaited);
  return ReleasePending(AllPassed);
}

void Lane::ListAwaited(Points& awaited) {
  if (inbox_.bytes() == 0) return;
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

void Lane::Recall(std::size_t bytes, Deferred<Range>::Batch& recalled) {
  recalled.items.reserve(1);
  const Guard guard(lock_);
  if (bytes == 0) {
    recalled.items = blocks_->RemoveFreeGranules();
    frees_at_recall_ = frees_.get();
  } else if (const Range piece = blocks_->RemoveFreeGranules(bytes); !piece.empty()) {
    recalled.items.push_back(piece);
  }
  if (ordered_) recalled.after.push_back({shared_stream_->timeline, last_free_});
  recalled.bytes = held_bytes_ - blocks_->held_bytes();
  held_bytes_ = blocks_->held_bytes();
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
