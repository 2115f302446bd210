// Opening a block of a shareable pool in another process.
//
//   usmm::ExportedBlock ticket = usmm::Export(block).value();  // Send these bytes by any means.
//
//   void* view = usmm::Import(device, ticket).value();  // In the other process.
//   usmm::CloseImport(view).value();
//
// The exporter keeps the block live for as long as importers use it. On CUDA the handle is a
// CUipcMemHandle, and blocks of a shareable pool also work with cuIpcGetMemHandle directly.
#ifndef USMM_SHARING_H_
#define USMM_SHARING_H_

#include <cstdint>

#include "usmm/device.h"
#include "usmm/export.h"
#include "usmm/result.h"
#include "usmm/types.h"

namespace usmm {

struct ExportedBlock {
  IpcHandle handle{};        // The driver's allocation that holds the block.
  std::uint64_t offset = 0;  // Of the block in that allocation.
  std::uint64_t size = 0;
};

// kUnsupported unless the block's pool is shareable.
USMM_API Result<ExportedBlock> Export(const void* block);

// Until it is closed, queries and bounds checks treat the result as a device block with no pool.
// Importing a block twice gives the same address, to be closed twice.
USMM_API Result<void*> Import(const Device& device, const ExportedBlock& block);
// Work that is already queued may still use the block. On a GPU, closing the last block of an
// allocation waits up to 10 s for that work, so that the exporter may free the memory next.
USMM_API Result<void> CloseImport(void* block);

}  // namespace usmm

#endif  // USMM_SHARING_H_
