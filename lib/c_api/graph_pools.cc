// The C interface to graph pools.
#include <algorithm>
#include <vector>

#include "lib/c_api/boundary.h"

using usmm::c_api::Run;
using usmm::c_api::RunIntoHandle;
using usmm::c_api::RunVoid;

usmm_result_t usmm_graph_pool_create(const usmm_device_t* device, usmm_graph_pool_t** graph_pool) {
  USMM_NOT_NULL(device);
  USMM_NOT_NULL(graph_pool);
  return RunIntoHandle([&] { return device->value.CreateGraphPool(); }, graph_pool);
}

void usmm_graph_pool_retain(usmm_graph_pool_t* graph_pool) { usmm::c_api::Retain(graph_pool); }
void usmm_graph_pool_release(usmm_graph_pool_t* graph_pool) { usmm::c_api::Release(graph_pool); }

usmm_result_t usmm_graph_pool_join(const usmm_graph_pool_t* graph_pool,
                                   const usmm_stream_t* stream) {
  USMM_NOT_NULL(graph_pool);
  USMM_NOT_NULL(stream);
  return Run([&] { return graph_pool->value.Join(stream->value); });
}

usmm_result_t usmm_graph_pool_join_borrowed(const usmm_graph_pool_t* graph_pool,
                                            const usmm_device_t* device, void* native_stream) {
  USMM_NOT_NULL(graph_pool);
  USMM_NOT_NULL(device);
  return Run([&] { return graph_pool->value.Join(device->value.Borrow(native_stream)); });
}

usmm_result_t usmm_graph_pool_list_blocks(const usmm_graph_pool_t* graph_pool,
                                          usmm_graph_block_t* blocks, size_t capacity,
                                          size_t* count) {
  USMM_NOT_NULL(graph_pool);
  if (capacity > 0) USMM_NOT_NULL(blocks);
  USMM_NOT_NULL(count);
  return RunVoid([&] {
    const std::vector<usmm::GraphPool::Block> live = graph_pool->value.blocks();
    *count = live.size();
    for (size_t i = 0; i < std::min(capacity, live.size()); ++i) {
      blocks[i] = {live[i].base, live[i].size};
    }
  });
}
