#include "lib/front/fill.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <memory>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "lib/base/host_heap.h"
#include "lib/base/pattern_fills.h"
#include "lib/base/try.h"

namespace usmm::internal {
namespace {

using Pattern = std::span<const unsigned char>;

// Up to this many driver calls write a pattern word by word. A longer one is copied from the host.
constexpr std::size_t kMostWords = 16;

// "abababab" is "ab", which a driver can repeat by itself.
Pattern Shortest(Pattern pattern) {
  for (const std::size_t period : {1, 2, 4}) {
    if (pattern.size() % period == 0 &&
        std::equal(pattern.begin() + static_cast<std::ptrdiff_t>(period), pattern.end(),
                   pattern.begin())) {
      return pattern.first(period);
    }
  }
  return pattern;
}

// The host's copy of a tile.
struct Tile {
  std::vector<unsigned char> bytes;
  // For an orphan, which its stream refused to keep. A graph may read it for ever.
  std::optional<Point> read_until;
  std::shared_ptr<Tile> self;
  Tile* next = nullptr;
};

// A list that takes no memory, since the heap may be why they are here.
constinit std::atomic<Tile*> g_orphans = nullptr;

void AddOrphan(Tile& tile) {
  tile.next = g_orphans.load();
  while (!g_orphans.compare_exchange_weak(tile.next, &tile)) {
  }
}

// Writes one tile of the pattern, then doubles what is written until the target is full.
class Filler {
 public:
  Filler(DeviceStreams& device, NativeStream stream, FillTarget target, Pattern pattern)
      : device_(device),
        backend_(device.backend()),
        stream_(stream),
        target_(target),
        pattern_(pattern) {}

  Result<void> Run() {
    const auto [width, height] = target_.extent;
    const std::size_t length = pattern_.size();
    const std::size_t word = std::gcd(std::gcd(target_.to, target_.pitch), std::gcd(length, 4));
    if (width % length == 0 && length == word) return Set(0, word, target_.extent);
    if (auto* fills = dynamic_cast<PatternFills*>(&backend_.transfers())) {
      return fills->Fill(stream_, ToPointer(target_.to), target_.pitch, target_.extent, pattern_);
    }

    // A pattern that does not divide a row comes round again only after several rows.
    const Extent2D tile = width % length == 0 ? Extent2D{length, 1}
                                              : Extent2D{width, length / std::gcd(length, width)};
    if (tile.height == 1 && length / word <= kMostWords) {
      for (std::size_t at = 0; at < length; at += word) USMM_TRY(Set(at, word, {word, 1}));
    } else {
      USMM_TRY(CopyTile(tile));
    }
    for (std::size_t done = tile.width; done < width; done *= 2) {
      USMM_TRY(Repeat(done, {std::min(done, width - done), 1}));
    }
    for (std::size_t done = tile.height; done < height; done *= 2) {
      USMM_TRY(Repeat(done * target_.pitch, {width, std::min(done, height - done)}));
    }
    return {};
  }

 private:
  Result<void> Set(std::size_t offset, std::size_t word, Extent2D extent) {
    std::uint32_t value = 0;
    std::memcpy(&value, &pattern_[offset], word);
    return backend_.transfers().Set(stream_, ToPointer(target_.to + offset), target_.pitch, value,
                                    word, extent);
  }

  Result<void> Repeat(std::size_t offset, Extent2D extent) {
    return backend_.transfers().Copy(stream_, ToPointer(target_.to + offset), target_.pitch,
                                     ToPointer(target_.to), target_.pitch, extent);
  }

  // The stream, or the graph that it records, keeps the host's copy for as long as it is needed.
  Result<void> CopyTile(Extent2D tile) {
    const auto source = std::make_shared<Tile>();
    while (source->bytes.size() < tile.width * tile.height) {
      source->bytes.insert(source->bytes.end(), pattern_.begin(), pattern_.end());
    }
    USMM_TRY(backend_.transfers().Copy(stream_, ToPointer(target_.to), target_.pitch,
                                       source->bytes.data(), tile.width, tile));
    if (Succeeds([&] { return backend_.streams().Enqueue(stream_, [source] {}); })) return {};
    // The copy is queued all the same.
    if (backend_.captures() == nullptr || !backend_.captures()->MayBeCapturing(stream_)) {
      source->read_until = device_.WholeDevice();
    }
    source->self = source;
    AddOrphan(*source);
    return {};
  }

  DeviceStreams& device_;
  Backend& backend_;
  NativeStream stream_;
  FillTarget target_;
  Pattern pattern_;
};

}  // namespace

Result<void> FillPattern(DeviceStreams& device, NativeStream stream, FillTarget target,
                         Pattern pattern) {
  if (target.pitch == target.extent.width || target.extent.height == 1) {
    const std::size_t bytes = target.extent.width * target.extent.height;
    target = {target.to, bytes, {bytes, 1}};
  }
  return Filler(device, stream, target, Shortest(pattern)).Run();
}

void DropFinishedTiles() {
  if (g_orphans.load(std::memory_order_relaxed) == nullptr) return;
  for (Tile* next = g_orphans.exchange(nullptr); next != nullptr;) {
    Tile& tile = *std::exchange(next, next->next);
    if (tile.read_until && tile.read_until->passed()) {
      const std::shared_ptr<Tile> last_reference = std::move(tile.self);
    } else {
      AddOrphan(tile);
    }
  }
}

}  // namespace usmm::internal
