// Checks that the blocks of a replay do not overlap, and keep what is written to them.
//
// Overlap among live blocks is found exactly, from their addresses. What addresses cannot show,
// such as a page moved under a live block or reuse ahead of another stream's work, is found by
// marks. They are written and read back in stream order, with no wait that could hide such a
// fault, and compared in batches.
#ifndef USMM_TOOLS_REPLAY_VERIFIER_H_
#define USMM_TOOLS_REPLAY_VERIFIER_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include "usmm/buffer.h"
#include "usmm/device.h"

namespace usmm::replay {

// A failed check is kCorruption, and its message names the lines concerned.
class Verifier {
 public:
  static Result<Verifier> Create(const Device& device);

  // Call just after the allocation. The block's marks are written and read on `stream`.
  Result<void> Mark(void* block, std::size_t bytes, std::size_t alignment, const Stream& stream,
                    std::uint32_t line);
  // Call just before the free of a marked block. A wrong mark may be reported by a later call.
  Result<void> ReadBack(void* block, std::uint32_t line);
  // Waits for the streams that have marks queued, and compares those read back.
  Result<void> Drain();

 private:
  struct LiveBlock {
    std::size_t bytes;
    Stream stream;
    std::uint32_t line;
    std::uint64_t serial;
  };
  struct PendingRead {
    const std::uint64_t* slot;
    std::uint64_t expected;
    std::size_t offset;
    std::uint32_t alloc_line;
    std::uint32_t free_line;
  };

  explicit Verifier(Buffer<std::uint64_t> slots) : slots_(std::move(slots)) {}

  // Pinned memory for one mark on its way to or from a block.
  Result<std::uint64_t*> TakeSlot(const Stream& stream);

  Buffer<std::uint64_t> slots_;
  std::size_t slots_used_ = 0;
  std::map<NativeStream, Stream> busy_streams_;
  std::vector<PendingRead> reads_;
  std::map<char*, LiveBlock> live_;
  std::uint64_t next_serial_ = 0;
};

}  // namespace usmm::replay

#endif  // USMM_TOOLS_REPLAY_VERIFIER_H_
