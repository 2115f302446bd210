// The system calls behind the core and the CPU backend.
#ifndef USMM_LIB_BASE_SYSTEM_H_
#define USMM_LIB_BASE_SYSTEM_H_

#include <cstddef>
#include <string>

#include "usmm/result.h"

namespace usmm::internal::system {

std::size_t PageSize();
std::size_t PhysicalMemory();
// The addresses that the process may use: RLIMIT_AS, or all that there are.
std::size_t AddressSpaceLimit();
// One core's first-level data cache.
std::size_t CacheSize();

// Addresses with nothing behind them. `bytes` is a multiple of the page size.
Result<void*> Reserve(std::size_t bytes, std::size_t alignment);
// Puts private zeroed pages behind reserved addresses, and takes them away again. Where the process
// may have no more mappings, decommitted addresses hold no memory but stay accessible.
Result<void> Commit(void* address, std::size_t bytes);
Result<void> Decommit(void* address, std::size_t bytes);
// Reserve and Commit in one.
Result<void*> Map(std::size_t bytes, std::size_t alignment);
// Fails, and changes nothing, if it would split a mapping and the process may have no more of them.
Result<void> TryUnmap(void* address, std::size_t bytes);
// For callers that cannot keep the range. After a failure its memory goes back all the same, and
// its addresses follow when a later call has unmapped something.
void Unmap(void* address, std::size_t bytes) noexcept;
void PreferHugePages(void* address, std::size_t bytes);

// Memory that other processes of the same user can open while its creator holds it.
struct SharedFile {
  int process = 0;
  int descriptor = -1;
  std::size_t inode = 0;  // Tells a reused descriptor from the one that was meant.
  std::size_t bytes = 0;
};
Result<SharedFile> CreateSharedFile(std::size_t bytes);
Result<void*> MapSharedFile(const SharedFile& file, std::size_t alignment);
void CloseSharedFile(const SharedFile& file);

// The start of a small file, such as one in /proc. Empty if it cannot be read. Unlike a stream, it
// does not mistake a failure of the heap for the end of the file.
std::string ReadFile(const char* path, std::size_t most_bytes);

// A memory barrier on every running thread of this process, where the kernel has one. A sandbox can
// take it away at any time: ProcessBarrier then returns false, and so does HasProcessBarrier from
// then on.
bool HasProcessBarrier();
[[nodiscard]] bool ProcessBarrier();
// The same effect by other means, which can take milliseconds.
void SlowProcessBarrier();

// Distinct among the threads that are alive, and costs one instruction.
inline const void* ThisThread() { return __builtin_thread_pointer(); }

}  // namespace usmm::internal::system

#endif  // USMM_LIB_BASE_SYSTEM_H_
