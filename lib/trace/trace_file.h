// A file that rows are appended to through a shared mapping. That costs no system call for a row,
// yet the kernel has the row at once, so it outlives any crash of the process.
//
// Not thread-safe.
#ifndef USMM_LIB_TRACE_TRACE_FILE_H_
#define USMM_LIB_TRACE_TRACE_FILE_H_

#include <cstddef>
#include <string>
#include <string_view>
#include <utility>

#include "usmm/result.h"

namespace usmm::internal {

class TraceFile {
 public:
  explicit TraceFile(std::string path) : path_(std::move(path)) {}
  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;
  // Leaves the file as it is, which is what a forked child has to do.
  ~TraceFile();

  // Creates or empties the file. An old one stays if the disk has no room to begin the new one.
  // kUnavailable if another process is writing it, else kIo.
  Result<void> Open();
  // After a failure, only Finish may be called.
  Result<void> Append(std::string_view row);
  // Cuts the file down to its whole rows, and lets other processes have it.
  Result<void> Finish();

  Error CannotWrite(const std::string& why, ErrorCode code = ErrorCode::kIo) const;

 private:
  Error CannotWrite(int error_number) const;
  // Returns an error number.
  int AllocateWindow(std::size_t offset) const;
  Result<void> MapNextWindow();
  void Unmap();

  const std::string path_;
  int descriptor_ = -1;
  char* window_ = nullptr;  // The file's last bytes. Those not yet written are zero.
  std::size_t file_size_ = 0;
  std::size_t written_ = 0;  // In whole rows.
};

}  // namespace usmm::internal

#endif  // USMM_LIB_TRACE_TRACE_FILE_H_
