// The rule's figures are repeated here on purpose, so that a change to usmm's own is noticed.
#include "tests/fuzz/api/waste_check.h"

#include <algorithm>
#include <cstdio>
#include <iterator>
#include <map>
#include <string>

#include "tests/fuzz/api/world.h"

namespace usmm::fuzz {
namespace {

constexpr std::size_t kSmallPage = 2 * kMiB;

std::uintptr_t AddressOf(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

}  // namespace

void WasteCheck::Allocated(const void* base, std::size_t size, std::uint64_t lane) {
  live_.emplace(AddressOf(base), Live{AddressOf(base) + size, lane});
  live_bytes_ += size;
  peak_ = std::max(peak_, live_bytes_);
}

void WasteCheck::Freed(const void* base) {
  const auto block = live_.find(AddressOf(base));
  live_bytes_ -= block->second.end - block->first;
  live_.erase(block);
}

void WasteCheck::NoteGraphUse(const void* base, std::size_t size, std::weak_ptr<const void> graph) {
  graph_uses_.push_back({AddressOf(base), AddressOf(base) + size, std::move(graph)});
}

void WasteCheck::AfterRequest(const Pool& pool, bool pages, const Request& request) {
  if (request.after.last_serial == request.before.last_serial) return;
  serials_.emplace_back(request.before.last_serial, request.after.last_serial);
  // Where a page cannot be mapped twice, a move is a release and a creation.
  const bool grew = !pages || request.after.held_bytes > request.before.held_bytes;
  if (grew && request.judged) Judge(pool, pages, request);
}

std::vector<sim::Piece> WasteCheck::OwnPieces() const {
  std::vector<sim::Piece> pieces = sim::Pieces();
  std::erase_if(pieces, [&](const sim::Piece& piece) {
    const auto made_by = std::ranges::partition_point(
        serials_, [&](const auto& serials) { return serials.second < piece.serial; });
    return made_by == serials_.end() || made_by->first >= piece.serial;
  });
  return pieces;
}

bool WasteCheck::HoldsBlock(const sim::Piece& piece) const {
  const auto next = live_.lower_bound(piece.end);
  return next != live_.begin() && std::prev(next)->second.end > piece.begin;
}

bool WasteCheck::ServesGraph(const sim::Piece& piece) const {
  return std::ranges::any_of(graph_uses_, [&](const GraphUse& use) {
    return use.begin < piece.end && piece.begin < use.end;
  });
}

// A lane's working holes can lie in a page that has none of its blocks.
std::size_t WasteCheck::WorkingBytes() const {
  constexpr std::size_t kGranule = kMiB / 16;
  std::map<std::uint64_t, std::size_t> blocks_in_lane;
  for (const auto& [begin, block] : live_) ++blocks_in_lane[block.lane];
  std::size_t bytes = 0;
  for (const auto& [lane, blocks] : blocks_in_lane) {
    bytes += (blocks * kGranule + kSmallPage - 1) / kSmallPage * kSmallPage;
  }
  return bytes;
}

std::size_t WasteCheck::PinnedBytes() const {
  std::size_t bytes = 0;
  for (const sim::Piece& piece : OwnPieces())
    bytes += HoldsBlock(piece) ? piece.end - piece.begin : 0;
  return bytes;
}

void WasteCheck::Judge(const Pool& pool, bool pages, const Request& request) {
  ++g_tally.growths;
  const std::vector<sim::Piece> pieces = OwnPieces();
  std::size_t reserved = 0;
  std::size_t reserved_before = 0;
  for (const sim::Piece& piece : pieces) {
    reserved += piece.end - piece.begin;
    if (piece.serial <= request.before.last_serial) reserved_before += piece.end - piece.begin;
  }
  const std::size_t slack = 2 * kSmallPage + request.alignment;
  if (reserved <= peak_ + std::max(peak_ / 25, 16 * kMiB) + slack) return;
  ++g_tally.growths_to_excuse;

  // A busy device frees no slab. And where a bare handle may be capturing unseen, usmm takes the
  // device to be busy until the pool is far too large. Any handle does that to a slab.
  const bool bare = pages ? met_bare_handle_ : request.bare_handles;
  const bool unfenced = bare && reserved_before <= 2 * peak_ + 256 * kMiB;
  const bool unfinished = request.before.busy || unfenced;
  if (unfinished && !pages) return;

  // usmm's own figures say how much waits, but count only while there is something to wait for.
  std::erase_if(graph_uses_, [](const GraphUse& use) { return use.graph.expired(); });
  const PoolStats stats = pool.stats();
  const bool moves_busy_pages = sim::LoadedDriver().cuda();
  if (unfinished && !moves_busy_pages) return;
  const bool waits = unfinished && stats.pending_bytes > 0;
  std::size_t excused =
      (waits ? stats.pending_bytes : 0) + (graph_uses_.empty() ? 0 : stats.graph_bytes);
  std::size_t idle = 0;
  std::size_t idle_in_small_pieces = 0;
  std::uintptr_t end_of_run = 0;
  for (const sim::Piece& piece : pieces) {
    if (HoldsBlock(piece) || ServesGraph(piece) || (waits && piece.in_use)) continue;
    const std::size_t bytes = piece.end - piece.begin;
    idle += bytes;
    // What is pending seldom begins and ends with a page.
    if (waits && piece.begin != end_of_run) excused += 2 * bytes;
    end_of_run = piece.end;
    if (!pages || bytes <= kSmallPage) idle_in_small_pieces += bytes;
  }
  excused += std::min(WorkingBytes(), idle_in_small_pieces);
  // Large pages may not fit the gap that had to be filled, and be too few to serve by themselves.
  excused += std::min(idle - idle_in_small_pieces, request.bytes);
  if (idle <= excused + slack) return;
  for (const sim::Piece& piece : pieces) {
    std::printf("%#jx + %s%s%s%s\n", std::uintmax_t{piece.begin},
                FormatSize(piece.end - piece.begin).c_str(), HoldsBlock(piece) ? ", live" : "",
                piece.in_use ? ", in use" : "",
                piece.serial > request.before.last_serial ? ", new" : "");
  }
  Found("the waste rule is broken: a pool grew to " + FormatSize(reserved) + " for a peak of " +
        FormatSize(peak_) + " (it says " + FormatSize(stats.peak_live_bytes) + "), with " +
        FormatSize(idle) + " in idle " + (pages ? "pages" : "slabs") + " of which " +
        FormatSize(excused) + " is excused; " + FormatSize(stats.pending_bytes) +
        " is pending, and work is " + (request.before.busy ? "unfinished" : "finished"));
}

}  // namespace usmm::fuzz
