// How one lane's free memory serves another: whole granules are recalled to the heap, and smaller
// holes take the other's block as a guest.

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "lib/arena/arena.h"
#include "lib/arena/waste_rule.h"
#include "lib/base/try.h"

namespace usmm::internal {
namespace {

constexpr std::size_t kWholePage = 2 * kMiB;

// A guest has no hits, so a stream that goes on allocating soon gets memory of its own, and a lane
// with much memory is not disturbed by any.
constexpr std::size_t kMostBlocksSentAway = 64;
constexpr std::size_t kLargestHost = 512 * kKiB;

// Whether usmm may have seen the last of a stream.
bool MayBeDead(const StreamState* stream) {
  return stream != nullptr &&
         (stream->closed || stream->is_bare() || stream->type == StreamState::Type::kCapture);
}

Address TryHost(Lane& host, const Request& request, Points& busy) {
  host.Collect();
  if (host.free_bytes() < request.bytes) return 0;
  Poll(host.LastFree());
  return host.AllocateGuest(request, busy);
}

}  // namespace

// It looks only at lanes that have freed something since it last did, so its cost is at most in
// proportion to the frees, however many lanes there are.
Result<Address> Arena::Reclaim(const Request& request, bool from_any_zone) {
  Lane::Queue& donors = lanes_.commons().donors;
  for (bool first_round = true;; first_round = false) {
    Points awaited;
    {
      const Lock lock(mutex_);
      Lane& lane = lanes_.Open(request.stream_state());
      for (std::size_t left = donors.size(); left > 0; --left) {
        Lane& donor = *donors.Pop();
        absl::Cleanup look_again = [&] { donor.OfferAsDonor(); };
        donor.Collect();
        donor.ListAwaited(awaited);
        if (&donor == &lane) continue;
        TakeSurplus(donor);
        if (donor.pending_bytes() == 0) std::move(look_again).Cancel();
      }
      CollectRecalled();
      if (request.attempt == Request::Attempt::kFirst) GiveBack(lane);
      recalled_.ListAwaited(awaited);  // It can throw, so it comes before a block is placed.
      Result<Address> block = Borrow(lane, request, from_any_zone);
      if (IsSettled(block) || !first_round || awaited.empty()) return block;
    }
    LetFencesFinish(std::move(awaited));
  }
}

void Arena::TakeSurplus(Lane& donor) {
  if (donor.free_bytes() < kGranule) return;
  Recall(donor, kLargeZone, kGranule);
  const bool closed = donor.stream() != nullptr && donor.stream()->closed;
  const std::size_t working =
      closed ? 0 : WorkingBytes(donor.live_blocks(), donor.held_bytes(kSmallZone));
  Recall(donor, kSmallZone, donor.free_bytes() > working ? kGranule : kWholePage);
}

void Arena::Recall(Lane& lane, Zone zone, std::size_t at_least) {
  if (lane.held_bytes(zone) == 0 || lane.free_bytes() < at_least) return;
  for (const auto recall : {&Lane::RecallFenced, &Lane::Recall}) {
    Deferred<Range>::Node node = NewNode<Deferred<Range>::Batches>();
    Deferred<Range>::Batch& batch = node.mapped();
    (lane.*recall)(zone, at_least, batch);
    if (batch.items.empty()) continue;
    const absl::Cleanup keep_the_rest = [&] {
      if (!batch.items.empty()) recalled_.Add(std::move(node));
    };
    Poll(batch.after);
    for (; !batch.items.empty() && AllPassed(batch.after); batch.items.pop_back()) {
      heap_.idle().Insert(batch.items.back());
      batch.bytes -= batch.items.back().size();
    }
  }
}

void Arena::RecallAllOf(Lane& lane) {
  lane.Collect();
  for (const Zone zone : kAllZones) Recall(lane, zone, kGranule);
}

void Arena::RecallAll(const Lane* except) {
  CollectRecalled();
  for (Lane* lane : lanes_.all()) {
    if (lane != except) RecallAllOf(*lane);
  }
}

void Arena::CollectRecalled() {
  if (recalled_.bytes() == 0) return;
  Points awaited;
  recalled_.ListAwaited(awaited);
  Poll(awaited);
  recalled_.Drain(AllPassed, [&](Range range, const Points&) {
    heap_.idle().Insert(range);
    return range.size();
  });
}

bool Arena::IsFarTooLarge() const {
  return heap_.reserved_bytes() > FarTooManyBytes(lanes_.peak_live_bytes());
}

void Arena::LetFencesFinish(Points points) const {
  const bool far_too_large = IsFarTooLarge();
  const auto is_left_alone = [&](const Point& point) {
    return point.passed() || point.timeline->source() == Timeline::Source::kGraph ||
           (!far_too_large && point.timeline->IsUnfenced(point.tick));
  };
  points.erase(std::remove_if(points.begin(), points.end(), is_left_alone), points.end());
  // A failure leaves the memory pending. Whoever has to wait for it reports why.
  (void)AwaitAll(points, kNoWait);
}

Address Arena::PlaceAsGuest(Lane& lane, const Request& request) {
  const StreamState* stream = lane.stream();
  if (request.bytes > kGranule / 2 || lane.held_bytes(kSmallZone) > 0 ||
      lane.blocks_sent_away >= kMostBlocksSentAway ||
      (stream != nullptr && stream->type == StreamState::Type::kCapture)) {
    return 0;
  }
  // A host that cannot serve leaves the queue, so the cost is at most in proportion to the loans.
  while (Lane* host = lanes_.commons().hosts.Pop()) {
    Points busy;
    if (host->held_bytes(kSmallZone) > kLargestHost || host->held_bytes(kSmallZone) == 0) continue;
    if (const Address block = TryHost(*host, request, busy)) {
      host->OfferAsHost();
      lane.blocks_sent_away += 1;
      return block;
    }
  }
  return 0;
}

Address Arena::PlaceInAnyHole(Lane& lane, const Request& request) {
  for (const Zone zone : kAllZones) {
    if (const Address block = lane.Allocate(this, request, zone)) return block;
  }
  busy_holes_.clear();
  // It goes on from the last host, so that a run of such requests does not search all lanes each.
  const std::vector<Lane*>& lanes = lanes_.all();
  for (std::size_t tried = 0; tried < lanes.size(); ++tried, ++next_host_) {
    Lane& host = *lanes[next_host_ % lanes.size()];
    if (&host == &lane) continue;
    if (const Address block = TryHost(host, request, busy_holes_)) {
      busy_holes_.clear();
      return block;
    }
  }
  return 0;
}

// A lane that holds nothing can gain nothing without one of the two mutexes.
void Arena::RetireSpentLanes() {
  constexpr std::size_t kFewest = 16;
  for (Lane* lane : lanes_.all()) {
    if (MayBeDead(lane->stream()) && lane->live_blocks() == 0) RecallAllOf(*lane);
  }
  lanes_.RemoveIf(
      [](const Lane& lane) { return lane.held_bytes() == 0 && MayBeDead(lane.stream()); });
  retire_at_ = 2 * lanes_.all().size() + kFewest;
}

}  // namespace usmm::internal
