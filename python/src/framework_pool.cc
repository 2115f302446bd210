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
// context.
std::vector<Device> OpenToPeers(const Device& owner) {
  const std::string& id = owner.info().id;
  const std::size_t colon = id.find(':');
  std::vector<Device> peers;
  for (int ordinal = 0; colon != std::string::npos; ++ordinal) {
    const std::string peer_id = id.substr(0, colon + 1) + std::to_string(ordinal);
    if (peer_id == id) continue;
    const Result<Device> peer = Device::Open(peer_id);
    if (!peer) break;
    if (!*peer->CanAccessPeer(owner)) continue;
    peers.push_back(*peer);
    owner.OpenPoolsTo(*peer).value();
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

void FrameworkPool::PutBack(void* block, StreamRef stream) {
  // The stream may be what is failing, and a plain free needs nothing of it.
  if (!FreeAsync(block, stream)) static_cast<void>(Free(block));
}

}  // namespace usmm::python
