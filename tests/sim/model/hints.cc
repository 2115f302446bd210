// Hints about managed memory. A prefetch is only validated, and advice is remembered page by page.
#include <cstdint>

#include "tests/sim/model/state.h"

namespace sim::model {
namespace {

// As both vendors number them. The last two are HIP's own.
enum AdviceCode : std::uint8_t {
  kSetReadMostly = 1,
  kUnsetReadMostly,
  kSetPreferredLocation,
  kUnsetPreferredLocation,
  kSetAccessedBy,
  kUnsetAccessedBy,
  kSetCoarseGrain = 100,
  kUnsetCoarseGrain,
};

void RequireManaged(const void* address, std::size_t bytes, int device) {
  const auto* found = FindSpan(Address(address));
  Require(bytes > 0 && found != nullptr && found->second.memory == Memory::kManaged &&
          bytes <= found->second.end - Address(address));
  if (device != -1) Require(ConfigOf(device).oversubscription, Status::kInvalidDevice);
}

void Apply(Advice& advice, int code, int device) {
  if (code == kSetReadMostly || code == kUnsetReadMostly)
    advice.read_mostly = code == kSetReadMostly;
  if (code == kSetPreferredLocation) advice.preferred_location = device;
  if (code == kUnsetPreferredLocation) advice.preferred_location.reset();
  if (code == kSetAccessedBy) advice.accessed_by.insert(device);
  if (code == kUnsetAccessedBy) advice.accessed_by.erase(device);
  if (code >= kSetCoarseGrain) advice.coarse_grain = code == kSetCoarseGrain;
}

// Returns the range that starts at `address`, which may be the end.
auto SplitAdviceAt(std::map<std::uintptr_t, AdvisedRange>& ranges, std::uintptr_t address) {
  const auto it = FirstEndingAfter(ranges, address);
  if (it == ranges.end() || it->first == address) return it;
  const auto upper = ranges.emplace(address, it->second).first;
  it->second.end = address;
  return upper;
}

}  // namespace

void Prefetch(Handle stream, const void* address, std::size_t bytes, int device) {
  RequireContext();
  RequireManaged(address, bytes, device);
  Require(ConfigOf(DescribeStream(stream).device).oversubscription, Status::kInvalidDevice);
  Submit(stream, {});
}

void Advise(const void* address, std::size_t bytes, int advice, int device) {
  State& state = TheState();
  RequireContext();
  Require((advice >= kSetReadMostly && advice <= kUnsetAccessedBy) ||
          (state.driver.hip() && (advice == kSetCoarseGrain || advice == kUnsetCoarseGrain)));
  const bool names_device =
      advice == kSetPreferredLocation || advice == kSetAccessedBy || advice == kUnsetAccessedBy;
  RequireManaged(address, bytes, names_device ? device : -1);
  if (state.driver.hip() && state.driver.version >= 700) ForbidUnsafeCall();

  auto& ranges = FirstEndingAfter(state.spans, Address(address))->second.advised;
  if (ranges.empty()) ranges[0].end = UINTPTR_MAX;
  const auto end = SplitAdviceAt(ranges, RoundUp(Address(address) + bytes, kAdvicePage));
  auto it = SplitAdviceAt(ranges, Address(address) / kAdvicePage * kAdvicePage);
  for (; it != end; ++it) Apply(it->second.advice, advice, device);
}

}  // namespace sim::model
