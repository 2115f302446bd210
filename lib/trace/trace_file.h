// A file that rows are appended to through a shared mapping. That costs no system call for a row,
// yet the kernel has the row at once, so it outlives any crash of the process.
//
// Not thread-safe.
#ifndef USMM_LIB_TRACE_TRACE_FILE_H_
#define USMM_LIB_TRACE_TRACE_FILE_H_

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "usmm/result.h"

namespace usmm::internal {

class TraceFile {
 public:
  // Creates or empties the file. kUnavailable if another process is writing it, else kIo.
  static Result<std::unique_ptr<TraceFile>> Create(const std::string& path);

  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;
  // Leaves the file as it is, which is what a forked child has to do.
  ~TraceFile();

  // After a failure, only Finish may be called.
  Result<void> Append(std::string_view row);
  // Cuts the file down to its whole rows, and lets other processes have it.
  Result<void> Finish();

 private:
  TraceFile(std::string path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}

  Result<void> MapNextWindow();
  void Unmap();

  const std::string path_;
  const int descriptor_;
  char* window_ = nullptr;  // The file's last bytes. Those not yet written are zero.
  std::size_t file_size_ = 0;
  std::size_t written_ = 0;  // In whole rows.
};

}  // namespace usmm::internal

#endif  // USMM_LIB_TRACE_TRACE_FILE_H_
