#include "tools/replay/verifier.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <iterator>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_format.h"
#include "lib/base/try.h"
#include "usmm/transfer.h"

namespace usmm::replay {
namespace {

constexpr std::size_t kSlots = 1 << 14;
constexpr std::size_t kMarkSize = sizeof(std::uint64_t);
constexpr std::size_t kLeastStride = std::size_t{1} << 20;

struct Site {
  std::size_t offset;
  std::size_t size;
};

// Both ends, and up to four places between. Those lie on round addresses and not round offsets, so
// that two blocks which wrongly share memory tend to mark the same bytes.
absl::InlinedVector<Site, 6> MarkSites(const void* block, std::size_t bytes) {
  const std::size_t head = std::min(bytes, kMarkSize);
  const std::size_t tail = std::min(bytes - head, kMarkSize);
  absl::InlinedVector<Site, 6> sites = {{0, head}};
  if (tail != 0) sites.push_back({bytes - tail, tail});
  const std::size_t stride = std::max(kLeastStride, std::bit_floor(bytes) / 2);
  for (std::size_t offset = stride - reinterpret_cast<std::uintptr_t>(block) % stride;
       offset + 2 * kMarkSize <= bytes; offset += stride) {
    sites.push_back({offset, kMarkSize});
  }
  return sites;
}

// Differs from block to block and from site to site. The bytes beyond the site's size are 0.
std::uint64_t MarkValue(std::uint64_t serial, Site site) {
  const std::uint64_t mixed = std::rotr((serial + (site.offset << 24)) * 0x9e3779b97f4a7c15, 32);
  std::uint64_t value = 0;
  std::memcpy(&value, &mixed, site.size);
  return value;
}

}  // namespace

Result<Verifier> Verifier::Create(const Device& device) {
  // A pool of its own keeps the slots out of the figures, and out of reach of a cap.
  USMM_ASSIGN(const Pool pool, device.CreatePool(Kind::kHost));
  USMM_ASSIGN(auto slots, Buffer<std::uint64_t>::Create(pool, kSlots));
  return Verifier(std::move(slots));
}

Result<void> Verifier::Mark(void* block, std::size_t bytes, std::size_t alignment,
                            const Stream& stream, std::uint32_t line) {
  char* const begin = static_cast<char*>(block);
  if (reinterpret_cast<std::uintptr_t>(block) % alignment != 0) {
    return Error(
        ErrorCode::kCorruption,
        absl::StrFormat("line %d: the block at %p is not aligned to %d", line, block, alignment));
  }
  // Live blocks are disjoint, so only the last one to start before this one's end can reach it.
  if (const auto after = live_.lower_bound(begin + bytes); after != live_.begin()) {
    const auto& [other_begin, other] = *std::prev(after);
    if (other_begin + other.bytes > begin) {
      return Error(ErrorCode::kCorruption,
                   absl::StrFormat("line %d: the block at %p overlaps the live block of line %d",
                                   line, block, other.line));
    }
  }
  live_.emplace(begin, LiveBlock{bytes, stream, line, ++next_serial_});
  for (const Site site : MarkSites(block, bytes)) {
    USMM_ASSIGN(std::uint64_t* const slot, TakeSlot(stream));
    *slot = MarkValue(next_serial_, site);
    USMM_TRY(Copy(begin + site.offset, slot, site.size, stream));
  }
  return {};
}

Result<void> Verifier::ReadBack(void* block, std::uint32_t line) {
  const auto entry = live_.extract(static_cast<char*>(block));
  const LiveBlock& live = entry.mapped();
  for (const Site site : MarkSites(block, live.bytes)) {
    USMM_ASSIGN(std::uint64_t* const slot, TakeSlot(live.stream));
    *slot = 0;
    USMM_TRY(Copy(slot, entry.key() + site.offset, site.size, live.stream));
    reads_.push_back({slot, MarkValue(live.serial, site), site.offset, live.line, line});
  }
  return {};
}

Result<void> Verifier::Drain() {
  for (const auto& [native, stream] : busy_streams_) USMM_TRY(stream.Synchronize());
  for (const PendingRead& read : reads_) {
    if (*read.slot == read.expected) continue;
    return Error(ErrorCode::kCorruption,
                 absl::StrFormat("line %d: the block of line %d was overwritten at offset %d",
                                 read.free_line, read.alloc_line, read.offset));
  }
  busy_streams_.clear();
  reads_.clear();
  slots_used_ = 0;
  return {};
}

Result<std::uint64_t*> Verifier::TakeSlot(const Stream& stream) {
  if (slots_used_ == slots_.size()) USMM_TRY(Drain());
  busy_streams_.try_emplace(stream.native(), stream);
  return slots_.data() + slots_used_++;
}

}  // namespace usmm::replay
