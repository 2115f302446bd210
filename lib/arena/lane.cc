// Whatever may hold the last reference to a timeline is declared before the guard: dropping one
// calls the driver, and so has to wait until the lock is released.

#include "lib/arena/lane.h"

#include <algorithm>
#include <utility>

#include "lib/base/host_heap.h"

namespace usmm::internal {

void Lane::StopHits() {
  const Guard guard(lock_);
  in_order_key_ = kNoHits;
  allows_hits_ = false;
}

Address Lane::AllocateUnbiased(const Allocator* arena, StreamKey stream, std::size_t bytes) {
  const Guard guard(lock_);
  const Address block = Serves(arena, stream) ? blocks_->Allocate(bytes) : 0;
  if (block != 0) CountAllocation(bytes);
  return block;
}

bool Lane::TryFreeOn(const StreamState& stream, Address block) {
  const Guard guard(lock_);
  const bool own = key_ == stream.key;
  if (!allows_hits_ || !(ordered_ || own || key_ == kNoStream)) return false;
  Blocks::Entry* entry = blocks_->FindUnflagged(block);
  if (entry == nullptr) return false;
  const bool waits = !(ordered_ && own);
  // A large block that has to wait is given its fence at once, on the general path.
  if (waits && (entry->bytes > kLargestSmallBlock ||
                !IfHeapAllows([&] { inbox_.Add(stream.timeline, block, entry->bytes); }))) {
    return false;
  }
  if (ordered_) NoteUse(Blocks::ZoneOf(*entry), timeline_->now());
  CountFree(entry->bytes);
  waits ? blocks_->Withhold(*entry) : blocks_->ReleaseUnder4GiB(*entry);
  return true;
}

[[gnu::flatten]] bool Lane::TryFreeBare(StreamKey stream, Address block,
                                        std::shared_ptr<Timeline>& to_fence) {
  // A larger share of the lane is worth a fence before anyone has asked for it.
  constexpr std::size_t kSharesInLane = 8;
  constexpr std::size_t kFewestBytes = 2 * kMiB;
  const Guard guard(lock_);
  Blocks::Entry* entry = FreesInOrderOn(stream) ? blocks_->FindUnflagged(block) : nullptr;
  if (entry == nullptr) return false;
  const auto& timeline = static_cast<const EagerTimeline&>(*timeline_);
  NoteUse({block, block + blocks_->rounding().Footprint(entry->bytes)}, Blocks::ZoneOf(*entry),
          timeline.next_tick());
  if (timeline.wants_fences() || commons_->has_release_threshold || commons_->near_limit ||
      unfenced_.is_full() ||
      unfenced_.bytes() > std::max(held_bytes() / kSharesInLane, kFewestBytes)) {
    to_fence = shared_stream_->timeline;
  }
  CountFree(entry->bytes);
  blocks_->ReleaseUnder4GiB(*entry);
  return true;
}

bool Lane::HasUnfencedFrees() const {
  const Tick last = std::ranges::max(last_use_);
  return ordered_ && last > timeline_->now() && !timeline_->Passed(last);
}

void Lane::NoteUse(Range range, Zone zone, Tick tick) {
  if (ordered_ && tick > timeline_->now()) {
    if (!HasUnfencedFrees()) unfenced_.Clear();
    unfenced_.Add(range);
  }
  NoteUse(zone, tick);
}

Address Lane::Allocate(const Allocator* arena, const Request& request, Zone zone,
                       const Extent* loan) {
  const Guard guard(lock_);
  if (!Serves(arena, KeyOf(request.stream_state()))) return 0;
  if (loan != nullptr) {
    blocks_->PrepareForAdd(zone);
    blocks_->Add(*loan, zone);
    Recount();
    OfferAsDonor();
  }
  const Rounding& rounding = blocks_->rounding();
  const bool usual = request.alignment <= rounding.unit && zone == rounding.ZoneOf(request.bytes);
  Address block = usual ? blocks_->Allocate(request.bytes) : 0;
  if (block == 0) block = blocks_->AllocateThoroughly(request.bytes, request.alignment, zone);
  if (block != 0) CountAllocation(request.bytes);
  return block;
}

Address Lane::AllocateGuest(const Request& request, Points& busy) {
  StreamState* stream = request.stream_state();
  auto note = NewNode<std::unordered_map<Address, SharedNotes>>();
  note.mapped() = Changed(nullptr, [&](Notes& notes) {
    notes.guest_stream = stream != nullptr ? stream->shared_from_this() : nullptr;
  });
  const Guard guard(lock_);
  notes_.reserve(notes_.size() + 1);
  for (const Zone zone : kAllZones) {
    if (ordered_ && !timeline_->Passed(last_use_[zone])) {
      if (blocks_->LargestFree(zone) >= request.bytes) busy.push_back(PointsAt(last_use_[zone])[0]);
      continue;
    }
    const Address block = blocks_->AllocateThoroughly(request.bytes, request.alignment, zone);
    if (block == 0) continue;
    note.key() = block;
    notes_.insert(std::move(note));
    blocks_->Find(block).key |= Blocks::kNoted;
    CountAllocation(request.bytes);
    return block;
  }
  return 0;
}

Blocks::Entry* Lane::FindStart(Address block, bool parked) {
  if (!blocks_) return nullptr;
  Blocks::Entry& entry = blocks_->Find(block);
  const Address state = entry.key & (Blocks::kFreed | Blocks::kParked);
  const bool found = entry.key != 0 && state == (parked ? Blocks::kFreed | Blocks::kParked : 0);
  return found ? &entry : nullptr;
}

std::size_t Lane::Free(Address block, Points& after, bool parked) {
  SharedNotes notes;
  const Guard guard(lock_);
  Blocks::Entry* entry = FindStart(block, parked);
  if (entry == nullptr) return 0;

  // An ordered lane waits for its own stream only when its memory goes to someone else.
  const auto is_own = [&, own = ordered_ ? timeline_ : nullptr](const Point& point) {
    return point.timeline.get() == own;
  };
  for (const Point& point : after) {
    if (is_own(point)) NoteUse(Blocks::ZoneOf(*entry), point.tick);
  }
  after.erase(std::remove_if(after.begin(), after.end(), is_own), after.end());
  const bool waits = !AllPassed(after);
  const std::size_t bytes = blocks_->SizeOf(*entry);
  if (waits) inbox_.Add(after, block, bytes);
  if ((entry->key & Blocks::kNoted) != 0) notes = std::move(notes_.extract(block).mapped());
  entry->key &= ~(Blocks::kNoted | Blocks::kParked);
  if (parked) {
    parked_bytes_ -= bytes;
    OfferAsDonor();
  } else {
    CountFree(bytes);
  }
  waits ? blocks_->Withhold(*entry) : blocks_->Release(*entry);
  return bytes;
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
  SharedNotes notes = (entry.key & Blocks::kNoted) != 0 ? notes_.at(begin) : nullptr;
  const bool guest = notes != nullptr && notes->guest_stream;
  return {Block::State::kLive,
          {begin, begin + blocks_->SizeOf(entry)},
          arena_.get()->owner(),
          guest ? *notes->guest_stream : shared_stream_,
          std::move(notes)};
}

Block Lane::Locate(Address address) {
  const Guard guard(lock_);
  const Blocks::Entry* entry = blocks_ ? blocks_->FindLive(address) : nullptr;
  return entry != nullptr ? Describe(*entry) : Block{Block::State::kFreed};
}

bool Lane::AcceptPending(absl::FunctionRef<bool(const Points&)> is_safe, Tick tick, Reach reach) {
  Deferred<Address>::Batches batches;
  const Guard guard(lock_);
  batches = inbox_.Take(is_safe, reach);
  for (const auto& [key, batch] : batches) {
    for (const Address block : batch.items) {
      Blocks::Entry& entry = blocks_->Find(block);
      NoteUse(Blocks::ZoneOf(entry), tick);
      blocks_->Release(entry);
    }
    OfferAsDonor();
  }
  return !batches.empty();
}

// With few queues in reach, it goes on to the next for as long as it finds something.
bool Lane::Collect(Reach reach) {
  bool any = false;
  for (bool found = true; found && inbox_.bytes() > 0; found &= reach == Reach::kNextFew) {
    Points awaited;
    ListAwaited(awaited, reach);
    Poll(awaited);
    found = AcceptPending(AllPassed, /*tick=*/0, reach);
    any |= found;
  }
  return any;
}

void Lane::ListAwaited(Points& awaited, Reach reach) {
  if (inbox_.bytes() == 0) return;
  const Guard guard(lock_);
  inbox_.ListAwaited(awaited, reach);
}

std::optional<Points> Lane::FindPending(std::size_t bytes) {
  const Guard guard(lock_);
  for (const auto& [key, batch] : inbox_.batches()) {
    if (batch.bytes >= bytes) return batch.after;
  }
  return std::nullopt;
}

void Lane::Add(const Extent& extent, Zone zone, Tick tick) {
  const Guard guard(lock_);
  blocks_->Add(extent, zone);
  NoteUse(extent.range, zone, tick);
  Recount();
  OfferAsDonor();
}

void Lane::Recall(Zone zone, Deferred<Range>::Batch& recalled) {
  const Guard guard(lock_);
  recalled.items = blocks_->RemoveFreeGranules(zone);
  recalled.after = PointsAt(last_use_[zone]);
  recalled.bytes = held_bytes_[zone] - blocks_->held_bytes(zone);
  Recount();
}

void Lane::RecallFenced(Zone zone, Deferred<Range>::Batch& recalled) {
  const Guard guard(lock_);
  if (!ordered_) return;
  const Tick fenced = timeline_->now();
  if (last_use_[zone] <= fenced || !HasUnfencedFrees()) return;
  std::vector<Range> ranges;
  for (const Range& free : blocks_->FreeRanges(zone, kGranule)) {
    unfenced_.AppendRestOf(free.Granules(), ranges);
  }
  recalled.after = PointsAt(fenced);
  recalled.items.reserve(ranges.size());
  for (const Range& range : ranges) {
    if (!Succeeds([&] {
          lock_.AssumeHeld();
          return blocks_->RemoveIfFree(range, zone);
        }))
      break;
    recalled.items.push_back(range);
    recalled.bytes += range.size();
  }
  Recount();
}

std::optional<Points> Lane::Surrender(Range granules, Zone zone, bool only_idle) {
  const Guard guard(lock_);
  Points after = PointsAt(std::ranges::max(last_use_));
  if ((only_idle && !AllPassed(after)) || !blocks_->RemoveIfFree(granules, zone)) {
    return std::nullopt;
  }
  Recount();
  return after;
}

Points Lane::LastFree() {
  const Guard guard(lock_);
  return PointsAt(std::ranges::max(last_use_));
}

Points Lane::PointsAt(Tick tick) const {
  if (!ordered_ || tick == 0) return {};
  return {{shared_stream_->timeline, tick}};
}

void Lane::Recount() {
  for (const Zone zone : kAllZones) held_bytes_[zone] = blocks_->held_bytes(zone);
}

std::vector<Range> Lane::FreeRanges(Zone zone, std::size_t at_least) {
  const Guard guard(lock_);
  return blocks_->FreeRanges(zone, at_least);
}

Range Lane::Tail(Zone zone) {
  const Guard guard(lock_);
  return blocks_->tail(zone);
}

std::size_t Lane::LargestFree() {
  const Guard guard(lock_);
  std::size_t largest = 0;
  for (const Zone zone : kAllZones) largest = std::max(largest, blocks_->LargestFree(zone));
  return largest;
}

void Lane::DrainCacheFor(std::size_t bytes) {
  const Guard guard(lock_);
  blocks_->DrainCacheFor(bytes);
}

void Lane::ShrinkTables() {
  const Guard guard(lock_);
  blocks_->ShrinkTables();
  if (notes_.bucket_count() / 8 > notes_.size() + 64) notes_.rehash(0);
  USMM_INVARIANT(blocks_->IsConsistent());
}

std::size_t Lane::held_bytes() const {
  std::size_t held = 0;
  for (const Zone zone : kAllZones) held += held_bytes_[zone];
  return held;
}

std::size_t Lane::graph_bytes() const {
  const bool of_living_graph = in_graph() && !Now(stream()->timeline).passed();
  return inbox_.graph_bytes() + (of_living_graph ? free_bytes() : 0);
}

}  // namespace usmm::internal
