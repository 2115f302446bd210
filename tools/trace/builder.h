// Gives the rows of a trace their meaning: checks the cells, and pairs frees with allocations.
#ifndef USMM_TOOLS_TRACE_BUILDER_H_
#define USMM_TOOLS_TRACE_BUILDER_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/numeric/int128.h"
#include "tools/trace/header.h"
#include "tools/trace/reader.h"
#include "tools/trace/rows.h"

namespace usmm::trace {

class Builder {
 public:
  explicit Builder(const Header& header);

  Result<void> Add(const Row& row);

  // `rest` is what followed the last line end. `broken_off` says that the file is known to be cut.
  Result<Trace> Finish(const Result<Row>& rest, bool broken_off) &&;

 private:
  struct PoolUse {
    std::uint64_t reserved_bytes = 0;
    std::int64_t live_blocks = 0;
    std::size_t last_event = 0;
  };

  Result<void> AddAlloc(const Row& row);
  Result<void> AddFree(const Row& row);
  Result<void> AddEvent(const Row& row, Op op, std::uint32_t block);
  Result<void> AddRefusal(const Row& row);
  Result<void> AddStart(const Row& row);
  bool IsPartial(const Row& row) const;
  void SumReservedBytes();

  std::string_view Cell(const Row& row, Column column) const {
    return row[header_.positions[column]];
  }
  Error BadCell(const Row& row, Column column, const std::string& problem) const;
  Result<std::uint64_t> Number(const Row& row, Column column) const;
  Result<std::uint64_t> NumberOrZero(const Row& row, Column column) const;
  std::uint32_t Tag(const Row& row);

  const Header header_;
  const char decimal_mark_;
  Trace trace_;
  bool awaiting_end_ = false;  // Between a recorder's start and end rows.

  absl::flat_hash_map<std::uint64_t, std::uint32_t> live_blocks_;  // By id.
  absl::flat_hash_map<std::uint64_t, std::uint32_t> streams_;
  absl::flat_hash_map<std::string, std::uint32_t> tags_;
  absl::flat_hash_map<std::uint64_t, PoolUse> pools_;
  absl::uint128 live_bytes_ = 0;
};

}  // namespace usmm::trace

#endif  // USMM_TOOLS_TRACE_BUILDER_H_
