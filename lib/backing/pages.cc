#include "lib/backing/pages.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "lib/base/host_heap.h"
#include "lib/base/try.h"

namespace usmm::internal {
namespace {

// The page of small blocks, and what growth is rounded to: a huge page of the CPU's.
constexpr std::size_t kStep = 2 * kMiB;

constexpr std::size_t kBytesBetweenLooks = 512 * kMiB;

template <typename T>
void SortByAddress(std::vector<T>& items) {
  std::ranges::sort(items, {}, [](const T& item) { return item.range.begin; });
}

}  // namespace

Pages::Pages(Backend& backend, PageMapper& mapper, std::size_t capacity, IdleMemory& idle,
             const MemoryEvents& events)
    : backend_(backend),
      mapper_(mapper),
      granularity_(std::max(mapper.granularity(), kGranule)),
      capacity_(capacity),
      idle_(idle),
      addresses_(mapper, granularity_),
      table_(mapper, events) {}

Pages::~Pages() {
  addresses_.RemoveIf([&](Range region) { return table_.IsVacant(region); });
}

Result<std::size_t> Pages::Grow(const Need& need, const Allowance& allowance,
                                const Holdings& holdings, std::vector<Range>& gained) {
  CheckInvariants();
  // Addresses that will not unmap are passed over. A trim reports why.
  (void)table_.UnmapOldAddresses();
  std::vector<Piece> movable;
  if (allowance.headroom < need.bytes + 2 * granularity_) {
    movable = FreePieces(holdings.surrender ? &holdings : nullptr);
  }
  USMM_ASSIGN(const PagePlan plan, Plan(need, allowance, holdings, movable));

  // New pages come first, so that nothing has moved if the device turns out to be full.
  USMM_TRY(CreatePages(plan.growth, ChoosePageSize(need, allowance), gained));
  for (const Range& range : plan.growth) {
    if (need.zone == kSmallZone && !allowance.tight) {
      mapper_.ExpectDenseUse(ToPointer(range.begin), range.size());
    }
  }
  for (const PagePlan::Move& move : plan.moves) {
    USMM_TRY(MovePage(move, movable, holdings, gained));
  }
  const Range window = {AlignDown(plan.window.begin, kGranule), AlignUp(plan.window.end, kGranule)};
  for (const Range& idle : idle_.Ranges(need.zone)) {
    if (!idle.Overlaps(window)) continue;
    ReserveFor(gained, gained.size() + 1);
    if (idle_.Take(idle.Clip(window))) gained.push_back(idle.Clip(window));
  }
  return plan.moves.size();
}

Result<PagePlan> Pages::Plan(const Need& need, const Allowance& allowance, const Holdings& holdings,
                             const std::vector<Piece>& movable) {
  const std::vector<SparePage> spare = SparePagesIn(movable);
  std::size_t spare_bytes = 0;
  std::size_t largest_spare = 0;
  for (const SparePage& page : spare) {
    spare_bytes += page.range.size();
    largest_spare = std::max(largest_spare, page.range.size());
  }
  std::vector<Span> spans = SpansFor(need.zone, holdings);
  std::optional<PagePlan> plan = PlanPages(need, spans, spare, allowance.headroom, granularity_);
  if (!plan) {
    if (need.bytes > allowance.room() + spare_bytes) {
      return NoRoom(need.bytes - spare_bytes, allowance);
    }
    IdleMemory::RegionNodes nodes;
    const Need with_overhang = {need.bytes + largest_spare, need.alignment, need.zone};
    USMM_ASSIGN(const Range region, addresses_.Extend(with_overhang, allowance.limit));
    idle_.AddRegion(region, need.zone, std::move(nodes));
    spans = {{region, /*vacant=*/true}};
    plan = PlanPages(need, spans, spare, allowance.headroom, granularity_);
  }
  if (plan->growth_bytes > allowance.room()) return NoRoom(plan->growth_bytes, allowance);
  if (!plan->growth.empty() && !allowance.tight) ShapeLastPage(need, *plan, spans, allowance);
  return *std::move(plan);
}

void Pages::ShapeLastPage(const Need& need, PagePlan& plan, const std::vector<Span>& spans,
                          const Allowance& allowance) const {
  Range& last = plan.growth.back();
  if (last.end < plan.window.end) return;
  // Where the granularity is finer than a step, growth is rounded up if there is room.
  const auto vacant = std::ranges::find_if(
      spans, [&](const Span& span) { return span.range.Contains(last.begin); });
  const std::size_t step = std::min(need.zone == kSmallZone ? allowance.small_page : kStep,
                                    std::bit_floor(allowance.limit / 16 + 1));
  const std::size_t room = AlignDown(allowance.room() - plan.growth_bytes, granularity_);
  last.end = std::min({AlignUp(last.end, step), vacant->range.end, last.end + room});

  // The next block begins in the rest of this page, and may outlive this one. So the page is small.
  const Range shared = {last.end - std::max(kStep, granularity_), last.end};
  if (need.zone == kSmallZone || last.size() < 4 * shared.size() || last.end == plan.window.end)
    return;
  last.end = shared.begin;
  plan.growth.push_back(shared);
}

std::vector<Pages::Piece> Pages::FreePieces(const Holdings* holdings) const {
  std::vector<Piece> pieces;
  for (const Zone zone : kAllZones) {
    for (const Range& range : idle_.Ranges(zone)) pieces.push_back({range, std::nullopt});
    if (holdings == nullptr) continue;
    for (const Range& range : holdings->free[zone]) {
      if (!range.Granules().empty()) pieces.push_back({range.Granules(), zone});
    }
  }
  SortByAddress(pieces);
  return pieces;
}

std::vector<SparePage> Pages::SparePagesIn(const std::vector<Piece>& pieces) const {
  std::vector<SparePage> spare;
  for (auto piece = pieces.begin(); piece != pieces.end();) {
    Range hole = {piece->range.begin, piece->range.begin};
    for (; piece != pieces.end() && piece->range.begin <= hole.end; ++piece) {
      hole.end = std::max(hole.end, piece->range.end);
    }
    if (hole.size() < granularity_) continue;
    for (const Range& page : table_.PagesWithin(hole)) spare.push_back({page, hole.size()});
  }
  return spare;
}

std::vector<Span> Pages::SpansFor(Zone zone, const Holdings& holdings) const {
  std::vector<Span> spans;
  const std::vector<Range> idle = idle_.Ranges(zone);
  for (const AddressSpace::Region& region : addresses_.regions()) {
    if (region.zone != zone) continue;
    for (const Range& range : table_.VacantWithin(region.range)) spans.push_back({range, true});
    // The pool may have slabs too, and no block can span two of those.
    for (const std::vector<Range>* free : {&idle, &holdings.free[zone]}) {
      for (const Range& range : *free) {
        if (region.range.Contains(range.begin)) spans.push_back({range});
      }
    }
  }
  SortByAddress(spans);
  // Another thread may have recalled some of the holdings since they were listed.
  Address end = 0;
  std::erase_if(spans, [&](const Span& span) {
    if (span.range.begin < end) return true;
    end = span.range.end;
    return false;
  });
  return spans;
}

// A driver call costs the same for a page of any size, but one live byte pins a whole page. So a
// page is sized by the request that it is made for, and is smaller where every byte counts or
// memory ends up in many pieces. docs/design.md has the table.
std::size_t Pages::ChoosePageSize(const Need& need, const Allowance& allowance) {
  if (mapped_since_look_ >= kBytesBetweenLooks) {
    const Result<std::size_t> free = backend_.FreeBytes();
    attainable_ = free ? allowance.reserved + *free : capacity_;
    mapped_since_look_ = 0;
  }
  const std::size_t reach = std::min(attainable_, allowance.limit);
  const bool roomy = allowance.limit == capacity_ && reach > allowance.reserved + capacity_ / 3;
  const std::size_t least = need.zone == kSmallZone ? allowance.small_page : kStep;
  std::size_t bytes =
      std::min(std::max(need.bytes, least), std::clamp(need.bytes / 16, 16 * kMiB, 128 * kMiB));
  if (!roomy) bytes = std::min(bytes, std::clamp(need.bytes / 64, reach / 4096, reach / 256));
  if (allowance.scattered) bytes = std::min(bytes, 8 * kMiB);
  if (allowance.tight) bytes = std::min(bytes, (allowance.reserved + need.bytes) / 4096);
  return std::max(granularity_, std::bit_floor(bytes));
}

// After a failure, `gained` keeps only the pages that would not go back.
Result<void> Pages::CreatePages(const std::vector<Range>& ranges, std::size_t page_size,
                                std::vector<Range>& gained) {
  const std::size_t first = gained.size();
  absl::Cleanup undo = [&] {
    mapped_since_look_ = kUnlimited;
    const auto goes_back = [&](Range page) {
      return Succeeds([&] { return table_.Release(page.begin); });
    };
    const auto created = gained.begin() + static_cast<std::ptrdiff_t>(first);
    gained.erase(std::remove_if(created, gained.end(), goes_back), gained.end());
  };
  for (const Range& range : ranges) {
    for (Address begin = range.begin; begin < range.end; begin += page_size) {
      const Range page = {begin, std::min(begin + page_size, range.end)};
      ReserveFor(gained, gained.size() + 1);
      USMM_TRY(table_.Create(page));
      gained.push_back(page);
      mapped_since_look_ += page.size();
    }
  }
  std::move(undo).Cancel();
  return {};
}

// The page's pieces wait in `gained` until it has moved, so that no failure loses them. If another
// thread has taken one, the page stays, and the caller finds that its need is not met yet.
Result<void> Pages::MovePage(const PagePlan::Move& move, const std::vector<Piece>& pieces,
                             const Holdings& holdings, std::vector<Range>& gained) {
  const std::size_t first = gained.size();
  Points after;
  auto piece = std::ranges::partition_point(
      pieces, [&](const Piece& other) { return other.range.end <= move.page.begin; });
  for (Address next = move.page.begin; next < move.page.end; ++piece) {
    if (piece == pieces.end() || piece->range.begin > next) return {};
    const Range part = piece->range.Clip({next, move.page.end});
    if (part.empty()) continue;
    ReserveFor(gained, gained.size() + 1);
    if (piece->held_in) {
      std::optional<Points> points = holdings.surrender(part, *piece->held_in);
      if (!points) return {};
      after = *std::move(points);
    } else if (!idle_.Take(part)) {
      return {};
    }
    gained.push_back(part);
    next = part.end;
  }
  const absl::Cleanup update = [&] {
    if (table_.HasPageAt(move.page.begin)) return;
    gained.resize(first);
    if (table_.HasPageAt(move.to)) gained.push_back({move.to, move.to + move.page.size()});
  };
  return table_.Move(move.page.begin, move.to, after);
}

Result<void> Pages::Release(std::size_t bytes) {
  CheckInvariants();
  const std::size_t goal = SaturatingSub(table_.bytes(), bytes);
  USMM_TRY(table_.UnmapOldAddresses());
  std::vector<SparePage> spare = SparePagesIn(FreePieces(nullptr));
  SortByPreference(spare);
  for (const SparePage& page : spare) {
    if (table_.bytes() <= goal) break;
    RangeSet::Node node = RangeSet::Node::New();
    if (!idle_.Take(page.range)) continue;
    const absl::Cleanup keep = [&] {
      if (table_.HasPageAt(page.range.begin)) idle_.Insert(page.range, std::move(node));
    };
    USMM_TRY(table_.Release(page.range.begin));
  }
  // After a reset the program still holds pointers, and no new block should get their addresses.
  if (backend_.WasReset()) return {};
  addresses_.RemoveIf([&](Range region) {
    if (!table_.IsVacant(region)) return false;
    idle_.RemoveRegion(region);
    return true;
  });
  return {};
}

// Ever more rarely, so that a large pool does not take quadratic time.
void Pages::CheckInvariants() {
  ++changes_;
  [[maybe_unused]] const bool due = changes_ < 256 || std::has_single_bit(changes_);
  USMM_INVARIANT(!due || table_.IsConsistent());
}

}  // namespace usmm::internal
