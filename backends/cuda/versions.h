// Which CUDA version brought what. Every version condition of the backend is stated here.
//
// A feature needs a running driver that has it. Most need nothing from the headers, because their
// calls pass only handles and integers, which old headers can spell. Those that pass a struct also
// need headers that declare it.
#ifndef USMM_BACKENDS_CUDA_VERSIONS_H_
#define USMM_BACKENDS_CUDA_VERSIONS_H_

#include <cuda.h>

// Set lower to compile as if the headers were older.
#ifndef USMM_CUDA_HEADERS
#define USMM_CUDA_HEADERS CUDA_VERSION
#endif

#define USMM_CUDA_HEADERS_HAVE_CAPTURE (USMM_CUDA_HEADERS >= 10010)
#define USMM_CUDA_HEADERS_HAVE_PAGES (USMM_CUDA_HEADERS >= 10020)
#define USMM_CUDA_HEADERS_HAVE_RDMA_PAGES (USMM_CUDA_HEADERS >= 11020)
#define USMM_CUDA_HEADERS_HAVE_POOLS (USMM_CUDA_HEADERS >= 11020)
#define USMM_CUDA_HEADERS_HAVE_POOL_MAX_SIZE (USMM_CUDA_HEADERS >= 12020)

namespace usmm::internal::cuda {

// As cuDriverGetVersion gives them: 1000 x major + 10 x minor.
enum Version : int {
  kOldest = 9000,
  kStreamContext = 9020,
  kPointerOrdinals = 9020,
  kCapture = 10000,
  kCaptureModes = 10010,  // With the numbers of captures.
  kPages = 10020,
  kSecondAbi = 11000,  // The _v2 of cuDevicePrimaryCtxRelease and cuIpcOpenMemHandle.
  kRdmaPages = 11020,
  kPools = 11020,
  kPoolCounters = 11030,
  kUserObjects = 11030,
  kStreamIds = 12000,
  kContextIds = 12000,
  kPoolMaxSize = 12020,
  kGreenContexts = 12040,
  kContextEvents = 12050,
};

}  // namespace usmm::internal::cuda

#endif  // USMM_BACKENDS_CUDA_VERSIONS_H_
