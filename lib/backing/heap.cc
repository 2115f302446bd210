#include "lib/backing/heap.h"

#include <algorithm>
#include <utility>

#include "lib/base/try.h"

namespace usmm::internal {

Heap::Heap(Backend& backend, const Options& options, Mutex& mutex,
           std::function<void(Range)> on_acquire, std::function<void(Range)> on_release)
    : stock_{{}, std::move(on_acquire), std::move(on_release), mutex},
      slabs_(PlainMemory(backend, options.kind, options.shareable), stock_),
      pages_only_(options.backing == Backing::kPages),
      free_waits_(backend.free_waits()) {
  PageMapper* mapper = backend.page_mapper(options.kind);
  if (mapper == nullptr || options.shareable || options.backing == Backing::kSlabs) return;
  if (pages_only_ || mapper->recommended()) {
    pages_.emplace(backend, *mapper, options.capacity, stock_);
  }
}

std::optional<Extent> Heap::Lend(const Need& need, std::size_t wanted) {
  Range source = stock_.idle.Widen({need.tail.end, need.tail.end});
  source.begin = need.tail.end;
  Address block = AlignUp(need.tail.begin, need.alignment);
  if (source.empty() || block + need.bytes > source.end) {
    const std::optional<Range> fit =
        stock_.idle.BestFit(need.bytes, need.alignment, pages_ ? pages_->frontier() : 0);
    if (!fit) return std::nullopt;
    block = AlignUp(fit->begin, need.alignment);
    source = {block, fit->end};
  }
  const Address end = AlignUp(std::max(block + need.bytes, source.begin + wanted), kGranule);
  const Range loan = {source.begin, std::min(source.end, end)};
  stock_.idle.Erase(loan);
  return ExtentOf(loan);
}

Result<void> Heap::Grow(const Need& need, std::size_t limit, bool tight) {
  Result<void> grown = GrowEitherSupply(need, {reserved_bytes(), limit, tight});
  Recount();
  return grown;
}

Result<void> Heap::GrowEitherSupply(const Need& need, const Allowance& allowance) {
  if (pages_ && (pages_only_ || allowance.limit >= pages_->granularity())) {
    Result<void> grown = pages_->Grow(need, allowance);
    pages_work_ |= grown.ok();
    const bool cannot_map = grown.code() == ErrorCode::kUnsupported ||
                            (!pages_work_ && grown.code() != ErrorCode::kOutOfMemory);
    if (pages_only_ || !cannot_map) return grown;
  }
  return slabs_.Grow(need, allowance);
}

Result<std::size_t> Heap::Release(std::size_t bytes, bool may_wait) {
  const std::size_t before = reserved_bytes();
  Result<void> released = pages_ ? pages_->Release(bytes) : Result<void>();
  Recount();
  if (released && (may_wait || !free_waits_)) {
    released = slabs_.Release(SaturatingSub(bytes, before - reserved_bytes()));
    Recount();
  }
  USMM_TRY(released);
  return before - reserved_bytes();
}

Result<void> Heap::SetPeerAccess(const std::shared_ptr<Backend>& peer, bool allowed) {
  return pages_ ? pages_->SetPeerAccess(peer, allowed) : Result<void>();
}

void Heap::Recount() {
  reserved_bytes_ = slabs_.reserved_bytes() + (pages_ ? pages_->reserved_bytes() : 0);
  peak_reserved_bytes_ = std::max(peak_reserved_bytes(), reserved_bytes());
}

}  // namespace usmm::internal
