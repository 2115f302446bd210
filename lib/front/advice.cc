#include "lib/front/advice.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "absl/cleanup/cleanup.h"
#include "lib/base/host_heap.h"
#include "lib/base/system.h"
#include "lib/base/try.h"
#include "lib/front/pool_state.h"

namespace usmm::internal {
namespace {

std::optional<Advice> Opposite(Advice advice) {
  switch (advice) {
    case Advice::kSetReadMostly:
      return Advice::kClearReadMostly;
    case Advice::kSetPreferredDevice:
    case Advice::kSetPreferredHost:
      return Advice::kClearPreferred;
    case Advice::kSetAccessedByDevice:
      return Advice::kClearAccessedByDevice;
    case Advice::kSetAccessedByHost:
      return Advice::kClearAccessedByHost;
    case Advice::kSetNonCoherent:
      return Advice::kClearNonCoherent;
    default:
      return std::nullopt;
  }
}

// The pages that `range` touches, less those that the block shares with others.
Range OwnPages(const Block& block, Range range) {
  const std::size_t page = system::PageSize();
  return {std::max(AlignDown(range.begin, page), AlignUp(block.range.begin, page)),
          std::min(AlignUp(range.end, page), AlignDown(block.range.end, page))};
}

Result<void> Send(const Block& block, Range pages, Advice advice) {
  return PoolOf(block).device().backend().transfers().Advise(ToPointer(pages.begin), pages.size(),
                                                             advice);
}

}  // namespace

Result<void> GiveAdvice(const Block& block, Range range, Advice advice) {
  const Range pages = OwnPages(block, range);
  if (pages.empty()) return {};
  const std::optional<Advice> opposite = Opposite(advice);
  const std::uint32_t bit = opposite ? 1U << static_cast<int>(*opposite) : 0;
  if (bit == 0 || (block.notes != nullptr && (block.notes->advice_to_clear & bit) != 0)) {
    return Send(block, pages, advice);
  }
  // Noted first, since that can fail for the heap. A driver that refuses the advice would refuse to
  // clear it too, and so keep the block from ever being reused.
  Allocator& allocator = PoolOf(block).allocator();
  USMM_TRY(
      allocator.Annotate(block.range.begin, [&](Notes& notes) { notes.advice_to_clear |= bit; }));
  absl::Cleanup take_back = [&] {
    IfHeapAllows([&] {
      (void)allocator.Annotate(block.range.begin,
                               [&](Notes& notes) { notes.advice_to_clear &= ~bit; });
    });
  };
  USMM_TRY(Send(block, pages, advice));
  std::move(take_back).Cancel();
  return {};
}

Result<void> ClearAdvice(const Block& block) {
  if (block.notes == nullptr) return {};
  for (std::uint32_t left = block.notes->advice_to_clear; left != 0; left &= left - 1) {
    const Result<void> cleared =
        Send(block, OwnPages(block, block.range), static_cast<Advice>(std::countr_zero(left)));
    if (cleared.code() != ErrorCode::kDriverGone) USMM_TRY(cleared);
  }
  return {};
}

}  // namespace usmm::internal
