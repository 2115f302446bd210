#ifndef USMM_LIB_BACKING_PLAIN_MEMORY_H_
#define USMM_LIB_BACKING_PLAIN_MEMORY_H_

#include <cstddef>

#include "usmm/backend.h"

namespace usmm::internal {

// A pool's plain driver allocations: ordinary ones, or those that other processes can open.
class PlainMemory {
 public:
  PlainMemory(Backend& backend, Kind kind, bool shareable)
      : backend_(backend), sharing_(shareable ? backend.sharing(kind) : nullptr), kind_(kind) {}

  Result<void*> Allocate(std::size_t bytes) const {
    return sharing_ != nullptr ? sharing_->Allocate(bytes) : backend_.Allocate(kind_, bytes);
  }
  Result<void> Free(void* base, std::size_t bytes) const {
    return sharing_ != nullptr ? sharing_->Free(base, bytes) : backend_.Free(kind_, base, bytes);
  }

 private:
  Backend& backend_;
  Sharing* sharing_;
  Kind kind_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_BACKING_PLAIN_MEMORY_H_
