#include "backends/cpu/shared_files.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "lib/base/range.h"
#include "lib/base/try.h"

namespace usmm::internal::cpu {

static_assert(sizeof(system::SharedFile) <= sizeof(IpcHandle));

Result<void*> SharedFiles::Allocate(std::size_t bytes) {
  USMM_ASSIGN(const system::SharedFile file, system::CreateSharedFile(bytes));
  absl::Cleanup undo = [&] { system::CloseSharedFile(file); };
  USMM_ASSIGN(void* base, Map(file));
  std::move(undo).Cancel();
  return base;
}

Result<void> SharedFiles::Free(void* base, std::size_t /*bytes*/) {
  USMM_ASSIGN(const system::SharedFile file, Unmap(base));
  system::CloseSharedFile(file);
  return {};
}

Result<IpcHandle> SharedFiles::Export(void* base) {
  IpcHandle handle{};
  const Lock lock(mutex_);
  std::memcpy(handle.data(), &mapped_.at(base), sizeof(system::SharedFile));
  return handle;
}

Result<void*> SharedFiles::Open(const IpcHandle& handle) {
  system::SharedFile file;
  std::memcpy(&file, handle.data(), sizeof file);
  if (std::any_of(handle.begin() + sizeof file, handle.end(),
                  [](auto byte) { return byte != 0; })) {
    return Error(ErrorCode::kInvalidArgument, "the handle is not one of the CPU's");
  }
  return Map(file);
}

Result<void> SharedFiles::Close(void* base) {
  USMM_TRY(Unmap(base));
  return {};
}

Result<std::size_t> SharedFiles::SizeOf(void* base) {
  const Lock lock(mutex_);
  return mapped_.at(base).bytes;
}

Result<void*> SharedFiles::Map(const system::SharedFile& file) {
  USMM_ASSIGN(void* base, system::MapSharedFile(file, kGranule));
  absl::Cleanup undo = [&] { system::Unmap(base, file.bytes); };
  const Lock lock(mutex_);
  mapped_[base] = file;
  std::move(undo).Cancel();
  return base;
}

Result<system::SharedFile> SharedFiles::Unmap(void* base) {
  const Lock lock(mutex_);
  const system::SharedFile file = mapped_.at(base);
  USMM_TRY(system::TryUnmap(base, file.bytes));
  mapped_.erase(base);
  return file;
}

}  // namespace usmm::internal::cpu
