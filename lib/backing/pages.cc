#include "lib/backing/pages.h"

#include <algorithm>
#include <bit>
#include <iterator>
#include <utility>

#include "lib/base/host_heap.h"
#include "lib/base/try.h"

namespace usmm::internal {
namespace {

// A driver call costs the same for a page of any size, but one live byte pins a whole page. So
// pages are a share of what the pool could reach: large while most of the device is to be had, and
// small once a cap, another program or the pool's own size suggests that they will have to move.
constexpr std::size_t kLargePagesInPool = 1024;
constexpr std::size_t kSmallPagesInPool = 4096;
constexpr std::size_t kLargestPage = 32 * kMiB;

// Small requests grow the pool by a step, which keeps the calls few and the overshoot small.
constexpr std::size_t kStepsInPool = 32;
constexpr std::size_t kSmallestStep = 2 * kMiB;
constexpr std::size_t kLargestStep = 8 * kMiB;

constexpr std::size_t kBytesBetweenLooks = 512 * kMiB;
constexpr std::size_t kAddressesPerByte = 4;

}  // namespace

Pages::Pages(Backend& backend, PageMapper& mapper, std::size_t capacity, Stock& stock)
    : backend_(backend),
      mapper_(mapper),
      granularity_(std::max(mapper.granularity(), kGranule)),
      capacity_(capacity),
      stock_(stock) {}

Pages::~Pages() {
  if (!pages_.empty()) return;
  for (const Range& range : reservations_) mapper_.Unreserve(ToPointer(range.begin), range.size());
}

Result<void> Pages::Grow(const Need& need, const Allowance& allowance) {
  std::optional<Range> plan = Plan(need);
  if (!plan) {
    if (need.bytes > allowance.room()) return NoRoom(need.bytes, allowance);
    USMM_TRY(ReserveAddresses(need));
    plan = Plan(need);
  }
  if (plan->empty()) return {};
  if (plan->size() > allowance.room()) return NoRoom(plan->size(), allowance);

  const std::size_t page_size = ChoosePageSize(plan->size(), allowance);
  if (!allowance.tight) {
    const std::size_t step =
        std::min({std::clamp(allowance.reserved / kStepsInPool, kSmallestStep, kLargestStep),
                  page_size, allowance.room(), unmapped_.Around(plan->begin).end - plan->begin});
    // Ending on a round address lets the system use huge pages.
    const Address round_end = AlignDown(plan->begin + step, std::max(kSmallestStep, granularity_));
    plan->end =
        std::max(plan->end,
                 round_end >= plan->end ? round_end : plan->begin + AlignDown(step, granularity_));
  }

  USMM_TRY(MapPages(*plan, page_size));
  if (need.bytes < kSmallestStep && !allowance.tight)
    mapper_.ExpectDenseUse(ToPointer(plan->begin), plan->size());
  mapped_since_look_ += plan->size();
  return {};
}

Result<void> Pages::MapPages(Range range, std::size_t page_size) {
  RangeSet::Node node = RangeSet::Node::New();
  Range mapped = {range.begin, range.begin};
  const absl::Cleanup finish = [&] {
    // All at once, so that no other thread takes the first pages while the last are mapped.
    if (!mapped.empty()) stock_.idle.Insert(mapped, std::move(node));
    if (mapped == range) return;
    mapped_since_look_ = kUnlimited;
    // A page that will not unmap stays in the stock, where a later trim finds it.
    IfHeapAllows([&] {
      for (Address undo = mapped.begin; undo < mapped.end; undo += page_size) (void)UnmapPage(undo);
    });
  };
  while (mapped != range) {
    const Address end = std::min(mapped.end + page_size, range.end);
    USMM_TRY(MapPage({mapped.end, end}));
    mapped.end = end;
  }
  return {};
}

std::optional<Range> Pages::Plan(const Need& need) const {
  std::optional<Range> best;
  for (const Range& hole : unmapped_.SmallestFirst()) {
    Range window = stock_.idle.Widen(hole);
    if (window.begin == need.tail.end && !stock_.idle.IsWall(window.begin)) {
      window.begin = need.tail.begin;
    }
    if (!window.Fits(need.bytes, need.alignment)) continue;
    const Address begin = AlignUp(window.begin, need.alignment);
    const Range missing = {std::max(hole.begin, AlignDown(begin, granularity_)),
                           std::min(hole.end, AlignUp(begin + need.bytes, granularity_))};
    if (missing.empty()) return Range();
    if (!best || missing.size() < best->size()) best = missing;
  }
  return best;
}

Result<void> Pages::ReserveAddresses(const Need& need) {
  const std::size_t least =
      AlignUp(need.bytes + SaturatingSub(need.alignment, granularity_), granularity_);
  ReserveFor(reservations_, reservations_.size() + 1);
  RangeSet::WallNodes idle_walls = RangeSet::NewWalls();
  RangeSet::WallNodes unmapped_walls = RangeSet::NewWalls();
  RangeSet::Node node = RangeSet::Node::New();
  for (std::size_t bytes = kAddressesPerByte * capacity_;; bytes /= 4) {
    bytes = std::max(least, AlignUp(bytes, granularity_));
    const Result<void*> base = mapper_.Reserve(bytes, std::max(granularity_, 2 * kMiB));
    if (base) {
      const Range reservation = {ToAddress(*base), ToAddress(*base) + bytes};
      reservations_.push_back(reservation);
      stock_.idle.AddRegion(reservation, std::move(idle_walls));
      unmapped_.AddRegion(reservation, std::move(unmapped_walls));
      unmapped_.Insert(reservation, std::move(node));
      return {};
    }
    if (bytes / 4 < std::max(least / 4 + 1, granularity_)) {
      Error error = base.error();
      error.code = ErrorCode::kUnsupported;
      return error;
    }
  }
}

std::size_t Pages::ChoosePageSize(std::size_t bytes, const Allowance& allowance) {
  if (mapped_since_look_ >= kBytesBetweenLooks) {
    const Result<std::size_t> free = stock_.Unlocked([this] { return backend_.FreeBytes(); });
    attainable_ = free ? allowance.reserved + *free : capacity_;
    mapped_since_look_ = 0;
  }
  const std::size_t reach =
      allowance.tight ? allowance.reserved + bytes : std::min(attainable_, allowance.limit);
  const bool roomy = !allowance.tight && reach > allowance.reserved + capacity_ / 3 &&
                     allowance.limit == capacity_;
  const std::size_t share = reach / (roomy ? kLargePagesInPool : kSmallPagesInPool);
  return std::max(granularity_, std::bit_floor(std::min(share, kLargestPage)));
}

Result<PageMapper::Page> Pages::CreatePage(Range range) const {
  void* address = ToPointer(range.begin);
  USMM_ASSIGN(const PageMapper::Page token, mapper_.Map(address, range.size()));
  absl::Cleanup unmap = [&] {
    IfHeapAllows([&] { (void)mapper_.Unmap(address, range.size(), token); });
  };
  for (const std::shared_ptr<Backend>& peer : peers_) {
    USMM_TRY(mapper_.SetPeerAccess(address, range.size(), *peer, true));
  }
  std::move(unmap).Cancel();
  return token;
}

Result<void> Pages::MapPage(Range range) {
  PageMap::node_type entry = NewNode<PageMap>();
  RangeSet::Node node = RangeSet::Node::New();
  USMM_ASSIGN(const PageMapper::Page token, stock_.Unlocked([&] { return CreatePage(range); }));
  entry.key() = range.begin;
  entry.mapped() = {range.end, token};
  pages_.insert(std::move(entry));
  mapped_bytes_ += range.size();
  unmapped_.Erase(range, std::move(node));
  stock_.on_acquire(range);
  return {};
}

Result<void> Pages::UnmapPage(Address begin) {
  const auto page = pages_.find(begin);
  const Range range = {begin, page->second.end};
  if (stock_.idle.Around(begin).end < range.end)
    return {};  // Lent out during an earlier unmapping.
  RangeSet::Node node = RangeSet::Node::New();
  USMM_TRY(stock_.Release(range, [&]() -> Result<bool> {
    USMM_TRY(mapper_.Unmap(ToPointer(begin), range.size(), page->second.token));
    return true;
  }));
  pages_.erase(page);
  mapped_bytes_ -= range.size();
  unmapped_.Insert(range, std::move(node));
  return {};
}

// Small holes go first, since they are the least likely to serve a request as they are. Each is
// emptied from the top, which keeps what remains of it in one piece.
Result<void> Pages::Release(std::size_t bytes) {
  const std::size_t goal = SaturatingSub(mapped_bytes_, bytes);
  for (const Range& hole : stock_.idle.SmallestFirst()) {
    for (Address below = hole.end; mapped_bytes_ > goal;) {
      const auto above = pages_.lower_bound(below);
      if (above == pages_.begin() || std::prev(above)->first < hole.begin) break;
      const auto page = std::prev(above);
      below = page->first;
      if (page->second.end <= hole.end) USMM_TRY(UnmapPage(below));
    }
  }
  return {};
}

Result<void> Pages::SetPeerAccess(const std::shared_ptr<Backend>& peer, bool allowed) {
  if (allowed) ReserveFor(peers_, peers_.size() + 1);
  USMM_TRY(stock_.Unlocked([&]() -> Result<void> {
    for (const auto& [begin, page] : pages_) {
      USMM_TRY(mapper_.SetPeerAccess(ToPointer(begin), page.end - begin, *peer, allowed));
    }
    return {};
  }));
  std::erase(peers_, peer);
  if (allowed) peers_.push_back(peer);
  return {};
}

}  // namespace usmm::internal
