// The CPU as a device. All three kinds are private anonymous pages.

#include <algorithm>
#include <cstring>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "backends/backends.h"
#include "backends/cpu/address_sanitizer.h"
#include "backends/cpu/scheduler.h"
#include "backends/cpu/shared_files.h"
#include "lib/base/at_load.h"
#include "lib/base/host_memory.h"
#include "lib/base/pattern_fills.h"
#include "lib/base/range.h"
#include "lib/base/system.h"
#include "lib/base/try.h"

namespace usmm::internal {
namespace cpu {
namespace {

constexpr std::size_t kCacheLine = 64;

std::string ProcessorName() {
  const std::string cpuinfo = system::ReadFile("/proc/cpuinfo", 4 * kKiB);
  for (const absl::string_view line : absl::StrSplit(cpuinfo, '\n')) {
    if (absl::StartsWith(line, "model name")) {
      return std::string(absl::StripAsciiWhitespace(line.substr(line.find(':') + 1)));
    }
  }
  return "CPU";
}

class CpuTransfers final : public Transfers, public PatternFills {
 public:
  Result<void> Copy(NativeStream stream, void* to, std::size_t to_pitch, const void* from,
                    std::size_t from_pitch, Extent2D extent) override {
    return Submit(stream, extent, [=] {
      for (std::size_t row = 0; row < extent.height; ++row) {
        std::memcpy(static_cast<char*>(to) + row * to_pitch,
                    static_cast<const char*>(from) + row * from_pitch, extent.width);
      }
    });
  }

  Result<void> Set(NativeStream stream, void* to, std::size_t pitch, std::uint32_t value,
                   std::size_t value_size, Extent2D extent) override {
    return Submit(stream, extent, [=] {
      for (std::size_t row = 0; row < extent.height; ++row) {
        void* start = static_cast<char*>(to) + row * pitch;
        if (value_size == 1) Repeat<std::uint8_t>(start, extent.width, value);
        if (value_size == 2) Repeat<std::uint16_t>(start, extent.width, value);
        if (value_size == 4) Repeat<std::uint32_t>(start, extent.width, value);
      }
    });
  }

  Result<void> Fill(NativeStream stream, void* to, std::size_t pitch, Extent2D extent,
                    std::span<const unsigned char> pattern) override {
    return Submit(stream, extent, [=, bytes = std::vector(pattern.begin(), pattern.end())] {
      for (std::size_t row = 0; row < extent.height; ++row) {
        FillRow(static_cast<unsigned char*>(to) + row * pitch, extent.width, bytes,
                row * extent.width % bytes.size());
      }
    });
  }

 private:
  // Writes the pattern once, starting from its byte `first`, and then doubles what is written.
  static void FillRow(unsigned char* row, std::size_t width, std::span<const unsigned char> pattern,
                      std::size_t first) {
    std::size_t done = std::min(width, pattern.size());
    const std::size_t head = std::min(done, pattern.size() - first);
    std::memcpy(row, &pattern[first], head);
    std::memcpy(row + head, pattern.data(), done - head);
    for (; done < width; done *= 2) std::memcpy(row + done, row, std::min(done, width - done));
  }

  template <typename Word>
  static void Repeat(void* to, std::size_t bytes, std::uint32_t value) {
    std::fill_n(static_cast<Word*>(to), bytes / sizeof(Word), static_cast<Word>(value));
  }

  static Result<void> Submit(NativeStream stream, Extent2D extent, std::function<void()> work) {
    constexpr std::size_t kCheaperThanWakingAThread = 4 * kKiB;
    return extent.width * extent.height <= kCheaperThanWakingAThread
               ? Scheduler::Get().RunOrEnqueue(stream, std::move(work))
               : Scheduler::Get().Enqueue(stream, std::move(work));
  }
};

class CpuPages final : public PageMapper {
 public:
  std::size_t granularity() const override { return system::PageSize(); }
  bool faults_on_touch() const override { return true; }
  Result<void*> Reserve(std::size_t bytes, std::size_t alignment) override {
    return system::Reserve(bytes, alignment);
  }
  void Unreserve(void* address, std::size_t bytes) override { system::Unmap(address, bytes); }
  // Private memory has no life apart from its address, so mapping and unmapping do all the work.
  Result<Page> Create(std::size_t) override { return Page{}; }
  void Release(Page, std::size_t) override {}
  Result<void> Map(void* address, std::size_t bytes, Page) override {
    return system::Commit(address, bytes);
  }
  void ExpectDenseUse(void* address, std::size_t bytes) override {
    system::PreferHugePages(address, bytes);
  }
  Result<void> Unmap(void* address, std::size_t bytes) override {
    return system::Decommit(address, bytes);
  }
};

// The CPU reaches all of the process's memory as it is.
class CpuForeignMemory final : public ForeignMemory {
 public:
  Result<void> Register(void*, std::size_t) override { return {}; }
  Result<void> Unregister(void*) override { return {}; }
  Result<std::optional<Allocation>> Query(const void*) override { return std::nullopt; }
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(std::size_t memory_size) : memory_size_(memory_size) {}

  DeviceInfo Describe() override {
    DeviceInfo info;
    info.id = "cpu";
    info.name = ProcessorName();
    info.driver = "Linux";
    info.global_mem_size = memory_size_;
    info.max_alloc_size = {memory_size_, memory_size_, memory_size_};
    info.local_mem_size = system::CacheSize();
    info.default_alignment = kCacheLine;
    return info;
  }

  const void* family() const override { return &Scheduler::Get(); }
  bool survives_fork_and_exit() const override { return true; }
  bool free_waits() const override { return false; }

  Result<void*> Allocate(Kind, std::size_t bytes) override {
    return system::Map(bytes, bytes >= kGranule ? kGranule : 1);
  }
  Result<void> Free(Kind, void* base, std::size_t bytes) override {
    return system::TryUnmap(base, bytes);
  }
  Result<std::size_t> FreeBytes() override {
    return std::min(memory_size_, QueryHostMemory(system::PhysicalMemory()).available);
  }

  Streams& streams() override { return Scheduler::Get(); }
  Transfers& transfers() override { return transfers_; }
  PageMapper* page_mapper(Kind) override { return &pages_; }
  Sharing* sharing(Kind) override { return &Files(); }
  ForeignMemory* foreign_memory() override { return &foreign_memory_; }
  MemoryChecker* checker() override { return AddressSanitizer(); }
  DeviceFences* device_fences() override { return &Scheduler::Get(); }

 private:
  // One for the process, so that an import can be closed through any Device.
  static SharedFiles& Files() {
    static SharedFiles& files = *new SharedFiles;
    return files;
  }

  const std::size_t memory_size_;
  CpuTransfers transfers_;
  CpuPages pages_;
  CpuForeignMemory foreign_memory_;
};

Result<int> CountDevices() { return 1; }

Result<std::unique_ptr<Backend>> Open(const BackendRequest& request) {
  if (request.context != nullptr) {
    return Error(ErrorCode::kInvalidArgument, "the CPU has no contexts to adopt");
  }
  return std::make_unique<CpuBackend>(request.host_memory_size);
}

}  // namespace
}  // namespace cpu

const BackendFactory kCpuBackend = {"cpu", cpu::CountDevices, cpu::Open};

USMM_CREATE_AT_LOAD(cpu::CpuBackend(0).sharing(Kind::kDevice));

}  // namespace usmm::internal
