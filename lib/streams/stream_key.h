// Names a stream in one word, so that a hit can find its lane and check it with no pointer to the
// stream. A key never repeats.
#ifndef USMM_LIB_STREAMS_STREAM_KEY_H_
#define USMM_LIB_STREAMS_STREAM_KEY_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace usmm::internal {

// The low bits are a slot: a small number that no other living stream has, for indexing tables.
using StreamKey = std::uint64_t;

inline constexpr StreamKey kNoStream = 0;
inline constexpr int kStreamSlotBits = 20;

StreamKey AcquireStreamKey(std::uint64_t serial);
// It never throws.
void ReleaseStreamKey(StreamKey key);

// Remembers the keys of bare handles by the driver's stream ID. Any thread may read it with no
// lock, while one at a time writes.
class BareKeyCache {
 public:
  // kNoStream if it is not known.
  StreamKey Find(std::uint64_t id) const {
    const Entry& entry = entries_[id % entries_.size()];
    const std::uint64_t version = entry.version;
    const StreamKey key = entry.id == id ? entry.key.load() : kNoStream;
    return version % 2 == 0 && entry.version == version ? key : kNoStream;
  }

  void Set(std::uint64_t id, StreamKey key) {
    if (Find(id) == key) return;
    Entry& entry = entries_[id % entries_.size()];
    ++entry.version;
    entry.id = id;
    entry.key = key;
    ++entry.version;
  }

 private:
  struct Entry {
    std::atomic<std::uint64_t> version = 0;  // Odd during a write.
    std::atomic<std::uint64_t> id = 0;
    std::atomic<StreamKey> key = kNoStream;
  };

  std::array<Entry, 1024> entries_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_STREAMS_STREAM_KEY_H_
