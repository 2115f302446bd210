#include "backends/cpu/shared_files.h"

#include <cstring>

#include "lib/base/range.h"
#include "lib/base/try.h"

namespace usmm::internal::cpu {

static_assert(sizeof(system::SharedFile) <= sizeof(IpcHandle));

Result<void*> SharedFiles::Allocate(std::size_t bytes) {
  USMM_ASSIGN(const system::SharedFile file, system::CreateSharedFile(bytes));
  Result<void*> base = Map(file);
  if (!base) system::CloseSharedFile(file);
  return base;
}

Result<void> SharedFiles::Free(void* base, std::size_t /*bytes*/) {
  system::CloseSharedFile(Unmap(base));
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
  return Map(file);
}

Result<void> SharedFiles::Close(void* base) {
  Unmap(base);
  return {};
}

Result<void*> SharedFiles::Map(const system::SharedFile& file) {
  USMM_ASSIGN(void* base, system::MapSharedFile(file, kGranule));
  const Lock lock(mutex_);
  mapped_[base] = file;
  return base;
}

system::SharedFile SharedFiles::Unmap(void* base) {
  const Lock lock(mutex_);
  const system::SharedFile file = mapped_.extract(base).mapped();
  system::Unmap(base, file.bytes);
  return file;
}

}  // namespace usmm::internal::cpu
