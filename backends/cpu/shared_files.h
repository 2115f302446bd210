#ifndef USMM_BACKENDS_CPU_SHARED_FILES_H_
#define USMM_BACKENDS_CPU_SHARED_FILES_H_

#include <cstddef>
#include <map>

#include "lib/base/mutex.h"
#include "lib/base/system.h"
#include "usmm/backend.h"

namespace usmm::internal::cpu {

// Shareable memory on the CPU: each allocation is an anonymous file, which another process of the
// same user opens through /proc.
class SharedFiles final : public Sharing {
 public:
  Result<void*> Allocate(std::size_t bytes) override;
  Result<void> Free(void* base, std::size_t bytes) override;
  Result<IpcHandle> Export(void* base) override;
  Result<void*> Open(const IpcHandle& handle) override;
  Result<void> Close(void* base) override;
  Result<std::size_t> SizeOf(void* base) override;

 private:
  Result<void*> Map(const system::SharedFile& file);
  Result<system::SharedFile> Unmap(void* base);

  Mutex mutex_;
  std::map<void*, system::SharedFile> mapped_;
};

}  // namespace usmm::internal::cpu

#endif  // USMM_BACKENDS_CPU_SHARED_FILES_H_
