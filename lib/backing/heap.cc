#include "lib/backing/heap.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "lib/base/try.h"

namespace usmm::internal {

Heap::Heap(Backend& backend, const Options& options, Mutex& mutex,
           std::function<void(Range)> on_acquire, std::function<void(Range)> on_release)
    : stock_{{}, std::move(on_acquire), std::move(on_release), mutex},
      slabs_(backend, options.kind, options.shareable, stock_),
      pages_only_(options.backing == Backing::kPages) {
  PageMapper* mapper = backend.page_mapper(options.kind);
  if (mapper == nullptr || options.shareable || options.backing == Backing::kSlabs) return;
  if (pages_only_ || mapper->recommended()) {
    pages_.emplace(backend, *mapper, options.capacity, stock_);
  }
}

Result<bool> Heap::Lend(const Need& need, std::size_t wanted,
                        absl::FunctionRef<Result<void>(const Extent&)> borrower) {
  Range source = stock_.idle.Widen({need.tail.end, need.tail.end});
  source.begin = need.tail.end;
  Address block = AlignUp(need.tail.begin, need.alignment);
  if (source.empty() || block + need.bytes > source.end) {
    const std::optional<Range> fit =
        stock_.idle.BestFit(need.bytes, need.alignment, pages_ ? pages_->frontier() : 0);
    if (!fit) return false;
    block = AlignUp(fit->begin, need.alignment);
    source = {block, fit->end};
  }
  const Address end = AlignUp(std::max(block + need.bytes, source.begin + wanted), kGranule);
  const Range loan = {source.begin, std::min(source.end, end)};
  RangeSet::Node node = stock_.idle.Erase(loan);
  absl::Cleanup undo = [&] { stock_.idle.Insert(loan, std::move(node)); };
  USMM_TRY(borrower(ExtentOf(loan)));
  std::move(undo).Cancel();
  return true;
}

Result<void> Heap::Grow(const Need& need, std::size_t limit, bool tight) {
  const absl::Cleanup recount = [this] { Recount(); };
  slabs_.NoteFinishedFree();
  return GrowEitherSupply(need, {CountReserved(), limit, tight});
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
  const absl::Cleanup recount = [this] { Recount(); };
  slabs_.NoteFinishedFree();
  if (pages_) USMM_TRY(pages_->Release(bytes));
  if (may_wait || !slabs_.free_waits()) {
    USMM_TRY(slabs_.Release(SaturatingSub(bytes, before - CountReserved())));
  }
  return before - CountReserved();
}

void Heap::Abandon() const {
  if (pages_) pages_->ForEach(stock_.on_release);
  slabs_.ForEach(stock_.on_release);
}

Result<void> Heap::SetPeerAccess(const std::shared_ptr<Backend>& peer, bool allowed) {
  return pages_ ? pages_->SetPeerAccess(peer, allowed) : Result<void>();
}

std::size_t Heap::CountReserved() const {
  return slabs_.reserved_bytes() + (pages_ ? pages_->reserved_bytes() : 0);
}

void Heap::Recount() {
  reserved_bytes_ = CountReserved();
  peak_reserved_bytes_ = std::max(peak_reserved_bytes(), reserved_bytes());
}

}  // namespace usmm::internal
