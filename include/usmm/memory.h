// Freeing blocks and asking about them. These calls find the block's pool themselves.
//
//   usmm::RecordUse(block, copy_stream).value();
//   usmm::FreeAsync(block, stream).value();  // Reused once both streams are past this point.
//
// Every free is checked. Null succeeds. A foreign, interior or already freed pointer is an error
// that changes nothing, and the memory that it points to is never read. No free throws, or fails
// for lack of host memory. None waits for work, but see PoolOptions::guard and
// DeviceOptions::context.
#ifndef USMM_MEMORY_H_
#define USMM_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <optional>

#include "usmm/device.h"
#include "usmm/export.h"
#include "usmm/pool.h"
#include "usmm/result.h"
#include "usmm/stream.h"
#include "usmm/types.h"

namespace usmm {

// No one else gets the block until the work queued so far is done or waited for: on `stream`, on
// the stream that allocated it, and on those given to RecordUse.
USMM_API Result<void> FreeAsync(void* block, StreamRef stream);

// As safe as cudaFree: the block is not reused while any work queued before this call may run.
// If that work falls behind, a request that would grow the pool waits for it.
USMM_API Result<void> Free(void* block);

// Frees a block that the caller knows no work to be using.
USMM_API Result<void> FreeIdle(void* block);

// Makes the free of the block around `address` wait for `stream` too: for its work up to the free,
// or with a bare handle, for its work up to this call.
USMM_API Result<void> RecordUse(const void* address, StreamRef stream);

namespace internal {
// A number for the pool that never repeats.
USMM_API std::uint64_t SerialOf(const Pool& pool);
// FreeAsync, or with no stream Free, for a destructor. That may run after a reset of the device has
// destroyed the stream, and even after the block's address has gone to another pool.
USMM_API Result<void> FreeInDestructor(void* block, std::uint64_t pool_serial,
                                       const Stream* stream);
}  // namespace internal

struct PointerInfo {
  void* base = nullptr;
  std::size_t size = 0;  // As requested.
  Kind kind = Kind::kDevice;
  // Valid while the block is live.
  const DeviceInfo* device = nullptr;
  // Empty for memory that no pool allocated, and once the pool has closed.
  std::optional<Pool> pool;
};

// The live block around `address`, if there is one. Makes no driver call.
USMM_API std::optional<PointerInfo> QueryPointer(const void* address);

// The same, but asks the driver of `device` about an address that lies in no usmm pool.
// Another device's own memory is kWrongDevice, with a message that names the owner.
USMM_API Result<std::optional<PointerInfo>> QueryPointer(const void* address, const Device& device);

}  // namespace usmm

#endif  // USMM_MEMORY_H_
