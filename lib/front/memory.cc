#include "usmm/memory.h"

#include "lib/base/try.h"
#include "lib/front/access.h"
#include "lib/front/disposal.h"
#include "lib/front/hits.h"
#include "lib/front/locate.h"
#include "lib/front/pool_state.h"
#include "lib/front/process.h"

namespace usmm {
namespace {

using internal::Access;
using internal::Address;
using internal::FreeForm;
using internal::Located;
using internal::ToAddress;

Result<void> FreeChecked(void* pointer, FreeForm form, const StreamRef* stream) {
  if (pointer == nullptr) return {};
  const Located block = internal::LocateExpectingBlock(ToAddress(pointer));
  // Passed on as it is, since USMM_TRY would copy the error on the heap.
  if (Result<void> checked = internal::CheckBlockStart(block, ToAddress(pointer), "free");
      !checked) {
    return checked;
  }
  return block.pool->Free(block, form, stream);
}

[[gnu::noinline]] Result<void> FreeOutOfLine(void* block, StreamRef stream) {
  if (internal::TryFree(ToAddress(block), stream)) return {};
  return FreeChecked(block, FreeForm::kOnStream, &stream);
}

std::optional<PointerInfo> Describe(const Located& block) {
  if (block.state != Located::State::kLive) return std::nullopt;
  return PointerInfo{internal::ToPointer(block.range.begin), block.range.size(), block.kind,
                     &block.device->info(),
                     block.pool != nullptr ? block.pool->handle() : std::nullopt};
}

}  // namespace

[[gnu::flatten]] Result<void> FreeAsync(void* block, StreamRef stream) {
  if (internal::TryFreeBiased(ToAddress(block), stream)) [[likely]] {
    return {};
  }
  return FreeOutOfLine(block, stream);
}

std::uint64_t internal::SerialOf(const Pool& pool) { return Access::Unwrap(pool).serial(); }

Result<void> internal::FreeInDestructor(void* block, std::uint64_t pool_serial,
                                        const Stream* stream) {
  if (Process::any_reset()) [[unlikely]] {
    const Located found = Locate(ToAddress(block));
    if (found.pool == nullptr || found.pool->serial() != pool_serial) return {};
  }
  if (stream == nullptr) return Free(block);
  // No reset destroys the default stream's handle, so its frees need not ask the driver about one.
  const StreamState& state = Access::Unwrap(*stream);
  const bool handle_lives = &state == &state.device.default_stream() || state.device.IsUsable();
  const StreamRef on = *stream;
  return handle_lives ? FreeAsync(block, on) : FreeChecked(block, FreeForm::kOnStream, &on);
}

Result<void> Free(void* block) { return FreeChecked(block, FreeForm::kPlain, nullptr); }

Result<void> FreeIdle(void* block) { return FreeChecked(block, FreeForm::kIdle, nullptr); }

Result<void> RecordUse(const void* address, StreamRef stream) {
  if (address == nullptr) return {};
  const Located block = internal::LocateExpectingBlock(ToAddress(address));
  const Address base = block.pool != nullptr ? block.range.begin : ToAddress(address);
  USMM_TRY(internal::CheckBlockStart(block, base, "record a use of"));
  if (block.pool->IsGone()) return {};
  USMM_ASSIGN(const internal::ResolvedStream resolved, Access::Resolve(stream));
  return internal::NoteUse(block, resolved);
}

std::optional<PointerInfo> QueryPointer(const void* address) {
  return Describe(internal::Locate(ToAddress(address)));
}

Result<std::optional<PointerInfo>> QueryPointer(const void* address, const Device& device) {
  const Located block = internal::Locate(ToAddress(address));
  const internal::DeviceState& state = *Access::Unwrap(device).state;
  ForeignMemory* driver = state.backend().foreign_memory();
  // For a freed block, the driver would answer with the slab around it.
  if (block.state != Located::State::kForeign || driver == nullptr || address == nullptr) {
    return Describe(block);
  }
  USMM_TRY(state.streams().CheckDriver());
  USMM_ASSIGN(const std::optional<ForeignMemory::Allocation> found, driver->Query(address));
  if (!found) return std::nullopt;
  return PointerInfo{found->base, found->size, found->kind, &state.info(), std::nullopt};
}

}  // namespace usmm
