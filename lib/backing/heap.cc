#include "lib/backing/heap.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "lib/base/try.h"

namespace usmm::internal {

Heap::Heap(Backend& backend, const Options& options, MemoryEvents events)
    : supply_mutex(backend.survives_fork_and_exit()),
      events_(std::move(events)),
      idle_(backend.survives_fork_and_exit()),
      slabs_(backend, options.kind, options.shareable, idle_, events_),
      pages_only_(options.backing == Backing::kPages) {
  PageMapper* mapper = backend.page_mapper(options.kind);
  if (mapper == nullptr || options.shareable || options.backing == Backing::kSlabs) return;
  if (!pages_only_ && !mapper->recommended()) return;
  pages_.emplace(backend, *mapper, options.capacity, idle_, events_);
  maps_pages_ = true;
  can_map_twice_ = mapper->can_map_twice();
}

Result<std::size_t> Heap::Grow(const Need& need, Allowance allowance, const Holdings& holdings,
                               std::vector<Range>& gained) {
  const absl::Cleanup recount = [this] {
    supply_mutex.AssumeHeld();
    Recount();
  };
  slabs_.NoteFinishedFree();
  allowance.reserved = CountReserved();
  allowance.headroom = std::min(allowance.headroom, allowance.room());
  if (pages_ && (pages_only_ || allowance.limit >= pages_->granularity())) {
    Result<std::size_t> moved = pages_->Grow(need, allowance, holdings, gained);
    pages_work_ |= moved.ok();
    const bool cannot_map = moved.code() == ErrorCode::kUnsupported ||
                            (!pages_work_ && moved.code() != ErrorCode::kOutOfMemory);
    maps_pages_ = pages_only_ || !cannot_map;
    if (maps_pages_) return moved;
    allowance.reserved = CountReserved();
  }
  maps_pages_ = false;
  USMM_TRY(slabs_.Grow(need, allowance, gained));
  return std::size_t{0};
}

Result<std::size_t> Heap::Release(std::size_t bytes, bool may_wait) {
  const std::size_t before = reserved_bytes();
  const absl::Cleanup recount = [this] {
    supply_mutex.AssumeHeld();
    Recount();
  };
  slabs_.NoteFinishedFree();
  if (pages_) USMM_TRY(pages_->Release(bytes));
  if (may_wait || !slabs_.free_waits()) {
    USMM_TRY(slabs_.Release(SaturatingSub(bytes, before - CountReserved())));
  }
  return before - CountReserved();
}

void Heap::Abandon() const {
  if (pages_) pages_->table().Abandon();
  slabs_.Abandon();
}

Result<void> Heap::SetPeerAccess(const std::shared_ptr<Backend>& peer, bool allowed) {
  return pages_ ? pages_->table().SetPeerAccess(peer, allowed) : Result<void>();
}

std::size_t Heap::CountReserved() const {
  return slabs_.reserved_bytes() + (pages_ ? pages_->table().bytes() : 0);
}

void Heap::Recount() {
  constexpr std::size_t kMostOldAddressesPerByte = 16;
  reserved_bytes_ = CountReserved();
  too_many_old_addresses_ =
      pages_ && pages_->table().old_address_bytes() > kMostOldAddressesPerByte * reserved_bytes();
  peak_reserved_bytes_ = std::max(peak_reserved_bytes(), reserved_bytes());
}

}  // namespace usmm::internal
