#include "python/src/framework_pool.h"

#include <atomic>
#include <cstdlib>
#include <memory>
#include <string>

namespace usmm::python {
namespace {

// Guard mode and compute-sanitizer must know where a block really ends, and have no fast path.
bool ChecksOverruns(const Pool& pool) {
  return pool.guarded() || std::getenv("NV_SANITIZER_INJECTION_PORT_BASE") != nullptr;
}

// A program that enables peer access through the driver expects to reach all of the other GPU's
// memory, but mapped pages need a grant of their own. No hook sees that call, and a GPU may read
// without ever allocating. So every GPU that could be a peer gets the grant, which needs no
// context. A program may well use only its own GPU, so another that fails is passed over.
std::vector<Device> OpenToPeers(const Device& owner) {
  const std::string& id = owner.info().id;
  const std::size_t colon = id.find(':');
  std::vector<Device> peers;
  constexpr int kMostGpus = 256;
  for (int ordinal = 0; colon != std::string::npos && ordinal < kMostGpus; ++ordinal) {
    const std::string peer_id = id.substr(0, colon + 1) + std::to_string(ordinal);
    if (peer_id == id) continue;
    const Result<Device> peer = Device::Open(peer_id);
    if (peer.code() == ErrorCode::kUnavailable) break;  // It is past the last one.
    if (peer && owner.OpenPoolsTo(*peer)) peers.push_back(*peer);
  }
  return peers;
}

}  // namespace

// Takes no lock, so that a fork cannot leave one held.
FrameworkPool& FrameworkPool::Of(const Device& device) {
  static constinit std::atomic<FrameworkPool*> newest = nullptr;
  for (FrameworkPool* first = newest.load();;) {
    for (FrameworkPool* pool = first; pool != nullptr; pool = pool->next_) {
      if (pool->device_ == device) return *pool;
    }
    std::unique_ptr<FrameworkPool> created(new FrameworkPool(device, first));
    if (newest.compare_exchange_strong(first, created.get())) return *created.release();
  }
}

FrameworkPool::FrameworkPool(const Device& device, FrameworkPool* next)
    : pool_(device.pool(Kind::kDevice)),
      largest_rounded_(ChecksOverruns(pool_) ? 0
                                             : pool_.max_alloc_size() / kAlignment * kAlignment),
      trims_(pool_.release_threshold() != kUnlimited),
      device_(device),
      peers_(OpenToPeers(device)),
      next_(next),
      trimmer_(pool_) {}

Result<void*> FrameworkPool::AllocateAndTrim(std::size_t bytes, StreamRef stream) {
  trimmer_.NoteRequest(bytes);
  Result<void*> block = AllocateAligned(bytes, stream);
  if (!block || !trimmer_.has_unfinished_trim()) return block;
  // Only a request shows usmm a capture on a bare handle, which the trim must not break. But its
  // block may lie in the very slab that should go, so it is made again afterwards.
  PutBack(*block, stream);
  trimmer_.FinishTrim();
  return AllocateAligned(bytes, stream);
}

void FrameworkPool::PutBack(void* block, StreamRef stream) {
  // The stream may be what is failing, and a plain free needs nothing of it.
  if (!FreeAsync(block, stream)) static_cast<void>(Free(block));
}

}  // namespace usmm::python
