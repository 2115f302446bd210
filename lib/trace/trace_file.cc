#include "lib/trace/trace_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "lib/base/try.h"

namespace usmm::internal {
namespace {

constexpr std::size_t kWindowSize = std::size_t{1} << 18;

Error CannotWrite(const std::string& path, const std::string& why,
                  ErrorCode code = ErrorCode::kIo) {
  return {code, absl::StrCat("cannot write the trace ", path, ": ", why)};
}

Error CannotWrite(const std::string& path, int error_number) {
  return CannotWrite(path, std::generic_category().message(error_number));
}

}  // namespace

Result<std::unique_ptr<TraceFile>> TraceFile::Create(const std::string& path) {
  const int descriptor = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOCTTY, 0666);
  if (descriptor < 0) return CannotWrite(path, errno);
  std::unique_ptr<TraceFile> file(new TraceFile(path, descriptor));

  struct stat status{};
  if (fstat(descriptor, &status) != 0) return CannotWrite(path, errno);
  if (!S_ISREG(status.st_mode)) return CannotWrite(path, "it is not a regular file");
  // Some network file systems have no locks. Only a lock that is taken is a reason to stop.
  if (flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return CannotWrite(path, "another process is recording to it", ErrorCode::kUnavailable);
  }
  if (ftruncate(descriptor, 0) != 0) return CannotWrite(path, errno);
  return file;
}

TraceFile::~TraceFile() {
  Unmap();
  close(descriptor_);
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
  if (error != 0) return CannotWrite(path_, error);
  return {};
}

Result<void> TraceFile::MapNextWindow() {
  Unmap();
  // With the blocks allocated up front, a full disk is an error here and not a SIGBUS later.
  const auto offset = static_cast<off_t>(file_size_);
  int error = EINTR;
  while (error == EINTR) error = posix_fallocate(descriptor_, offset, kWindowSize);
  if (error != 0) return CannotWrite(path_, error);
  void* window =
      mmap(nullptr, kWindowSize, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, offset);
  if (window == MAP_FAILED) return CannotWrite(path_, errno);
  window_ = static_cast<char*>(window);
  file_size_ += kWindowSize;
  return {};
}

void TraceFile::Unmap() {
  if (window_) munmap(std::exchange(window_, nullptr), kWindowSize);
}

}  // namespace usmm::internal
