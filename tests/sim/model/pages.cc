// Virtual memory management: reservations, physical pages, and mappings of the one to the other.
#include <algorithm>
#include <bit>

#include "tests/sim/model/state.h"

namespace sim::model {
namespace {

bool HasSpanIn(Range range) {
  const auto next = FirstEndingAfter(TheState().spans, range.begin);
  return next != TheState().spans.end() && next->first < range.end;
}

// The mappings that make up the range exactly. No call takes part of one.
std::vector<std::uintptr_t> WholeMappings(Range range) {
  const auto& spans = TheState().spans;
  std::vector<std::uintptr_t> begins;
  Require(range.size() > 0);
  for (std::uintptr_t next = range.begin; next != range.end;) {
    const auto it = spans.find(next);
    Require(it != spans.end() && it->second.origin == Span::Origin::kMapped &&
            it->second.end <= range.end);
    begins.push_back(next);
    next = it->second.end;
  }
  return begins;
}

}  // namespace

void* Reserve(std::size_t bytes, std::size_t alignment) {
  State& state = TheState();
  Require(bytes > 0 && bytes % kGranularity == 0);
  Require(alignment == 0 || std::has_single_bit(alignment));
  Require(bytes <= state.config.max_reservation_bytes, Status::kOutOfMemory);
  const std::size_t skew = state.config.reservations_ignore_alignment ? kGranularity : 0;
  const auto addresses =
      Mapping::Create(bytes + skew, std::max({alignment, kGranularity, 2 * skew}),
                      /*accessible=*/false);
  Require(addresses != nullptr, Status::kOutOfMemory);
  const std::uintptr_t begin = addresses->begin() + skew;
  state.reservations[begin] = {begin + bytes, addresses};
  return Pointer(begin);
}

void Unreserve(void* address, std::size_t bytes) {
  auto& reservations = TheState().reservations;
  const Range range = RangeOf(address, bytes);
  const auto it = reservations.find(range.begin);
  Require(it != reservations.end() && it->second.end == range.end && !HasSpanIn(range));
  reservations.erase(it);
}

Handle NewPage(int device, std::size_t bytes) {
  Require(ConfigOf(device).page_mapping, Status::kNotSupported);
  Require(bytes > 0 && bytes % kGranularity == 0);
  const auto physical = NewPhysical(Memory::kDevice, device, bytes);
  return physical ? TheState().pages.Add(physical) : nullptr;
}

void ReleasePage(Handle page) { TheState().pages.Remove(page); }

void Map(void* address, std::size_t bytes, std::size_t offset, Handle page) {
  State& state = TheState();
  const std::shared_ptr<Physical> physical = state.pages.Get(page);
  const Range range = RangeOf(address, bytes);
  Require(offset == 0 && bytes == physical->contents->size, Status::kNotSupported);
  const auto reserved = FirstEndingAfter(state.reservations, range.begin);
  Require(range.begin % kGranularity == 0 && reserved != state.reservations.end() &&
          reserved->first <= range.begin && range.end <= reserved->second.end && !HasSpanIn(range));
  // Before 6.2, ROCm keeps one address in the page's own record, and overwrites it unasked.
  if (++physical->mappings > 1 && !state.driver.AtLeast(0, 602)) {
    Fault("a page is mapped at two addresses, and this runtime remembers only one");
  }
  physical->latest_address = range.begin;
  state.spans.emplace(range.begin, Span{.end = range.end,
                                        .origin = Span::Origin::kMapped,
                                        .device = physical->device,
                                        .physical = physical,
                                        .contents = physical->contents});
}

void Unmap(void* address, std::size_t bytes) {
  State& state = TheState();
  // These releases of ROCm hold a page for as long as its address is reserved.
  const bool leaks =
      state.driver.hip() && (state.driver.version == 604 || state.driver.version == 702);
  for (const std::uintptr_t begin : WholeMappings(RangeOf(address, bytes))) {
    const std::shared_ptr<Physical> page = state.spans.at(begin).physical;
    --page->mappings;
    if (leaks) FirstEndingAfter(state.reservations, begin)->second.unmapped.push_back(page);
    RemoveSpan(begin, "unmapping");
  }
}

void SetAccess(void* address, std::size_t bytes, int device, bool allowed) {
  ConfigOf(device);
  for (const std::uintptr_t begin : WholeMappings(RangeOf(address, bytes))) {
    Span& span = TheState().spans.at(begin);
    Require(!allowed || device == span.device || CanAccessPeer(device, span.device),
            Status::kInvalidDevice);
    span.access = (span.access & ~(DeviceSet{1} << device)) | DeviceSet{allowed} << device;
  }
}

}  // namespace sim::model
