// Reads an allocation trace into flat arrays that can be replayed with no lookups.
//
//   usmm::trace::Trace trace = usmm::trace::Read("run.csv").value();
//   std::vector<void*> live(trace.blocks.size());
//   for (const usmm::trace::Event& event : trace.events) {
//     if (event.op == usmm::trace::Op::kAlloc) {
//       live[event.block] = Allocate(trace.blocks[event.block].bytes);
//     } else {
//       Free(live[event.block]);
//     }
//   }
//
// docs/traces.md describes the format.
#ifndef USMM_TOOLS_TRACE_READER_H_
#define USMM_TOOLS_TRACE_READER_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <iosfwd>
#include <string>
#include <vector>

#include "usmm/result.h"
#include "usmm/types.h"

namespace usmm::trace {

inline constexpr std::uint32_t kNoStream = UINT32_MAX;    // A plain Allocate or Free.
inline constexpr std::uint32_t kNeverFreed = UINT32_MAX;  // Live when the trace ends.

enum class Op : std::uint8_t { kAlloc, kFree };

struct Event {
  std::uint32_t block = 0;   // Indexes Trace::blocks.
  std::uint32_t stream = 0;  // Below Trace::stream_count, or kNoStream.
  std::uint32_t line = 0;
  Op op = Op::kAlloc;
};

struct Block {
  std::size_t bytes = 0;
  std::size_t alignment = 0;
  std::uint32_t alloc_event = 0;  // These two index Trace::events.
  std::uint32_t free_event = kNeverFreed;
  std::uint32_t tag = 0;  // Indexes Trace::tags.
  Kind kind = Kind::kDevice;
};

// A request that the recorded program made in vain. It is not an Event, so no replay repeats it.
struct Refusal {
  std::size_t bytes = 0;
  std::uint32_t line = 0;
  std::uint32_t next_event = 0;  // How many events came before it.
  std::uint32_t tag = 0;
  std::string reason;
};

// Where an allocator put the blocks.
struct Layout {
  std::vector<std::uint64_t> addresses;       // One for each block.
  std::vector<std::uint64_t> reserved_bytes;  // After each event, over all pools.
};

struct Trace {
  // Every free follows the allocation of its block, and no block is freed twice.
  std::vector<Event> events;
  std::vector<Block> blocks;  // In the order of their allocation.
  std::vector<Refusal> refusals;
  std::vector<std::string> tags = {""};
  std::uint32_t stream_count = 0;  // Streams are renumbered from 0 as they appear.

  // These are empty unless the file gives them for every event.
  std::vector<double> nanoseconds;
  Layout layout;

  std::size_t peak_live_bytes = 0;  // As requested, over all kinds. It saturates.
  std::uint32_t peak_event = 0;     // The first event that reaches it.

  int version = 1;         // Of the format. A file that names none is version 1.
  bool cut_short = false;  // The file breaks off, as after a crash, and `events` stop there.
};

// Told now and then how many bytes have been read.
using OnProgress = std::function<void(std::size_t bytes)>;

// A malformed trace is kInvalidArgument, with a message that names the line and the cause.
Result<Trace> Parse(std::istream& input, const OnProgress& on_progress = {});

// The same, with the path in front of each message. A file that cannot be read is kIo.
Result<Trace> Read(const std::string& path, const OnProgress& on_progress = {});

}  // namespace usmm::trace

#endif  // USMM_TOOLS_TRACE_READER_H_
