#include "usmm/sharing.h"

#include "absl/strings/str_cat.h"
#include "lib/base/host_heap.h"
#include "lib/base/try.h"
#include "lib/front/access.h"
#include "lib/front/imports.h"
#include "lib/front/locate.h"
#include "lib/front/pool_state.h"

namespace usmm {

using internal::Address;
using internal::DeviceState;
using internal::Imports;
using internal::ToAddress;
using internal::ToPointer;

Result<ExportedBlock> Export(const void* block) {
  const internal::Located found = internal::LocateExpectingBlock(ToAddress(block));
  USMM_TRY(internal::CheckBlockStart(found, ToAddress(block), "export"));
  USMM_TRY(found.pool->CheckUsable());
  if (!found.pool->shareable()) {
    return Error(ErrorCode::kUnsupported,
                 absl::StrCat(found.pool->name(), " is not shareable; create one with ",
                              "PoolOptions::shareable, or set USMM_SHAREABLE=1"));
  }
  const Address base = found.pool->allocator().DriverAllocationOf(found.range.begin);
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
  if (block == nullptr || Imports::Get().Close(ToAddress(block))) return {};
  Result<void> refusal = internal::TerseFailure(ErrorCode::kForeignPointer);
  internal::IfHeapAllows(
      [&] { refusal = Error(refusal.code(), "the pointer is not an open import"); });
  return refusal;
}

}  // namespace usmm
