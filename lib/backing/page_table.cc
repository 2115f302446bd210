#include "lib/backing/page_table.h"

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "lib/base/checks.h"
#include "lib/base/host_heap.h"
#include "lib/base/try.h"

namespace usmm::internal {

Result<void> PageTable::Map(Range range, PageMapper::Page page) {
  USMM_INVARIANT(!mapped_.Overlaps(range));
  RangeSet::Node node = RangeSet::Node::New();
  void* address = ToPointer(range.begin);
  USMM_TRY(mapper_.Map(address, range.size(), page));
  absl::Cleanup unmap = [&] { IfHeapAllows([&] { (void)mapper_.Unmap(address, range.size()); }); };
  for (const std::shared_ptr<Backend>& peer : peers_) {
    USMM_TRY(mapper_.SetPeerAccess(address, range.size(), *peer, true));
  }
  std::move(unmap).Cancel();
  mapped_.Insert(range, std::move(node));
  events_.on_acquire(range);
  return {};
}

Result<void> PageTable::Unmap(Range range) {
  RangeSet::Node node = RangeSet::Node::New();
  events_.on_release(range);
  absl::Cleanup keep = [&] { events_.on_acquire(range); };
  USMM_TRY(mapper_.Unmap(ToPointer(range.begin), range.size()));
  std::move(keep).Cancel();
  mapped_.Erase(range, std::move(node));
  return {};
}

Result<void> PageTable::Create(Range at) {
  Pages::node_type entry = NewNode<Pages>();
  USMM_ASSIGN(const PageMapper::Page handle, mapper_.Create(at.size()));
  absl::Cleanup release = [&] { mapper_.Release(handle, at.size()); };
  USMM_TRY(Map(at, handle));
  std::move(release).Cancel();
  entry.key() = at.begin;
  entry.mapped() = {handle, at.size()};
  pages_.insert(std::move(entry));
  bytes_ += at.size();
  return {};
}

Result<bool> PageTable::Release(Address page) {
  const Physical physical = pages_.at(page);
  if (physical.old_addresses > 0) return false;
  USMM_TRY(Unmap({page, page + physical.bytes}));
  mapper_.Release(physical.handle, physical.bytes);
  pages_.erase(page);
  bytes_ -= physical.bytes;
  return true;
}

Result<void> PageTable::Move(Address page, Address to, const Points& after) {
  Physical& physical = pages_.at(page);
  const Range target = {to, to + physical.bytes};
  if (!mapper_.can_map_twice()) {
    USMM_INVARIANT(AllPassed(after));
    USMM_TRY(Release(page));
    return Create(target);
  }
  auto old = NewNode<Deferred<OldAddress>::Batches>();
  old.mapped() = {after, {{{page, page + physical.bytes}, &physical}}, physical.bytes};
  USMM_TRY(Map(target, physical.handle));
  old_addresses_.Add(std::move(old));
  ++physical.old_addresses;
  Pages::node_type entry = pages_.extract(page);
  entry.key() = to;
  pages_.insert(std::move(entry));
  return {};
}

Result<void> PageTable::UnmapOldAddresses() {
  if (old_addresses_.bytes() == 0) return {};
  Points awaited;
  old_addresses_.ListAwaited(awaited);
  Poll(awaited);
  Deferred<OldAddress>::Batches finished = old_addresses_.Take(AllPassed);
  const absl::Cleanup keep_the_rest = [&] {
    while (!finished.empty()) old_addresses_.Add(finished.extract(finished.begin()));
  };
  for (; !finished.empty(); finished.erase(finished.begin())) {
    for (auto& batch = finished.begin()->second; !batch.items.empty(); batch.items.pop_back()) {
      const OldAddress& old = batch.items.back();
      USMM_TRY(Unmap(old.range));
      --old.page->old_addresses;
      batch.bytes -= old.range.size();
    }
  }
  return {};
}

Result<void> PageTable::SetPeerAccess(const std::shared_ptr<Backend>& peer, bool allowed) {
  if (allowed) ReserveFor(peers_, peers_.size() + 1);
  for (const auto& [address, page] : pages_) {
    USMM_TRY(mapper_.SetPeerAccess(ToPointer(address), page.bytes, *peer, allowed));
  }
  std::erase(peers_, peer);
  if (allowed) peers_.push_back(peer);
  return {};
}

std::vector<Range> PageTable::PagesWithin(Range range) const {
  std::vector<Range> pages;
  for (auto page = pages_.lower_bound(range.begin);
       page != pages_.end() && page->first + page->second.bytes <= range.end; ++page) {
    pages.push_back({page->first, page->first + page->second.bytes});
  }
  return pages;
}

std::vector<Range> PageTable::VacantWithin(Range range) const {
  std::vector<Range> vacant;
  for (const Range& mapped : mapped_.Within(range)) {
    if (range.begin < mapped.begin) vacant.push_back({range.begin, mapped.begin});
    range.begin = mapped.end;
  }
  if (!range.empty()) vacant.push_back(range);
  return vacant;
}

void PageTable::Abandon() const {
  for (const auto& [address, page] : pages_) events_.on_release({address, address + page.bytes});
  for (const auto& [key, batch] : old_addresses_.batches()) {
    for (const OldAddress& old : batch.items) events_.on_release(old.range);
  }
}

bool PageTable::IsConsistent() const {
  std::size_t bytes = 0;
  std::size_t old_bytes = 0;
  Address end = 0;
  for (const auto& [address, page] : pages_) {
    if (address < end) return false;
    end = address + page.bytes;
    if (mapped_.Around(address).end < end) return false;
    bytes += page.bytes;
    old_bytes += page.bytes * page.old_addresses;
  }
  return bytes == bytes_ && old_bytes == old_addresses_.bytes() &&
         bytes + old_bytes == mapped_.bytes();
}

}  // namespace usmm::internal
