// The C interface to pools.
#include <chrono>
#include <vector>

#include "lib/c_api/boundary.h"
#include "lib/c_api/options.h"

using usmm::c_api::Run;
using usmm::c_api::RunIntoHandle;
using usmm::c_api::RunVoid;

namespace {

// C's strategies and backings are C++'s plus one, which leaves 0 for "not set".
static_assert(USMM_KIND_SHARED == static_cast<int>(usmm::Kind::kShared));
static_assert(USMM_STRATEGY_DRIVER == static_cast<int>(usmm::Strategy::kDriver) + 1);
static_assert(USMM_BACKING_SLABS == static_cast<int>(usmm::Backing::kSlabs) + 1);

usmm::PoolOptions FromC(const usmm_pool_options_t& from) {
  usmm::PoolOptions options;
  if (from.strategy != 0) options.strategy = static_cast<usmm::Strategy>(from.strategy - 1);
  if (from.backing != 0) options.backing = static_cast<usmm::Backing>(from.backing - 1);
  options.max_size = from.max_size;
  options.initial_size = from.initial_size;
  options.release_threshold = from.release_threshold;
  options.wait_limit = std::chrono::milliseconds(from.wait_limit_ms);
  options.shareable = from.shareable;
  options.guard = from.guard;
  if (from.on_leak != nullptr) {
    options.on_leaks = [from](const std::vector<usmm::Leak>& leaks) {
      for (const usmm::Leak& leak : leaks) {
        from.on_leak(from.user, leak.base, leak.size, leak.tag.c_str());
      }
    };
  }
  return options;
}

}  // namespace

usmm_result_t usmm_device_get_pool(const usmm_device_t* device, usmm_kind_t kind,
                                   usmm_pool_t** pool) {
  USMM_NOT_NULL(device);
  USMM_IN_ENUM(kind, USMM_KIND_SHARED);
  USMM_NOT_NULL(pool);
  return RunVoid([&] { *pool = new usmm_pool(device->value.pool(static_cast<usmm::Kind>(kind))); });
}

usmm_result_t usmm_pool_create(const usmm_device_t* device, usmm_kind_t kind,
                               const usmm_pool_options_t* options, usmm_pool_t** pool) {
  USMM_NOT_NULL(device);
  USMM_IN_ENUM(kind, USMM_KIND_SHARED);
  USMM_NOT_NULL(pool);
  usmm_pool_options_t read = USMM_POOL_OPTIONS_INIT;
  const usmm_result_t refused = usmm::c_api::ReadOptions(__func__, options, read);
  if (refused) return refused;
  options = &read;
  USMM_IN_ENUM(options->strategy, USMM_STRATEGY_DRIVER);
  USMM_IN_ENUM(options->backing, USMM_BACKING_SLABS);
  return RunIntoHandle(
      [&] { return device->value.CreatePool(static_cast<usmm::Kind>(kind), FromC(read)); }, pool);
}

usmm_result_t usmm_pool_adopt(const usmm_device_t* device, void* native, usmm_pool_t** pool) {
  USMM_NOT_NULL(device);
  USMM_NOT_NULL(native);
  USMM_NOT_NULL(pool);
  return RunIntoHandle([&] { return device->value.AdoptPool(native); }, pool);
}

void usmm_pool_retain(usmm_pool_t* pool) { usmm::c_api::Retain(pool); }
void usmm_pool_release(usmm_pool_t* pool) { usmm::c_api::Release(pool); }

bool usmm_pool_equal(const usmm_pool_t* a, const usmm_pool_t* b) {
  return a != nullptr && b != nullptr ? a->value == b->value : a == b;
}

usmm_result_t usmm_pool_get_info(const usmm_pool_t* pool, usmm_pool_info_t* info) {
  USMM_NOT_NULL(pool);
  USMM_NOT_NULL(info);
  const usmm::Pool& from = pool->value;
  return RunVoid([&] {
    *info = {.kind = static_cast<usmm_kind_t>(from.kind()),
             .strategy = static_cast<usmm_strategy_t>(static_cast<int>(from.strategy()) + 1),
             .device_id = from.device_info().id.c_str(),
             .max_alloc_size = from.max_alloc_size(),
             .max_size = from.max_size(),
             .release_threshold = from.release_threshold(),
             .native = from.native()};
  });
}

usmm_result_t usmm_pool_get_stats(const usmm_pool_t* pool, usmm_pool_stats_t* stats) {
  USMM_NOT_NULL(pool);
  USMM_NOT_NULL(stats);
  return RunVoid([&] {
    const usmm::PoolStats from = pool->value.stats();
    *stats = {.live_bytes = from.live_bytes,
              .reserved_bytes = from.reserved_bytes,
              .pending_bytes = from.pending_bytes,
              .cached_bytes = from.cached_bytes,
              .peak_live_bytes = from.peak_live_bytes,
              .peak_reserved_bytes = from.peak_reserved_bytes,
              .live_blocks = from.live_blocks,
              .allocations = from.allocations};
  });
}

usmm_result_t usmm_pool_get_graph_bytes(const usmm_pool_t* pool, size_t* bytes) {
  USMM_NOT_NULL(pool);
  USMM_NOT_NULL(bytes);
  return RunVoid([&] { *bytes = pool->value.stats().graph_bytes; });
}

usmm_result_t usmm_pool_reset_peaks(const usmm_pool_t* pool) {
  USMM_NOT_NULL(pool);
  return Run([&] { return pool->value.ResetPeaks(); });
}

usmm_result_t usmm_pool_trim(const usmm_pool_t* pool, size_t bytes_to_keep, size_t* released) {
  USMM_NOT_NULL(pool);
  return Run([&] { return pool->value.Trim(bytes_to_keep); },
             [&](size_t bytes) {
               if (released != nullptr) *released = bytes;
             });
}

usmm_result_t usmm_pool_set_max_size(const usmm_pool_t* pool, size_t bytes) {
  USMM_NOT_NULL(pool);
  return Run([&] { return pool->value.SetMaxSize(bytes); });
}

usmm_result_t usmm_pool_set_release_threshold(const usmm_pool_t* pool, size_t bytes) {
  USMM_NOT_NULL(pool);
  return Run([&] { return pool->value.SetReleaseThreshold(bytes); });
}

usmm_result_t usmm_pool_set_out_of_memory_handler(const usmm_pool_t* pool,
                                                  usmm_out_of_memory_handler_t handler,
                                                  void* user) {
  USMM_NOT_NULL(pool);
  return RunVoid([&] {
    if (handler == nullptr) return pool->value.SetOutOfMemoryHandler(nullptr);
    pool->value.SetOutOfMemoryHandler([handler, user](const usmm::Error& error) {
      const usmm_error_t view = usmm::c_api::ToC(error);
      return handler(user, &view);
    });
  });
}
