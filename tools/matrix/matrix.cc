#include "tools/matrix/matrix.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>
#include <set>

#include "absl/numeric/int128.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "lib/base/try.h"
#include "usmm/memory.h"
#include "usmm/text.h"
#include "usmm/transfer.h"

namespace usmm::matrix {
namespace {

constexpr std::size_t kKiB = 1024;
constexpr std::size_t kMiB = kKiB * kKiB;
constexpr std::size_t kGiB = kKiB * kMiB;
// Odd, so that any rounding of a request at the limit passes the limit.
constexpr std::size_t kLoweredLimit = 6 * kMiB + 3;

struct Case {
  Form form;
  bool async;
  std::size_t count;  // 1 but for arrays.
  std::size_t size;
  std::size_t alignment;

  absl::uint128 bytes() const { return absl::uint128(count) * size; }
};

std::set<std::size_t> Sizes(std::size_t limit) {
  std::set<std::size_t> sizes = {0, 1, SIZE_MAX / 2 + 1, SIZE_MAX - 255, SIZE_MAX};
  for (const std::size_t border : {4 * kKiB, 2 * kMiB, 4 * kGiB, limit}) {
    sizes.insert({border - 1, border, border + 1});
  }
  return sizes;
}

std::vector<Case> Cases(std::size_t limit) {
  constexpr std::array<std::size_t, 9> kAlignments = {1,  4 * kKiB, 64 * kKiB,         2 * kMiB, 3,
                                                      24, 96,       2 * kMaxAlignment, SIZE_MAX};
  std::vector<Case> cases;
  for (const bool async : {false, true}) {
    for (const std::size_t size : Sizes(limit)) {
      cases.push_back({async ? kAsync : kPlain, async, 1, size, 0});
      for (const std::size_t alignment : kAlignments) {
        cases.push_back({kAligned, async, 1, size, alignment});
      }
      const std::size_t element = size % 16 == 0 ? 16 : 1;
      for (const std::size_t alignment : {std::size_t{0}, 64 * kKiB, std::size_t{24}}) {
        cases.push_back({kArray, async, size / element, element, alignment});
      }
    }
    // An empty element, and products that wrap around to 0, to 2 and to 4096.
    cases.push_back({kArray, async, 1, 0, 0});
    cases.push_back({kArray, async, 4 * kGiB, 4 * kGiB, 0});
    cases.push_back({kArray, async, SIZE_MAX / 2 + 2, 2, 0});
    cases.push_back({kArray, async, 4 * kKiB, SIZE_MAX / (4 * kKiB) + 2, 0});
  }
  return cases;
}

std::string Describe(const Case& c, std::size_t limit) {
  return absl::StrFormat("Allocate%s%s(%s%d, alignment %d) under a limit of %d",
                         c.form == kArray ? "Array" : "", c.async ? "Async" : "",
                         c.form == kArray ? absl::StrCat(c.count, " x ") : "", c.size, c.alignment,
                         limit);
}

Error Wrong(const std::string& what) { return {ErrorCode::kInvalidArgument, what}; }

Error Unexpected(const Error& got, ErrorCode wanted) {
  return Wrong(absl::StrFormat("expected %s, got %s%s%s", ToString(wanted), ToString(got.code),
                               got.message.empty() ? "" : ": ", got.message));
}

// Makes the requests of one pool. A failed Result is a wrong answer.
class Prober {
 public:
  Prober(const Device& device, const Pool& pool, const Stream& stream, Report& report)
      : device_(device), pool_(pool), stream_(stream), report_(report) {}

  Result<void> Probe(const Case& c) {
    const PoolStats before = pool_.stats();
    const Result<void*> block = Request(c);
    Result<void> verdict = Judge(c, block, before);
    if (block) {
      USMM_TRY(c.async ? FreeAsync(*block, stream_) : Free(*block));
      // Lets no frees pile up, which keeps the footprint at one block.
      USMM_TRY(device_.Synchronize());
    }
    if (verdict && pool_.stats().live_bytes != before.live_bytes) return Wrong("bytes stay live");
    return verdict;
  }

 private:
  Result<void*> Request(const Case& c) const {
    if (c.form == kArray) {
      return c.async ? pool_.AllocateArrayAsync(c.count, c.size, stream_, c.alignment)
                     : pool_.AllocateArray(c.count, c.size, c.alignment);
    }
    return c.async ? pool_.AllocateAsync(c.size, stream_, c.alignment)
                   : pool_.Allocate(c.size, c.alignment);
  }

  Result<void> Judge(const Case& c, const Result<void*>& block, const PoolStats& before) {
    const std::size_t limit = device_.info().max_alloc_size[pool_.kind()];
    const bool bad_size = c.bytes() == 0 || c.bytes() > limit;
    const bool bad_alignment = std::popcount(c.alignment) > 1 || c.alignment > kMaxAlignment;
    if (!bad_size && !bad_alignment) {
      if (block) return JudgeBlock(c, *block);
      if (block.code() != ErrorCode::kOutOfMemory) return Unexpected(block.error(), ErrorCode::kOk);
      ++report_.out_of_memory;
      return {};
    }

    // With two faults in one request, either may be named.
    const Error& error = block.error();
    if (!(bad_size && error.code == ErrorCode::kInvalidSize) &&
        !(bad_alignment && error.code == ErrorCode::kInvalidAlignment)) {
      return Unexpected(error, bad_size ? ErrorCode::kInvalidSize : ErrorCode::kInvalidAlignment);
    }
    if (error.code == ErrorCode::kInvalidSize && c.bytes() > limit && c.bytes() <= SIZE_MAX &&
        (error.requested_bytes != c.bytes() || error.limit_bytes != limit)) {
      return Wrong("the error does not give the request and the limit");
    }
    const PoolStats after = pool_.stats();
    if (after.allocations != before.allocations || after.reserved_bytes > before.reserved_bytes) {
      return Wrong("the refused call changed the pool");
    }
    return {};
  }

  Result<void> JudgeBlock(const Case& c, void* block) const {
    const auto bytes = static_cast<std::size_t>(c.bytes());
    const std::size_t alignment = std::max(c.alignment, device_.info().default_alignment);
    if (reinterpret_cast<std::uintptr_t>(block) % alignment != 0) {
      return Wrong("the block is misaligned");
    }
    char* const last = static_cast<char*>(block) + bytes - 1;
    const std::optional<PointerInfo> info = QueryPointer(last);
    if (!info || info->base != block || info->size != bytes || info->kind != pool_.kind()) {
      return Wrong("a query of the last byte does not give the block");
    }
    const char written = static_cast<char>(pool_.stats().allocations | 1);
    char read = 0;
    USMM_TRY(Fill(last, 1, &written, 1, stream_));
    USMM_TRY(Copy(&read, last, 1, stream_));
    USMM_TRY(stream_.Synchronize());
    if (read != written) return Wrong("the last byte does not keep its value");
    return {};
  }

  const Device& device_;
  const Pool& pool_;
  const Stream& stream_;
  Report& report_;
};

void Count(const Result<void>& verdict, Form form, const std::string& request, Row& row,
           Report& report) {
  ++row.forms[form].cases;
  if (verdict) return;
  ++row.forms[form].failed;
  report.failures.push_back(absl::StrFormat("%s, %s memory, %s: %s: %s", report.device,
                                            ToString(row.kind), ToString(row.strategy), request,
                                            verdict.error().message));
}

// Valid requests above `largest_block` are left out.
Result<void> RunRow(const Device& device, std::size_t largest_block, Row& row, Report& report) {
  const DeviceInfo& info = device.info();
  const std::size_t limit = info.max_alloc_size[row.kind];
  PoolOptions options;
  options.strategy = row.strategy;
  const Result<Pool> pool = device.CreatePool(row.kind, options);
  if (limit == 0) {
    row.unsupported = true;
    const Error error = pool ? pool->Allocate(1).error() : pool.error();
    if (error.code != ErrorCode::kUnsupportedKind) {
      return Unexpected(error, ErrorCode::kUnsupportedKind);
    }
    return {};
  }
  if (pool.code() == ErrorCode::kUnsupported && row.strategy == Strategy::kDriver &&
      !info.abilities.driver_pools) {
    row.unsupported = true;
    return {};
  }
  USMM_TRY(pool);
  if (pool->max_alloc_size() != limit) return Wrong("the pool's limit is not the device's");

  USMM_ASSIGN(const Stream stream, device.CreateStream());
  Prober prober(device, *pool, stream, report);
  for (const Case& c : Cases(limit)) {
    if (c.bytes() > largest_block && c.bytes() <= limit) continue;
    Count(prober.Probe(c), c.form, Describe(c, limit), row, report);
  }
  row.peak_reserved_bytes = std::max(row.peak_reserved_bytes, pool->stats().peak_reserved_bytes);
  return {};
}

Result<void> CheckLowered(std::size_t real, std::size_t lowered) {
  if (lowered == std::min(real, kLoweredLimit)) return {};
  return Wrong(absl::StrCat("the query shows ", lowered));
}

}  // namespace

std::size_t Report::cases() const {
  std::size_t count = 0;
  for (const Row& row : rows) {
    for (const Tally& tally : row.forms) count += tally.cases;
  }
  return count;
}

Result<Report> Run(const std::string& device_id, const Options& options) {
  DeviceOptions lowered_options = options.device;
  lowered_options.max_alloc_size = std::min(options.device.max_alloc_size, kLoweredLimit);
  USMM_ASSIGN(const Device real, Device::Open(device_id, options.device));
  USMM_ASSIGN(const Device lowered, Device::Open(device_id, lowered_options));

  Report report;
  report.device = real.info().id;
  for (const Kind kind : kAllKinds) {
    for (const Strategy strategy : {Strategy::kArena, Strategy::kDriver}) {
      Row row{kind, strategy, real.info().max_alloc_size[kind]};
      const Result<void> shown =
          CheckLowered(row.max_alloc_size, lowered.info().max_alloc_size[kind]);
      Count(shown, kPlain, "lowering the limit", row, report);
      for (const Device& device : {real, lowered}) {
        Count(RunRow(device, options.full_size ? kUnlimited : kLoweredLimit, row, report), kPlain,
              "creating the pool", row, report);
      }
      report.rows.push_back(row);
    }
  }
  return report;
}

}  // namespace usmm::matrix
