#include "usmm/transfer.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/try.h"
#include "lib/front/access.h"
#include "lib/front/advice.h"
#include "lib/front/fill.h"
#include "lib/front/locate.h"
#include "lib/front/pool_state.h"
#include "lib/front/validation.h"

namespace usmm {
namespace {

using internal::Access;
using internal::Located;
using internal::Range;
using internal::ToAddress;

// The block that holds the rows, if usmm knows one.
Result<Located> CheckRows(const void* address, std::size_t pitch, Extent2D extent,
                          const char* action) {
  USMM_ASSIGN(const Range span, internal::CheckSpan(address, pitch, extent, action));
  Located block = internal::Locate(span.begin);
  if (block.state == Located::State::kFreed) {
    // Just past a block's end is an overrun of that block, not a use of a freed one.
    if (Located before = internal::Locate(span.begin - 1); before.state == Located::State::kLive) {
      block = std::move(before);
    }
  }
  USMM_TRY(internal::CheckBounds(block, span, action));
  return block;
}

// A driver copies between any two of its devices, through the host if it must. A fill runs on the
// stream's device, which has to reach the memory itself.
enum class Reach : std::uint8_t { kFamily, kDirect };

bool Reaches(const internal::DeviceStreams& device, const Located& block, Reach reach) {
  if (block.device == nullptr || block.kind != Kind::kDevice) return true;
  if (block.device->backend().family() != device.backend().family()) return false;
  return reach == Reach::kFamily || block.device->info().id == device.device_id() ||
         block.device->HasPeer(device);
}

Result<void> CheckRowsOnStream(const void* address, std::size_t pitch, Extent2D extent,
                               const char* action, StreamRef stream, Reach reach) {
  USMM_ASSIGN(const Located block, CheckRows(address, pitch, extent, action));
  const internal::StreamState& state = Access::Unwrap(stream);
  if (!Reaches(state.device, block, reach)) {
    const bool with_peers = Reaches(state.device, block, Reach::kFamily);
    return Error(ErrorCode::kWrongDevice,
                 absl::StrCat("wrong device: a stream of ", state.device.device_id(), " cannot ",
                              action, " device memory of ", block.device->info().id,
                              with_peers ? " without EnablePeerAccess" : ""));
  }
  if (block.pool != nullptr && block.pool->IsGone()) return block.pool->CheckUsable();
  if (block.device != nullptr && &block.device->streams() != &state.device) {
    USMM_TRY(block.device->streams().CheckDriver());
  }
  return state.CheckTakesWork();
}

// Both sides' rows are in order, so one pass over them finds any overlap.
bool Overlap(Range a, std::size_t a_pitch, Range b, std::size_t b_pitch, std::size_t height) {
  if (a.end + (height - 1) * a_pitch <= b.begin || b.end + (height - 1) * b_pitch <= a.begin) {
    return false;
  }
  for (std::size_t a_rows = height, b_rows = height; a_rows > 0 && b_rows > 0;) {
    if (a.end <= b.begin) {
      a = {a.begin + a_pitch, a.end + a_pitch};
      --a_rows;
    } else if (b.end <= a.begin) {
      b = {b.begin + b_pitch, b.end + b_pitch};
      --b_rows;
    } else {
      return true;
    }
  }
  return false;
}

Range FirstRow(const void* address, Extent2D extent) {
  return {ToAddress(address), ToAddress(address) + extent.width};
}

Backend& BackendOf(StreamRef stream) { return Access::Unwrap(stream).device.backend(); }

bool IsShared(const Located& block) { return block.pool != nullptr && block.kind == Kind::kShared; }

}  // namespace

Result<void> Copy(void* to, const void* from, std::size_t bytes, StreamRef stream) {
  return Copy2D(to, bytes, from, bytes, {bytes, 1}, stream);
}

Result<void> Copy2D(void* to, std::size_t to_pitch, const void* from, std::size_t from_pitch,
                    Extent2D extent, StreamRef stream) {
  USMM_TRY(CheckRowsOnStream(to, to_pitch, extent, "write", stream, Reach::kFamily));
  USMM_TRY(CheckRowsOnStream(from, from_pitch, extent, "read", stream, Reach::kFamily));
  if (Overlap(FirstRow(to, extent), to_pitch, FirstRow(from, extent), from_pitch, extent.height)) {
    return Error(ErrorCode::kInvalidArgument, "the source and the destination of a copy overlap");
  }
  return BackendOf(stream).transfers().Copy(Access::HandleOf(stream), to, to_pitch, from,
                                            from_pitch, extent);
}

Result<void> Fill(void* to, std::size_t bytes, const void* pattern, std::size_t pattern_size,
                  StreamRef stream) {
  return Fill2D(to, bytes, {bytes, 1}, pattern, pattern_size, stream);
}

Result<void> Fill2D(void* to, std::size_t pitch, Extent2D extent, const void* pattern,
                    std::size_t pattern_size, StreamRef stream) {
  USMM_TRY(CheckRowsOnStream(to, pitch, extent, "fill", stream, Reach::kDirect));
  if (pattern == nullptr) return Error(ErrorCode::kInvalidArgument, "the pattern is null");
  const std::size_t bytes = extent.width * extent.height;
  if (pattern_size == 0 || bytes % pattern_size != 0) {
    return Error(ErrorCode::kInvalidSize, absl::StrCat("invalid size: a pattern of ", pattern_size,
                                                       " bytes does not divide ", bytes));
  }
  return internal::FillPattern(Access::Unwrap(stream).device, Access::HandleOf(stream),
                               {ToAddress(to), pitch, extent},
                               {static_cast<const unsigned char*>(pattern), pattern_size});
}

Result<void> Prefetch(const void* address, std::size_t bytes, Location to, StreamRef stream) {
  if (to > Location::kHost) return Error(ErrorCode::kInvalidArgument, "the location is unknown");
  USMM_ASSIGN(const Located block, CheckRows(address, bytes, {bytes, 1}, "prefetch"));
  USMM_TRY(Access::Unwrap(stream).CheckTakesWork());
  if (!IsShared(block) || block.device->backend().family() != BackendOf(stream).family()) return {};
  return BackendOf(stream).transfers().Prefetch(Access::HandleOf(stream), address, bytes, to);
}

Result<void> Advise(const void* address, std::size_t bytes, Advice advice) {
  if (advice > Advice::kClearNonCoherent) {
    return Error(ErrorCode::kInvalidArgument, "the advice is unknown");
  }
  USMM_ASSIGN(const Located block, CheckRows(address, bytes, {bytes, 1}, "advise on"));
  if (!IsShared(block)) return {};
  USMM_TRY(block.device->streams().CheckDriver());
  return internal::GiveAdvice(block, {ToAddress(address), ToAddress(address) + bytes}, advice);
}

}  // namespace usmm
