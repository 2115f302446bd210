#include "lib/diagnostics/canaries.h"

#include <algorithm>
#include <vector>

#include "lib/base/try.h"

namespace usmm::internal {
namespace {

// Rare in small integers, floats and text, and not a byte that tests like to fill with.
constexpr unsigned char kCanary = 0xB7;
constexpr std::chrono::milliseconds kSecondWait(100);

}  // namespace

Result<NativeStream> Canaries::Stream() {
  if (stream_ == nullptr) {
    USMM_ASSIGN(stream_, device_.Create());
  }
  return stream_->native;
}

// The memory goes to someone else next, so a wait that fails is made again by other means.
Result<void> Canaries::Finish() {
  Result<void> waited = device_.backend().streams().Synchronize(stream_->native);
  if (waited || !AwaitAll({Now(stream_->timeline)}, Clock::now() + kSecondWait)) return waited;
  return {};
}

Result<void> Canaries::Write(std::initializer_list<Range> ranges) {
  USMM_ASSIGN(NativeStream stream, Stream());
  Result<void> written;
  for (const Range& range : ranges) {
    if (!written) break;
    written = device_.backend().transfers().Set(stream, ToPointer(range.begin), range.size(),
                                                kCanary, 1, {range.size(), 1});
  }
  USMM_TRY(Finish());
  return written;
}

Result<std::optional<Address>> Canaries::FindDamage(Range range) {
  USMM_ASSIGN(NativeStream stream, Stream());
  std::vector<unsigned char> seen(range.size());
  USMM_TRY(device_.backend().transfers().Copy(
      stream, seen.data(), seen.size(), ToPointer(range.begin), seen.size(), {seen.size(), 1}));
  if (Result<void> finished = Finish(); !finished) {
    unfinished_reads_.push_back(std::move(seen));
    return finished.error();
  }
  const auto damaged =
      std::find_if(seen.begin(), seen.end(), [](unsigned char byte) { return byte != kCanary; });
  if (damaged == seen.end()) return std::nullopt;
  return range.begin + (damaged - seen.begin());
}

}  // namespace usmm::internal
