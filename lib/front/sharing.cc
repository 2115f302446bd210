#include "usmm/sharing.h"

#include <functional>
#include <map>
#include <string>
#include <tuple>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "lib/base/at_load.h"
#include "lib/base/host_heap.h"
#include "lib/base/try.h"
#include "lib/front/access.h"
#include "lib/front/locate.h"
#include "lib/front/outside_blocks.h"
#include "lib/front/pool_state.h"

namespace usmm {
namespace {

using internal::Address;
using internal::DeviceState;
using internal::OutsideBlock;
using internal::OutsideBlocks;
using internal::ToAddress;
using internal::ToPointer;

Sharing& SharingOf(const DeviceState& device) { return *device.backend().sharing(Kind::kDevice); }

// The imported blocks, and the allocations that they lie in. Many lie in one, which some drivers
// refuse to open twice. Thread-safe.
class Imports {
 public:
  static Imports& Get() {
    static Imports& imports = *new Imports;
    return imports;
  }

  Result<void*> Open(const std::shared_ptr<DeviceState>& device, const ExportedBlock& block) {
    const internal::Lock lock(mutex_);
    const auto entry = open_.try_emplace({device->info().id, block.handle}).first;
    Allocation& allocation = entry->second;
    const absl::Cleanup close_if_unused = [&] { CloseIfUnused(*device, entry); };
    if (allocation.base == nullptr) {
      USMM_ASSIGN(allocation.base, SharingOf(*device).Open(block.handle));
    }
    USMM_ASSIGN(const std::size_t size, SharingOf(*device).SizeOf(allocation.base));
    if (block.offset + block.size > size) {
      return Error(
          ErrorCode::kInvalidArgument,
          absl::StrCat("these bytes are not an exported block: ", block.size, " bytes at offset ",
                       block.offset, " run past an allocation of ", size));
    }
    const Address begin = ToAddress(allocation.base) + block.offset;
    const bool repeated = OutsideBlocks::Get().Around(begin).has_value();
    if (!OutsideBlocks::Get().Add(
            {{begin, begin + block.size}, Kind::kDevice, device, block.handle})) {
      return Error(ErrorCode::kInvalidArgument,
                   "the block overlaps an earlier import, which has to be closed first");
    }
    if (!repeated) ++allocation.blocks;
    return ToPointer(begin);
  }

  // False if no import starts there.
  Result<bool> Close(Address address) {
    // Keeps the device, so that it is not destroyed under the lock.
    const std::optional<OutsideBlock> kept = OutsideBlocks::Get().Around(address);
    const internal::Lock lock(mutex_);
    return OutsideBlocks::Get().Close(address, Kind::kDevice,
                                      [this](const OutsideBlock& block) { return Leave(block); });
  }

 private:
  struct Allocation {
    void* base = nullptr;
    std::size_t blocks = 0;
  };
  using ByDeviceAndHandle = std::map<std::tuple<std::string, IpcHandle>, Allocation, std::less<>>;

  Result<void> Leave(const OutsideBlock& block) {
    const auto entry = open_.find(std::tie(block.device->info().id, block.handle));
    if (entry->second.blocks == 1 && !internal::IsGone(block.device->backend())) {
      USMM_TRY(SharingOf(*block.device).Close(entry->second.base));
    }
    if (--entry->second.blocks == 0) open_.erase(entry);
    return {};
  }

  // An allocation that the driver will not close stays listed, for the next import to use.
  void CloseIfUnused(const DeviceState& device, ByDeviceAndHandle::iterator entry) {
    if (entry->second.blocks > 0) return;
    void* base = entry->second.base;
    internal::IfHeapAllows([&] {
      if (base == nullptr || SharingOf(device).Close(base)) open_.erase(entry);
    });
  }

  internal::Mutex mutex_;
  ByDeviceAndHandle open_;
};

USMM_CREATE_AT_LOAD(Imports::Get());

}  // namespace

Result<ExportedBlock> Export(const void* block) {
  const internal::Located found = internal::LocateExpectingBlock(ToAddress(block));
  USMM_TRY(internal::CheckBlockStart(found, ToAddress(block), "export"));
  USMM_TRY(found.device->streams().CheckDriver());
  if (!found.pool->shareable()) {
    return Error(ErrorCode::kUnsupported,
                 absl::StrCat(found.pool->name(), " is not shareable; create one with ",
                              "PoolOptions::shareable, or set USMM_SHAREABLE=1"));
  }
  const Address base = found.pool->allocator().PlainAllocationOf(found.range.begin);
  USMM_ASSIGN(const IpcHandle handle,
              found.device->backend().sharing(found.kind)->Export(ToPointer(base)));
  return ExportedBlock{handle, found.range.begin - base, found.range.size()};
}

Result<void*> Import(const Device& device, const ExportedBlock& block) {
  const std::shared_ptr<DeviceState>& state = internal::Access::Unwrap(device).state;
  USMM_TRY(state->streams().CheckDriver());
  if (!state->info().abilities.sharing) {
    return Error(ErrorCode::kUnsupported,
                 absl::StrCat(state->info().id, " cannot open other processes' memory"));
  }
  if (block.size == 0 || block.size > internal::kAddressLimit ||
      block.offset > internal::kAddressLimit) {
    return Error(ErrorCode::kInvalidArgument, "these bytes are not an exported block");
  }
  return Imports::Get().Open(state, block);
}

Result<void> CloseImport(void* block) {
  if (block == nullptr) return {};
  USMM_ASSIGN(const bool found, Imports::Get().Close(ToAddress(block)));
  if (found) return {};
  Result<void> refusal = internal::TerseFailure(ErrorCode::kForeignPointer);
  internal::IfHeapAllows(
      [&] { refusal = Error(refusal.code(), "the pointer is not an open import"); });
  return refusal;
}

}  // namespace usmm
