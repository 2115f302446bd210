// What the front end tells the trace recorder. It calls the Record functions only while
// ProcessFlag::kTracing is set, from any thread, with no lock held.
#ifndef USMM_LIB_TRACE_RECORDER_H_
#define USMM_LIB_TRACE_RECORDER_H_

#include <cstddef>
#include <cstdint>
#include <string>

#include "usmm/result.h"
#include "usmm/types.h"

namespace usmm::internal {

struct TracedRequest {
  const DeviceInfo* device = nullptr;
  Kind kind = Kind::kDevice;
  std::size_t bytes = 0;      // SIZE_MAX for a product that overflowed.
  std::size_t alignment = 0;  // As asked. 0 for a free.
  // A number that no other stream of the process has, or 0 for a call without a stream.
  std::uint64_t stream = 0;
  const void* pool = nullptr;      // Only compared with others.
  std::size_t reserved_bytes = 0;  // The pool's, at this moment.
};

// Starts the trace that USMM_TRACE names. Called by every Device::Open while it is set.
Result<void> StartTraceFromSetting(const std::string& path);

// If one of these finds no heap, the trace ends there, and StopTrace tells of it.
//
// After the block was allocated.
void RecordAllocation(const TracedRequest& request, const void* block) noexcept;
// Before a live block is freed, so before its address can return. The block may be older than the
// trace.
void RecordFree(const TracedRequest& request, const void* block) noexcept;
void RecordRefusal(const TracedRequest& request, const Error& error) noexcept;

// This thread's tags, joined. Kept whether or not a trace is running.
std::string CurrentTag();

}  // namespace usmm::internal

#endif  // USMM_LIB_TRACE_RECORDER_H_
