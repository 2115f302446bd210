// The C interface while the heap fails: its handles, its last error, and each call's translation.

#include <array>
#include <cstdint>
#include <string>

#include "tests/heap/sweep.h"

namespace usmm::heap {
namespace {

usmm_device_t* OpenInC() {
  usmm_device_options_t options = USMM_DEVICE_OPTIONS_INIT;
  options.host_memory_size = 8192 * kMiB;  // Which makes it the run's own device.
  usmm_device_t* device = nullptr;
  usmm_device_open(Run::DeviceId(0).c_str(), &options, &device);
  return device;
}

SWEEP(ServesBlocksInC) {
  usmm_device_t* device = OpenInC();
  const auto kind = static_cast<usmm_kind_t>(run.variant().kind);
  usmm_pool_options_t options = USMM_POOL_OPTIONS_INIT;
  options.strategy = static_cast<usmm_strategy_t>(static_cast<int>(run.variant().strategy) + 1);
  options.backing = static_cast<usmm_backing_t>(static_cast<int>(run.variant().backing) + 1);
  usmm_pool_t* pool = nullptr;
  usmm_stream_t* stream = nullptr;
  run.CallC([&] { return usmm_pool_create(device, kind, &options, &pool); });
  run.CallC([&] { return usmm_stream_create(device, &stream); });

  std::array<void*, 6> blocks = {};
  std::size_t pitch = 0;
  run.CallC([&] { return usmm_alloc(pool, 1000, 0, blocks.data()); });
  run.CallC([&] { return usmm_alloc_async(pool, 3 * kMiB, 0, stream, &blocks[1]); });
  run.CallC([&] { return usmm_alloc_array(pool, 10, 100, 0, stream, &blocks[2]); });
  run.CallC([&] { return usmm_alloc_zeroed(pool, 1000, 0, stream, &blocks[3]); });
  run.CallC([&] { return usmm_alloc_pitched(pool, 10, 10, 0, stream, &blocks[4], &pitch); });
  run.CallC([&] { return usmm_alloc_borrowed(pool, 1000, 0, device, nullptr, &blocks[5]); });
  run.CallC([&] { return usmm_fill(blocks[1], 9000, "abc", 3, stream); });
  run.CallC([&] { return usmm_copy(blocks[2], blocks[1], 1000, stream); });
  run.CallC([&] { return usmm_record_use_borrowed(blocks[4], device, nullptr); });
  usmm_pointer_info_t info;
  usmm_pool_t* owner = nullptr;
  run.CallC([&] { return usmm_query_pointer(blocks[0], nullptr, &info, &owner); });
  usmm_pool_stats_t stats;
  run.CallC([&] { return usmm_pool_get_stats(owner, &stats); });
  Run::Check(stats.live_blocks == blocks.size(), "a refused call left a block");

  run.FreeC([&] { return usmm_free_idle(blocks[0]); });
  run.FreeC([&] { return usmm_free(blocks[0]); }, USMM_ERROR_ALREADY_FREED);
  run.FreeC([&] { return usmm_free_borrowed(blocks[5], device, nullptr); });
  for (const int i : {1, 2}) run.FreeC([&] { return usmm_free_async(blocks[i], stream); });
  for (const int i : {3, 4}) run.FreeC([&] { return usmm_free(blocks[i]); });
  run.NoThrow([&] { usmm_stream_release(stream); });
  run.CallC([&] { return usmm_device_synchronize(device); });
  run.CallC([&] { return usmm_pool_trim(pool, 0, nullptr); });
  run.CallC([&] { return usmm_pool_get_stats(pool, &stats); });
  Run::Check(stats.live_bytes == 0, "a free was lost");
  run.NoThrow(
      [&] { usmm_pool_release(owner), usmm_pool_release(pool), usmm_device_release(device); });
}

SWEEP_ONCE(SharesAGraphPoolInC) {
  if (!ReportsDeadGraphs()) return;
  usmm_device_t* device = OpenInC();
  usmm_pool_t* pool = nullptr;
  usmm_stream_t* stream = nullptr;
  usmm_graph_pool_t* graphs = nullptr;
  void* native = nullptr;
  usmm_pool_create(device, USMM_KIND_DEVICE, nullptr, &pool);
  usmm_stream_create(device, &stream);
  usmm_stream_get_native(stream, &native);
  run.CallC([&] { return usmm_graph_pool_create(device, &graphs); });

  for (const bool borrowed : {false, true}) {
    sim::BeginCapture(native);
    run.CallC([&] {
      return borrowed ? usmm_graph_pool_join_borrowed(graphs, device, native)
                      : usmm_graph_pool_join(graphs, stream);
    });
    void* block = nullptr;
    run.CallC([&] { return usmm_alloc_async(pool, kMiB, 0, stream, &block); });
    sim::Write(native, block, kMiB);
    usmm_graph_block_t listed = {};
    std::size_t count = 0;
    run.CallC([&] { return usmm_graph_pool_list_blocks(graphs, &listed, 1, &count); });
    Run::Check(count == 1 && listed.base == block, "the capture's block is not the pool's");
    run.FreeC([&] { return usmm_free_async(block, stream); });
    sim::Handle graph = sim::EndCapture(native);
    Run::Check(graph != nullptr, "the capture was invalidated");
    run.NoThrow([&] { sim::DestroyGraph(graph); });
  }
  std::size_t held = 0;
  run.CallC([&] { return usmm_pool_get_graph_bytes(pool, &held); });
  run.NoThrow([&] { usmm_graph_pool_release(graphs), usmm_stream_release(stream); });
  run.CallC([&] { return usmm_device_synchronize(device); });
  run.CallC([&] { return usmm_pool_trim(pool, 0, nullptr); });
  run.NoThrow([&] { usmm_pool_release(pool), usmm_device_release(device); });
}

SWEEP_ONCE(MakesHandlesInC) {
  usmm_device_options_t options = USMM_DEVICE_OPTIONS_INIT;
  options.host_memory_size = 1024 * kMiB;
  const std::string id = Run::DeviceId(0);
  usmm_device_t* device = nullptr;
  usmm_pool_t* pool = nullptr;
  usmm_stream_t* adopted = nullptr;
  usmm_stream_t* own = nullptr;
  int destroyed = 0;
  const usmm_stream_callbacks_t callbacks = {&destroyed, [](void*) { return std::uint64_t{1}; },
                                             [](void*, std::uint64_t) { return true; }, nullptr,
                                             [](void* count) { ++*static_cast<int*>(count); }};
  run.CallC([&] { return usmm_device_open(id.c_str(), &options, &device); });
  run.CallC([&] { return usmm_device_get_pool(device, USMM_KIND_HOST, &pool); });
  run.CallC([&] { return usmm_stream_adopt(device, nullptr, &adopted); });
  run.CallC([&] { return usmm_stream_create_from_callbacks(device, &callbacks, &own); });
  run.CallC([&] {
    return usmm_pool_set_out_of_memory_handler(
        pool, [](void*, const usmm_error_t*) { return false; }, nullptr);
  });
  run.CallC([&] { return usmm_push_tag("a tag too long for a short string"); });
  run.FreeC(usmm_pop_tag);
  run.CallC([&] { return usmm_alloc(pool, 1, 0, nullptr); }, USMM_ERROR_NULL_POINTER);
  run.NoThrow([&] {
    usmm_stream_release(own);
    usmm_stream_release(adopted);
    usmm_pool_release(pool);
    usmm_device_release(device);
  });
  run.device().Synchronize().value();
  Run::Check(destroyed == 1, "the callbacks were not destroyed once");
}

}  // namespace
}  // namespace usmm::heap
