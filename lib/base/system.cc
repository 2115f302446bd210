#include "lib/base/system.h"

#include <fcntl.h>
#include <linux/membarrier.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <new>
#include <system_error>
#include <thread>
#include <utility>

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

enum class Barrier { kUnknown, kAbsent, kPresent };
constinit std::atomic<Barrier> g_barrier = Barrier::kUnknown;

// A context switch is a barrier. So once this thread has run on every processor, each other thread
// has passed one, or has not been running.
bool VisitEveryProcessor() {
  using Mask = std::array<cpu_set_t, 8>;  // Room for the most processors that Linux supports.
  Mask own = {};
  if (sched_getaffinity(0, sizeof own, own.data()) != 0) return false;
  const absl::Cleanup restore = [&] { sched_setaffinity(0, sizeof own, own.data()); };
  bool visited = false;
  for (std::size_t processor = 0; processor < 8 * sizeof own; ++processor) {
    Mask one = {};
    CPU_SET_S(processor, sizeof one, one.data());
    if (sched_setaffinity(0, sizeof one, one.data()) == 0) {
      visited = true;
    } else if (errno != EINVAL) {  // Which says that the process cannot run there.
      return false;
    }
  }
  return visited;
}

// Ranges that munmap refused. The list has no lock, since fork handlers unmap too.
struct Leftover {
  void* address;
  std::size_t bytes;
  Leftover* next;
};
constinit std::atomic<Leftover*> g_leftovers = nullptr;

void Push(Leftover* leftover) {
  leftover->next = g_leftovers;
  while (!g_leftovers.compare_exchange_weak(leftover->next, leftover)) {
  }
}

// Stops at the first failure, which shows that the process is at its limit again.
void RetryLeftovers() {
  if (g_leftovers.load(std::memory_order_relaxed) == nullptr) return;
  Leftover* rest = g_leftovers.exchange(nullptr);
  while (rest != nullptr && munmap(rest->address, rest->bytes) == 0) {
    delete std::exchange(rest, rest->next);
  }
  if (Leftover* none = nullptr; g_leftovers.compare_exchange_strong(none, rest)) return;
  while (rest != nullptr) Push(std::exchange(rest, rest->next));
}

Result<void*> MapAligned(std::size_t bytes, std::size_t alignment, int protection) {
  const std::size_t padded = bytes + SaturatingSub(alignment, PageSize());
  void* base = mmap(nullptr, padded, protection, kAnonymous, -1, 0);
  if (base == MAP_FAILED) return LastError("mmap");
  Range held = {ToAddress(base), ToAddress(base) + padded};
  absl::Cleanup undo = [&] { Unmap(ToPointer(held.begin), held.size()); };
  const Address begin = AlignUp(held.begin, alignment);
  const Address end = AlignUp(begin + bytes, PageSize());
  if (begin > held.begin) USMM_TRY(TryUnmap(base, begin - held.begin));
  held.begin = begin;
  if (end < held.end) USMM_TRY(TryUnmap(ToPointer(end), held.end - end));
  std::move(undo).Cancel();
  return ToPointer(begin);
}

}  // namespace

std::size_t PageSize() { return static_cast<std::size_t>(getpagesize()); }

std::size_t PhysicalMemory() {
  return static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES)) * PageSize();
}

std::size_t AddressSpaceLimit() {
  rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_AS, &limit);
  return std::min<std::size_t>(limit.rlim_cur, kAddressLimit / 2);  // The rest is the kernel's.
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
  if (mmap(address, bytes, PROT_NONE, kAnonymous | MAP_FIXED, -1, 0) == MAP_FAILED &&
      madvise(address, bytes, MADV_DONTNEED) != 0) {
    return LastError("madvise");
  }
  return {};
}

Result<void*> Map(std::size_t bytes, std::size_t alignment) {
  return MapAligned(bytes, alignment, PROT_READ | PROT_WRITE);
}

Result<void> TryUnmap(void* address, std::size_t bytes) {
  if (munmap(address, bytes) != 0) return LastError("munmap");
  RetryLeftovers();
  return {};
}

void Unmap(void* address, std::size_t bytes) noexcept {
  if (munmap(address, bytes) == 0) return RetryLeftovers();
  madvise(address, bytes, MADV_DONTNEED);
  if (auto* leftover = new (std::nothrow) Leftover{address, bytes, nullptr}) Push(leftover);
}

void PreferHugePages(void* address, std::size_t bytes) { madvise(address, bytes, MADV_HUGEPAGE); }

Result<SharedFile> CreateSharedFile(std::size_t bytes) {
  const int descriptor = memfd_create("usmm", MFD_CLOEXEC);
  if (descriptor < 0) return LastError("memfd_create");
  absl::Cleanup undo = [&] { close(descriptor); };
  struct stat status = {};
  if (ftruncate(descriptor, static_cast<off_t>(bytes)) != 0 || fstat(descriptor, &status) != 0) {
    return LastError("ftruncate");
  }
  std::move(undo).Cancel();
  return SharedFile{getpid(), descriptor, status.st_ino, bytes};
}

Result<void*> MapSharedFile(const SharedFile& file, std::size_t alignment) {
  const bool foreign = file.process != getpid();
  const std::string path = absl::StrCat("/proc/", file.process, "/fd/", file.descriptor);
  struct stat status = {};
  if ((foreign ? stat(path.c_str(), &status) : fstat(file.descriptor, &status)) != 0 ||
      !S_ISREG(status.st_mode) || status.st_ino != file.inode || file.bytes == 0 ||
      static_cast<std::size_t>(status.st_size) != file.bytes) {
    return Error(ErrorCode::kInvalidArgument,
                 "the handle names no memory that its process still shares with this user");
  }
  const int descriptor = foreign ? open(path.c_str(), O_RDWR | O_CLOEXEC) : file.descriptor;
  if (descriptor < 0) return LastError("open");
  const absl::Cleanup close_copy = [&] {
    if (foreign) close(descriptor);
  };
  USMM_ASSIGN(void* base, Reserve(file.bytes, alignment));
  absl::Cleanup undo = [&] { Unmap(base, file.bytes); };
  if (mmap(base, file.bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, descriptor, 0) ==
      MAP_FAILED) {
    return LastError("mmap");
  }
  std::move(undo).Cancel();
  return base;
}

void CloseSharedFile(const SharedFile& file) { close(file.descriptor); }

std::string ReadFile(const char* path, std::size_t most_bytes) {
  const int descriptor = open(path, O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return {};
  const absl::Cleanup close_file = [&] { close(descriptor); };
  std::string text;
  std::array<char, 4096> chunk = {};
  while (text.size() < most_bytes) {
    const ssize_t got = read(descriptor, chunk.data(), chunk.size());
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) break;
    text.append(chunk.data(), got);
  }
  return text;
}

// Registering can take milliseconds, which no fork may catch a guarded static in the middle of.
bool HasProcessBarrier() {
  if (Barrier state = g_barrier; state == Barrier::kUnknown) {
    const bool registered = Membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);
    g_barrier.compare_exchange_strong(state, registered ? Barrier::kPresent : Barrier::kAbsent);
  }
  return g_barrier == Barrier::kPresent;
}

bool ProcessBarrier() {
  if (Membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) return true;
  g_barrier = Barrier::kAbsent;
  return false;
}

void SlowProcessBarrier() {
  if (VisitEveryProcessor()) return;
  // The sandbox forbids that too. What is left is the scheduler's tick, which is also a barrier.
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
}

}  // namespace usmm::internal::system
