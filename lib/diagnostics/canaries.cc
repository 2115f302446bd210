#include "lib/diagnostics/canaries.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "lib/base/host_heap.h"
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
Result<void> Canaries::Finish() noexcept {
  constexpr int kTries = 3;
  Result<void> waited = TerseFailure(ErrorCode::kDriver);
  for (int tries = 0; tries < kTries && !waited; ++tries) {
    IfHeapAllows([&] { waited = device_.backend().streams().Synchronize(stream_->native); });
    if (waited) break;
    IfHeapAllows([&] {
      const Result<bool> passed = AwaitAll({Now(stream_->timeline)}, Clock::now() + kSecondWait);
      if (passed && *passed) waited = {};
    });
  }
  return waited;
}

Result<void> Canaries::Write(std::initializer_list<Range> ranges) {
  USMM_ASSIGN(NativeStream stream, Stream());
  absl::Cleanup finish_those_queued = [this] { (void)Finish(); };
  for (const Range& range : ranges) {
    USMM_TRY(device_.backend().transfers().Set(stream, ToPointer(range.begin), range.size(),
                                               kCanary, 1, {range.size(), 1}));
  }
  std::move(finish_those_queued).Cancel();
  return Finish();
}

Result<std::optional<Address>> Canaries::FindDamage(Range range) {
  USMM_ASSIGN(NativeStream stream, Stream());
  const std::size_t bytes = range.size();
  USMM_TRY(device_.backend().transfers().Copy(stream, seen_.data(), bytes, ToPointer(range.begin),
                                              bytes, {bytes, 1}));
  USMM_TRY(Finish());
  const auto is_damaged = [](unsigned char byte) { return byte != kCanary; };
  const std::size_t offset =
      std::find_if(seen_.begin(), seen_.begin() + bytes, is_damaged) - seen_.begin();
  return offset < bytes ? std::optional(range.begin + offset) : std::nullopt;
}

}  // namespace usmm::internal
