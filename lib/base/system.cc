#include "lib/base/system.h"

#include <fcntl.h>
#include <linux/membarrier.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <system_error>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "lib/base/range.h"
#include "lib/base/try.h"

namespace usmm::internal::system {
namespace {

constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

Error LastError(const char* call) {
  const int code = errno;
  Error error(code == ENOMEM ? ErrorCode::kOutOfMemory : ErrorCode::kDriver,
              absl::StrCat(call, " failed: ", std::generic_category().message(code)));
  error.driver_code = code;
  const char* name = strerrorname_np(code);
  error.driver_name = name != nullptr ? name : absl::StrCat("errno ", code);
  return error;
}

bool Membarrier(int command) { return syscall(SYS_membarrier, command, 0, 0) == 0; }

Result<void*> MapAligned(std::size_t bytes, std::size_t alignment, int protection) {
  const std::size_t padded = bytes + SaturatingSub(alignment, PageSize());
  void* base = mmap(nullptr, padded, protection, kAnonymous, -1, 0);
  if (base == MAP_FAILED) return LastError("mmap");
  const Range whole = {ToAddress(base), ToAddress(base) + padded};
  const Address begin = AlignUp(whole.begin, alignment);
  const Address end = AlignUp(begin + bytes, PageSize());
  if (begin > whole.begin) Unmap(base, begin - whole.begin);
  if (end < whole.end) Unmap(ToPointer(end), whole.end - end);
  return ToPointer(begin);
}

}  // namespace

std::size_t PageSize() { return static_cast<std::size_t>(getpagesize()); }

std::size_t PhysicalMemory() {
  return static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES)) * PageSize();
}

std::size_t CacheSize() {
  // Some Arm kernels do not tell. No core that runs 64-bit Linux has less than this.
  constexpr std::size_t kSmallest = 16 * kKiB;
  const auto bytes = sysconf(_SC_LEVEL1_DCACHE_SIZE);
  return bytes > 0 ? static_cast<std::size_t>(bytes) : kSmallest;
}

Result<void*> Reserve(std::size_t bytes, std::size_t alignment) {
  return MapAligned(bytes, alignment, PROT_NONE);
}

Result<void> Commit(void* address, std::size_t bytes) {
  if (mprotect(address, bytes, PROT_READ | PROT_WRITE) != 0) return LastError("mprotect");
  return {};
}

Result<void> Decommit(void* address, std::size_t bytes) {
  if (mmap(address, bytes, PROT_NONE, kAnonymous | MAP_FIXED, -1, 0) == MAP_FAILED) {
    return LastError("mmap");
  }
  return {};
}

Result<void*> Map(std::size_t bytes, std::size_t alignment) {
  return MapAligned(bytes, alignment, PROT_READ | PROT_WRITE);
}

void Unmap(void* address, std::size_t bytes) { munmap(address, bytes); }

void PreferHugePages(void* address, std::size_t bytes) { madvise(address, bytes, MADV_HUGEPAGE); }

Result<SharedFile> CreateSharedFile(std::size_t bytes) {
  const int descriptor = memfd_create("usmm", MFD_CLOEXEC);
  if (descriptor < 0) return LastError("memfd_create");
  struct stat status = {};
  if (ftruncate(descriptor, static_cast<off_t>(bytes)) != 0 || fstat(descriptor, &status) != 0) {
    const Error error = LastError("ftruncate");
    close(descriptor);
    return error;
  }
  return SharedFile{getpid(), descriptor, status.st_ino, bytes};
}

Result<void*> MapSharedFile(const SharedFile& file, std::size_t alignment) {
  const bool foreign = file.process != getpid();
  const std::string path = absl::StrCat("/proc/", file.process, "/fd/", file.descriptor);
  struct stat status = {};
  if ((foreign ? stat(path.c_str(), &status) : fstat(file.descriptor, &status)) != 0 ||
      status.st_ino != file.inode || static_cast<std::size_t>(status.st_size) != file.bytes) {
    return Error(ErrorCode::kInvalidArgument,
                 "the handle names no memory that its process still shares with this user");
  }
  const int descriptor = foreign ? open(path.c_str(), O_RDWR | O_CLOEXEC) : file.descriptor;
  if (descriptor < 0) return LastError("open");
  const absl::Cleanup close_copy = [&] {
    if (foreign) close(descriptor);
  };
  USMM_ASSIGN(void* base, Reserve(file.bytes, alignment));
  if (mmap(base, file.bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, descriptor, 0) ==
      MAP_FAILED) {
    const Error error = LastError("mmap");
    Unmap(base, file.bytes);
    return error;
  }
  return base;
}

void CloseSharedFile(const SharedFile& file) { close(file.descriptor); }

// Registering can take milliseconds, which no fork may catch a guarded static in the middle of.
bool HasProcessBarrier() {
  enum State { kUnknown, kAbsent, kPresent };
  static constinit std::atomic<State> state = kUnknown;
  if (state == kUnknown)
    state = Membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) ? kPresent : kAbsent;
  return state == kPresent;
}

void ProcessBarrier() {
  if (Membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) return;
  // A sandbox closed after start-up can take the call away. A scheduler tick is a barrier too.
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
}

}  // namespace usmm::internal::system
