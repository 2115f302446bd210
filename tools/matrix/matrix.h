// The allocation-limit matrix: kind x strategy x call form x size x alignment on one device, each
// answer compared with the one that the contract requires. `usmm check` and the tests both run it.
#ifndef USMM_TOOLS_MATRIX_MATRIX_H_
#define USMM_TOOLS_MATRIX_MATRIX_H_

#include <array>
#include <cstddef>
#include <string>
#include <vector>

#include "usmm/device.h"

namespace usmm::matrix {

// Aligned and array calls are made both with a stream and without.
enum Form { kPlain, kAsync, kAligned, kArray };
inline constexpr std::array kFormNames = {"plain", "async", "aligned", "array"};

struct Options {
  // By default only a few MiB are held at a time, so the matrix is safe beside other work: the
  // accepting side of MaxAllocSize is probed under a lowered limit. This allocates up to the real
  // limit as well, which is for simulated devices.
  bool full_size = false;
  DeviceOptions device = {};
};

struct Tally {
  std::size_t cases = 0;
  std::size_t failed = 0;
};

struct Row {
  Kind kind = Kind::kDevice;
  Strategy strategy = Strategy::kArena;
  std::size_t max_alloc_size = 0;
  // The device lacks the kind or the strategy, so the cases check for the error that says so.
  bool unsupported = false;
  std::array<Tally, kFormNames.size()> forms = {};
  std::size_t peak_reserved_bytes = 0;
};

struct Report {
  std::size_t cases() const;

  std::string device;
  std::vector<Row> rows;
  std::vector<std::string> failures;  // The request, and what was wrong with the answer.
  std::size_t out_of_memory = 0;      // Valid requests that found no room. The contract allows it.
};

// Fails only if the device cannot be opened.
Result<Report> Run(const std::string& device_id, const Options& options = {});

}  // namespace usmm::matrix

#endif  // USMM_TOOLS_MATRIX_MATRIX_H_
