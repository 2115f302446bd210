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
#include <unordered_map>

#include "lib/trace/recorder.h"
#include "lib/trace/trace_file.h"

namespace usmm::internal {

class Recording {
 public:
  // Fails as TraceFile::Open does.
  static Result<std::unique_ptr<Recording>> Start(const std::string& path);

  // If one of these throws, call FailForLackOfHeap.
  void AddAllocation(const TracedRequest& request, const void* block, std::string_view tag);
  void AddFree(const TracedRequest& request, const void* block);
  void AddRefusal(const TracedRequest& request, const Error& error, std::string_view tag);

  // After a failed write no row is added, so that the file is a true start of the run.
  bool failed() const { return !outcome_; }
  void FailForLackOfHeap() noexcept {
    if (!failed()) outcome_ = no_heap_;
  }
  // Returns the first failure. Only a trace with none gets its end row.
  Result<void> Finish() noexcept;

 private:
  using Clock = std::chrono::steady_clock;

  struct Row {
    const char* op = "";
    std::uint64_t id = 0;
    const void* block = nullptr;  // Null in a refusal, which has no id either.
    std::string_view tag = {};
    std::string_view note = {};
  };

  explicit Recording(const std::string& path);

  void Add(const TracedRequest& request, const Row& row);
  void Write(std::string_view text);

  TraceFile file_;
  const Result<void> no_heap_;  // Made while there is still heap for it.
  const Clock::time_point start_ = Clock::now();
  Result<void> outcome_;
  std::string text_;  // Kept for its capacity.

  std::uint64_t next_id_ = 0;
  std::unordered_map<const void*, std::uint64_t> live_ids_;
  // Small numbers, in order of appearance.
  std::unordered_map<std::uint64_t, std::size_t> streams_;
  std::unordered_map<const void*, std::size_t> pools_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_TRACE_RECORDING_H_
