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

// How many lanes in a row may have only unfinished frees before the search gives up on the rest.
constexpr int kMostWaitersInVain = 32;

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

// It looks at the lanes that have freed something since it last did, and at a few whose frees were
// unfinished then. So its cost is in proportion to the frees, however many lanes there are.
Result<Address> Arena::Reclaim(const Request& request, bool from_any_zone) {
  Lane::Commons& commons = lanes_.commons();
  for (bool first_round = true;; first_round = false) {
    Points awaited;
    {
      const Lock lock(mutex_);
      Lane& lane = lanes_.Open(request.stream_state());
      // A lane that collects something becomes a donor.
      int in_vain = 0;
      for (std::size_t left = commons.waiters.size(); left > 0 && in_vain < kMostWaitersInVain;
           --left) {
        Lane& waiter = *commons.waiters.Pop();
        const absl::Cleanup look_again = [&] {
          if (waiter.pending_bytes() > 0) waiter.NoteAsWaiter();
        };
        in_vain = waiter.Collect(Reach::kNextFew) ? 0 : in_vain + 1;
        waiter.ListAwaited(awaited, Reach::kNextFew);
      }
      for (std::size_t left = commons.donors.size(); left > 0; --left) {
        Lane& donor = *commons.donors.Pop();
        absl::Cleanup look_again = [&] { donor.OfferAsDonor(); };
        donor.Collect(Reach::kNextFew);
        donor.ListAwaited(awaited, Reach::kNextFew);
        if (donor.pending_bytes() > 0) donor.NoteAsWaiter();
        if (&donor == &lane) continue;
        TakeSurplus(donor, awaited);
        std::move(look_again).Cancel();
      }
      CollectRecalled(Reach::kNextFew);
      if (request.attempt == Request::Attempt::kFirst) GiveBack(lane);
      recalled_.ListAwaited(
          awaited, Reach::kNextFew);  // It can throw, so it comes before a block is placed.
      Result<Address> block = Borrow(lane, request, from_any_zone);
      if (IsSettled(block) || !first_round || awaited.empty()) return block;
    }
    LetFencesFinish(std::move(awaited));
  }
}

void Arena::TakeSurplus(Lane& donor, Points& awaited) {
  bool gave = Recall(donor, kLargeZone);
  const bool closed = donor.stream() != nullptr && donor.stream()->closed;
  if (closed ||
      donor.free_bytes() > WorkingBytes(donor.live_blocks(), donor.held_bytes(kSmallZone))) {
    gave |= Recall(donor, kSmallZone);
  }
  if (!gave) return;
  for (Point& point : donor.LastFree()) awaited.push_back(std::move(point));
}

bool Arena::Recall(Lane& lane, Zone zone) {
  if (lane.held_bytes(zone) == 0 || lane.free_bytes() < kGranule) return false;
  bool any = false;
  for (const auto recall : {&Lane::RecallFenced, &Lane::Recall}) {
    Deferred<Range>::Node node = NewNode<Deferred<Range>::Batches>();
    Deferred<Range>::Batch& batch = node.mapped();
    (lane.*recall)(zone, batch);
    if (batch.items.empty()) continue;
    any = true;
    const absl::Cleanup keep_the_rest = [&] {
      if (!batch.items.empty()) recalled_.Add(std::move(node));
    };
    Poll(batch.after);
    for (; !batch.items.empty() && AllPassed(batch.after); batch.items.pop_back()) {
      heap_.idle().Insert(batch.items.back());
      batch.bytes -= batch.items.back().size();
    }
  }
  return any;
}

void Arena::RecallAllOf(Lane& lane) {
  lane.Collect();
  for (const Zone zone : kAllZones) Recall(lane, zone);
}

void Arena::RecallAll(const Lane* except) {
  CollectRecalled(Reach::kAll);
  for (Lane* lane : lanes_.all()) {
    if (lane != except) RecallAllOf(*lane);
  }
}

// With few queues in reach, it goes on to the next for as long as it finds something.
void Arena::CollectRecalled(Reach reach) {
  for (bool found = true; found && recalled_.bytes() > 0; found &= reach == Reach::kNextFew) {
    Points awaited;
    recalled_.ListAwaited(awaited, reach);
    Poll(awaited);
    found = false;
    const auto make_idle = [&](Range range, const Points&) {
      heap_.idle().Insert(range);
      found = true;
      return range.size();
    };
    recalled_.Drain(AllPassed, make_idle, reach);
  }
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
  if (request.bytes > kGranule / 2 || lane.held_bytes(kSmallZone) > 0 ||
      lane.blocks_sent_away >= kMostBlocksSentAway || lane.in_graph()) {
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
