// Copies and fills, which really move bytes.
#include <algorithm>
#include <cstring>

#include "tests/sim/model/state.h"

namespace sim::model {
namespace {

Range Hull(Rows rows, std::size_t width, std::size_t height) {
  return RangeOf(rows.base, rows.pitch * (height - 1) + width);
}

// Where the bytes of a range really are. It keeps them alive until the work has run.
class View {
 public:
  explicit View(Range range) {
    for (std::uintptr_t next = range.begin; next < range.end;) {
      const auto* found = FindSpan(next);
      if (found == nullptr) break;
      const auto& [begin, span] = *found;
      pieces_.emplace(begin, Piece{span.end, span.offset, span.contents, span.addresses});
      next = span.end;
    }
  }

  // The bytes at `address`. Lowers `count` to as many as are contiguous.
  std::byte* At(std::uintptr_t address, std::size_t& count) const {
    const auto it = FirstEndingAfter(pieces_, address);
    if (it == pieces_.end() || !it->second.contents)
      return static_cast<std::byte*>(Pointer(address));
    count = std::min(count, it->second.end - address);
    return it->second.contents->data() + it->second.offset + (address - it->first);
  }

 private:
  struct Piece {
    std::uintptr_t end;
    std::size_t offset;
    std::shared_ptr<Contents> contents;
    std::shared_ptr<Mapping> addresses;
  };
  std::map<std::uintptr_t, Piece> pieces_;
};

// Pageable memory is not the checker's business, but addresses that the driver has reserved are.
bool IsDriverMemory(std::uintptr_t address) {
  const auto within = [&](const auto& ranges) {
    const auto it = FirstEndingAfter(ranges, address);
    return it != ranges.end() && it->first <= address;
  };
  const State& state = TheState();
  return within(state.spans) || within(state.reservations) ||
         std::ranges::any_of(state.reserving_pools,
                             [&](const auto& pool) { return within(pool->chunks); });
}

void RequireWithinOneAllocation(Range range) {
  const auto* found = FindSpan(range.begin);
  Require(found == nullptr || found->second.origin == Span::Origin::kMapped ||
          range.end <= found->second.end);
}

}  // namespace

void CopyRows(Handle stream, Rows to, Rows from, std::size_t width, std::size_t height) {
  RequireContext();
  if (width == 0 || height == 0) return;
  const Range written = Hull(to, width, height);
  const Range read = Hull(from, width, height);
  Operation copy;
  for (const Use& use : {Use{read, false}, Use{written, true}}) {
    Require(use.range.begin != 0);
    RequireWithinOneAllocation(use.range);
    if (IsDriverMemory(use.range.begin)) copy.uses.push_back(use);
  }
  copy.prepare = [=](const Stream&) -> Work {
    return [=, target = View(written), source = View(read)] {
      for (std::size_t row = 0; row < height; ++row) {
        for (std::size_t done = 0, count = 0; done < width; done += count) {
          count = width - done;
          std::byte* out = target.At(written.begin + row * to.pitch + done, count);
          const std::byte* in = source.At(read.begin + row * from.pitch + done, count);
          std::memmove(out, in, count);
        }
      }
      return true;
    };
  };
  // The driver copies between devices whether or not they have peer access.
  copy.needs_access = false;
  Submit(stream, copy);
}

void SetRows(Handle stream, Rows to, std::uint32_t value, std::size_t value_size, std::size_t width,
             std::size_t height) {
  RequireContext();
  width *= value_size;
  if (width == 0 || height == 0) return;
  Require(Address(to.base) % value_size == 0 && IsDriverMemory(Address(to.base)));
  Require(height == 1 || (to.pitch >= width && to.pitch % value_size == 0));
  const Range written = Hull(to, width, height);
  RequireWithinOneAllocation(written);
  Operation set;
  set.uses = {{written, true}};
  set.prepare = [=](const Stream&) -> Work {
    return [=, target = View(written)] {
      for (std::size_t row = 0; row < height; ++row) {
        for (std::size_t done = 0, count = 0; done < width; done += count) {
          count = width - done;
          std::byte* out = target.At(written.begin + row * to.pitch + done, count);
          std::memcpy(out, &value, value_size);
          for (std::size_t filled = value_size; filled < count; filled *= 2) {
            std::memcpy(out + filled, out, std::min(filled, count - filled));
          }
        }
      }
      return true;
    };
  };
  Submit(stream, set);
}

}  // namespace sim::model
