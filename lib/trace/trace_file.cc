#include "lib/trace/trace_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "lib/base/system.h"
#include "lib/base/try.h"

namespace usmm::internal {
namespace {

constexpr std::size_t kWindowSize = std::size_t{1} << 18;

}  // namespace

Error TraceFile::CannotWrite(const std::string& why, ErrorCode code) const {
  return {code, absl::StrCat("cannot write the trace ", path_, ": ", why)};
}

Error TraceFile::CannotWrite(int error_number) const {
  return CannotWrite(std::generic_category().message(error_number));
}

Result<void> TraceFile::Open() {
  descriptor_ = open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOCTTY, 0666);
  if (descriptor_ < 0) return CannotWrite(errno);
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) return CannotWrite(errno);
  if (!S_ISREG(status.st_mode)) return CannotWrite("it is not a regular file");
  // Some network file systems have no locks. Only a lock that is taken is a reason to stop.
  if (flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return CannotWrite("another process is recording to it", ErrorCode::kUnavailable);
  }
  // A trial, which keeps the old bytes but may add zeros to them.
  if (const int error = AllocateWindow(0); error != 0) {
    return CannotWrite(ftruncate(descriptor_, status.st_size) == 0 ? error : errno);
  }
  if (ftruncate(descriptor_, 0) != 0) return CannotWrite(errno);
  return {};
}

TraceFile::~TraceFile() {
  Unmap();
  if (descriptor_ >= 0) close(descriptor_);
}

int TraceFile::AllocateWindow(std::size_t offset) const {
  // Passing this limit raises SIGXFSZ, which by default ends the program.
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && offset + kWindowSize > limit.rlim_cur) return EFBIG;
  int error = EINTR;
  while (error == EINTR)
    error = posix_fallocate(descriptor_, static_cast<off_t>(offset), kWindowSize);
  return error;
}

Result<void> TraceFile::Append(std::string_view row) {
  std::size_t end = written_;
  while (!row.empty()) {
    if (end == file_size_) USMM_TRY(MapNextWindow());
    const std::size_t size = std::min(row.size(), file_size_ - end);
    std::memcpy(window_ + end % kWindowSize, row.data(), size);
    row.remove_prefix(size);
    end += size;
  }
  written_ = end;
  return {};
}

Result<void> TraceFile::Finish() {
  Unmap();
  const int error = ftruncate(descriptor_, static_cast<off_t>(written_)) == 0 ? 0 : errno;
  flock(descriptor_, LOCK_UN);
  if (error != 0) return CannotWrite(error);
  return {};
}

Result<void> TraceFile::MapNextWindow() {
  Unmap();
  // With the blocks allocated up front, a full disk is an error here and not a SIGBUS later.
  if (const int error = AllocateWindow(file_size_); error != 0) return CannotWrite(error);
  const auto offset = static_cast<off_t>(file_size_);
  void* window =
      mmap(nullptr, kWindowSize, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, offset);
  if (window == MAP_FAILED) return CannotWrite(errno);
  window_ = static_cast<char*>(window);
  file_size_ += kWindowSize;
  return {};
}

void TraceFile::Unmap() {
  if (window_) system::Unmap(std::exchange(window_, nullptr), kWindowSize);
}

}  // namespace usmm::internal
