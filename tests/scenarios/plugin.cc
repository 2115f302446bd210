// A plug-in that uses usmm. Two copies are loaded, each with symbols of its own.
#include "usmm/usmm.h"

extern "C" {

// Null if the default pool refuses.
void* PluginAllocate(std::size_t bytes) {
  static const usmm::Device device = *usmm::Device::Open();
  const usmm::Result<void*> block = device.pool(usmm::Kind::kDevice).Allocate(bytes);
  return block ? *block : nullptr;
}

// Returns the size that the block had, or 0 if it is unknown.
std::size_t PluginFree(void* block) {
  const std::optional<usmm::PointerInfo> info = usmm::QueryPointer(block);
  return info && usmm::Free(block) ? info->size : 0;
}

}  // extern "C"
