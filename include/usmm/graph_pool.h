// Graph pools: graphs that never run at the same time can share their memory.
//
//   usmm::GraphPool graphs = device.CreateGraphPool().value();
//   for (int batch : batch_sizes) {
//     cudaStreamBeginCapture(handle, cudaStreamCaptureModeGlobal);
//     graphs.Join(stream).value();
//     RunModel(batch, stream);  // Allocates and frees through any Pool, as usual.
//     cudaStreamEndCapture(handle, &graph[batch]);
//   }
//
// Without one, each graph holds memory of its own. docs/streams.md states what is guaranteed.
#ifndef USMM_GRAPH_POOL_H_
#define USMM_GRAPH_POOL_H_

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "usmm/export.h"
#include "usmm/result.h"
#include "usmm/stream.h"

namespace usmm {

namespace internal {
struct GraphPoolState;
}  // namespace internal

// A handle: copies name the same graph pool, and any thread may use them. Its memory goes to no one
// else until the last handle and the last of its graphs are gone, in whichever order. Its live
// blocks stay valid after that.
class USMM_API GraphPool {
 public:
  struct Block {
    void* base = nullptr;
    std::size_t size = 0;
  };

  // There is no empty GraphPool, so a move is a copy.
  GraphPool(const GraphPool&) = default;
  GraphPool& operator=(const GraphPool&) = default;
  ~GraphPool() = default;

  // Adds the capture that `stream` is in, with all of that capture's streams. From now on it reuses
  // the device memory that the pool's earlier captures have freed. The caller promises that the
  // pool's graphs run one at a time, and after any other work on the pool's blocks. A launch may
  // overwrite the blocks of graphs that were captured later, so read their results first.
  //
  // Joining again does nothing. It is kInvalidArgument if the stream is not capturing or the
  // capture is in another graph pool, and kWrongDevice for a stream of another device.
  Result<void> Join(StreamRef stream) const;

  // The live blocks that its captures allocated after joining, by address.
  std::vector<Block> blocks() const;

  friend bool operator==(const GraphPool& a, const GraphPool& b) { return a.state_ == b.state_; }
  friend bool operator!=(const GraphPool& a, const GraphPool& b) { return !(a == b); }

 private:
  friend struct internal::Access;
  explicit GraphPool(std::shared_ptr<internal::GraphPoolState> state) : state_(std::move(state)) {}

  std::shared_ptr<internal::GraphPoolState> state_;
};

}  // namespace usmm

#endif  // USMM_GRAPH_POOL_H_
