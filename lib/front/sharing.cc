#include "usmm/sharing.h"

#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/at_load.h"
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

// Many blocks lie in one allocation, which some drivers refuse to open twice.
class OpenAllocations {
 public:
  static OpenAllocations& Get() {
    static OpenAllocations& allocations = *new OpenAllocations;
    return allocations;
  }

  Result<Address> Open(const DeviceState& device, const IpcHandle& handle) {
    const internal::Lock lock(mutex_);
    const Key key = {device.info().id, handle};
    if (!open_.contains(key)) {
      USMM_ASSIGN(void* base, device.backend().sharing(Kind::kDevice)->Open(handle));
      open_[key].base = base;
    }
    ++open_[key].users;
    return ToAddress(open_[key].base);
  }

  Result<void> Close(const DeviceState& device, const IpcHandle& handle) {
    const internal::Lock lock(mutex_);
    const auto found = open_.find({device.info().id, handle});
    if (found->second.users == 1) {
      USMM_TRY(device.backend().sharing(Kind::kDevice)->Close(found->second.base));
    }
    if (--found->second.users == 0) open_.erase(found);
    return {};
  }

 private:
  using Key = std::pair<std::string, IpcHandle>;
  struct Allocation {
    void* base = nullptr;
    std::size_t users = 0;
  };

  internal::Mutex mutex_;
  std::map<Key, Allocation> open_;
};

USMM_CREATE_AT_LOAD(OpenAllocations::Get());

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
  USMM_ASSIGN(const Address base, OpenAllocations::Get().Open(*state, block.handle));
  const internal::Range range = {base + block.offset, base + block.offset + block.size};
  if (!OutsideBlocks::Get().Add({range, Kind::kDevice, state, block.handle})) {
    (void)OpenAllocations::Get().Close(*state, block.handle);
    return Error(ErrorCode::kInvalidArgument,
                 "the block overlaps an earlier import, which has to be closed first");
  }
  return ToPointer(range.begin);
}

Result<void> CloseImport(void* block) {
  if (block == nullptr) return {};
  std::optional<OutsideBlock> import = OutsideBlocks::Get().Drop(ToAddress(block), Kind::kDevice);
  if (!import) return Error(ErrorCode::kForeignPointer, "the pointer is not an open import");
  if (internal::IsGone(import->device->backend())) return {};
  Result<void> closed = OpenAllocations::Get().Close(*import->device, import->handle);
  if (!closed) OutsideBlocks::Get().Add(*std::move(import));
  return closed;
}

}  // namespace usmm
