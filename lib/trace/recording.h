// One trace being written: turns requests into rows of CSV.
//
// Not thread-safe. Rows appear in the order of the calls.
#ifndef USMM_LIB_TRACE_RECORDING_H_
#define USMM_LIB_TRACE_RECORDING_H_

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "lib/trace/recorder.h"
#include "lib/trace/trace_file.h"

namespace usmm::internal {

class Recording {
 public:
  // Fails as TraceFile::Create does.
  static Result<std::unique_ptr<Recording>> Start(const std::string& path);

  void AddAllocation(const TracedRequest& request, const void* block, std::string_view tag);
  void AddFree(const TracedRequest& request, const void* block);
  void AddRefusal(const TracedRequest& request, const Error& error, std::string_view tag);

  // After a failed write no row is added, so that the file is a true start of the run.
  bool failed() const { return !outcome_; }
  // Returns the first failure. Only a trace with none gets its end row.
  Result<void> Finish();

 private:
  using Clock = std::chrono::steady_clock;

  struct Row {
    const char* op = "";
    std::uint64_t id = 0;
    const void* block = nullptr;  // Null in a refusal, which has no id either.
    std::string_view tag = {};
    std::string_view note = {};
  };

  explicit Recording(std::unique_ptr<TraceFile> file) : file_(std::move(file)) {}

  void Add(const TracedRequest& request, const Row& row);
  void Write(std::string_view text);

  const std::unique_ptr<TraceFile> file_;
  const Clock::time_point start_ = Clock::now();
  Result<void> outcome_;
  std::string text_;  // Kept for its capacity.

  std::uint64_t next_id_ = 0;
  absl::flat_hash_map<const void*, std::uint64_t> live_ids_;
  // Small numbers, in order of appearance.
  absl::flat_hash_map<std::uint64_t, std::size_t> streams_;
  absl::flat_hash_map<const void*, std::size_t> pools_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_TRACE_RECORDING_H_
