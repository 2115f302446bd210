// usmm's C interface. Each call is the C++ call of the same name, whose header states its rules.
//
//   usmm_device_t* device;
//   usmm_pool_t* pool;
//   void* block;
//   if (usmm_device_open(NULL, NULL, &device) ||
//       usmm_device_get_pool(device, USMM_KIND_DEVICE, &pool) ||
//       usmm_alloc(pool, bytes, 0, &block)) {
//     fprintf(stderr, "%s\n", usmm_last_error()->message);
//   }
//
// No exception leaves a call, and a call that fails writes no output. Every handle that a call
// returns is the caller's to release, in any order and from any thread. docs/c-api.md maps this
// interface onto Unified Runtime.
#ifndef USMM_USMM_C_H_
#define USMM_USMM_C_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "usmm/export.h"

#ifdef __cplusplus
// C lets a caller pass any int for an enum. With this base C++ does too, so it can be checked.
#define USMM_ANY_INT : int
extern "C" {
#else
#define USMM_ANY_INT
#endif

// Errors ------------------------------------------------------------------------------------------

typedef enum usmm_result USMM_ANY_INT {
  // As usmm::ErrorCode.
  USMM_SUCCESS = 0,
  USMM_ERROR_INVALID_SIZE = 1,
  USMM_ERROR_INVALID_ALIGNMENT = 2,
  USMM_ERROR_INVALID_ARGUMENT = 3,
  USMM_ERROR_INVALID_SETTING = 4,
  USMM_ERROR_FOREIGN_POINTER = 5,
  USMM_ERROR_INTERIOR_POINTER = 6,
  USMM_ERROR_ALREADY_FREED = 7,
  USMM_ERROR_OUT_OF_BOUNDS = 8,
  USMM_ERROR_OUT_OF_MEMORY = 9,
  USMM_ERROR_OUT_OF_LOCAL_MEMORY = 10,
  USMM_ERROR_WRONG_DEVICE = 11,
  USMM_ERROR_UNSUPPORTED_KIND = 12,
  USMM_ERROR_UNSUPPORTED = 13,
  USMM_ERROR_UNAVAILABLE = 14,
  USMM_ERROR_DRIVER = 15,
  USMM_ERROR_DRIVER_GONE = 16,
  USMM_ERROR_CORRUPTION = 17,
  USMM_ERROR_IO = 18,
  // What C++ rules out by its types, or throws.
  USMM_ERROR_NULL_HANDLE = 100,
  USMM_ERROR_NULL_POINTER = 101,
  USMM_ERROR_INVALID_ENUM = 102,
  USMM_ERROR_OUT_OF_HEAP = 103,  // The C++ heap, not a pool.
  USMM_ERROR_EXCEPTION = 104,    // A callback threw.
} usmm_result_t;

typedef enum usmm_shortage USMM_ANY_INT {
  USMM_SHORTAGE_NONE,
  USMM_SHORTAGE_CAP,
  USMM_SHORTAGE_DEVICE_FULL,
  USMM_SHORTAGE_FRAGMENTATION,
} usmm_shortage_t;

typedef struct usmm_error {
  usmm_result_t code;
  const char* message;
  int driver_code;
  const char* driver_name;
  size_t requested_bytes, limit_bytes;
  usmm_shortage_t shortage;
  size_t live_bytes, cached_bytes, pending_bytes, largest_free_bytes;
} usmm_error_t;

// This thread's latest failure, valid until its next one. Neither it nor its strings are NULL.
USMM_API const usmm_error_t* usmm_last_error(void);
USMM_API const char* usmm_result_string(usmm_result_t result);
USMM_API const char* usmm_version(void);

// Devices -----------------------------------------------------------------------------------------

typedef struct usmm_device usmm_device_t;
typedef struct usmm_stream usmm_stream_t;
typedef struct usmm_pool usmm_pool_t;

typedef enum usmm_kind USMM_ANY_INT {
  USMM_KIND_HOST,
  USMM_KIND_DEVICE,
  USMM_KIND_SHARED,
} usmm_kind_t;

#define USMM_UNLIMITED SIZE_MAX

// Options structs grow at their end, by fields whose default is zero and which leave no padding.
// Fields past a caller's struct_size keep their defaults. Fields that the library does not know
// have to be zero, or the call is USMM_ERROR_UNSUPPORTED.
//
// Start from USMM_DEVICE_OPTIONS_INIT.
typedef struct usmm_device_options {
  size_t struct_size;
  size_t max_alloc_size, max_local_mem_size, host_memory_size;
  bool oversubscribe_shared;
  void* context;
} usmm_device_options_t;

#define USMM_DEVICE_OPTIONS_INIT \
  {sizeof(usmm_device_options_t), USMM_UNLIMITED, USMM_UNLIMITED, 0, false, NULL}

typedef struct usmm_device_info {
  char id[64], name[256], driver[64];
  size_t global_mem_size;
  size_t max_alloc_size[3];  // By usmm_kind_t.
  size_t local_mem_size, default_alignment;
  bool page_mapping, driver_pools, graph_capture, sharing, oversubscription;
} usmm_device_info_t;

typedef struct usmm_memory_info {
  size_t total_bytes, free_bytes, reclaimable_bytes;
} usmm_memory_info_t;

// Fills up to `capacity` entries, the best first, and counts all. To learn why a backend has no
// device, open it.
USMM_API usmm_result_t usmm_list_devices(usmm_device_info_t* devices, size_t capacity,
                                         size_t* count);
// NULL means the best device, and the default options.
USMM_API usmm_result_t usmm_device_open(const char* id, const usmm_device_options_t* options,
                                        usmm_device_t** device);
// Retaining and releasing NULL does nothing.
USMM_API void usmm_device_retain(usmm_device_t* device);
USMM_API void usmm_device_release(usmm_device_t* device);
USMM_API usmm_result_t usmm_device_get_info(const usmm_device_t* device, usmm_device_info_t* info);
USMM_API usmm_result_t usmm_device_query_memory(const usmm_device_t* device,
                                                usmm_memory_info_t* info);
USMM_API usmm_result_t usmm_device_check_local_memory(const usmm_device_t* device, size_t bytes);
USMM_API usmm_result_t usmm_device_synchronize(const usmm_device_t* device);
USMM_API usmm_result_t usmm_device_can_access_peer(const usmm_device_t* device,
                                                   const usmm_device_t* owner, bool* can);
USMM_API usmm_result_t usmm_device_enable_peer_access(const usmm_device_t* device,
                                                      const usmm_device_t* owner);
USMM_API usmm_result_t usmm_device_disable_peer_access(const usmm_device_t* device,
                                                       const usmm_device_t* owner);
USMM_API usmm_result_t usmm_device_open_pools_to(const usmm_device_t* device,
                                                 const usmm_device_t* reader);
USMM_API usmm_result_t usmm_device_register_host_memory(const usmm_device_t* device, void* address,
                                                        size_t bytes);
USMM_API usmm_result_t usmm_device_unregister_host_memory(const usmm_device_t* device,
                                                          void* address);

// Streams -----------------------------------------------------------------------------------------

typedef struct usmm_stream_callbacks {
  void* user;
  uint64_t (*record)(void* user);
  bool (*is_done)(void* user, uint64_t fence);
  void (*release)(void* user, uint64_t fence);  // May be NULL.
  // May be NULL. The last call, if the stream was created. It comes some time after the release.
  void (*destroy)(void* user);
} usmm_stream_callbacks_t;

USMM_API usmm_result_t usmm_stream_create(const usmm_device_t* device, usmm_stream_t** stream);
USMM_API usmm_result_t usmm_stream_create_from_callbacks(const usmm_device_t* device,
                                                         const usmm_stream_callbacks_t* callbacks,
                                                         usmm_stream_t** stream);
// A `native` of NULL gives the default stream.
USMM_API usmm_result_t usmm_stream_adopt(const usmm_device_t* device, void* native,
                                         usmm_stream_t** stream);
USMM_API void usmm_stream_retain(usmm_stream_t* stream);
USMM_API void usmm_stream_release(usmm_stream_t* stream);
USMM_API usmm_result_t usmm_stream_get_native(const usmm_stream_t* stream, void** native);
USMM_API usmm_result_t usmm_stream_synchronize(const usmm_stream_t* stream);
USMM_API usmm_result_t usmm_stream_wait_for(const usmm_stream_t* stream,
                                            const usmm_stream_t* other);
USMM_API usmm_result_t usmm_stream_enqueue(const usmm_stream_t* stream, void (*work)(void* user),
                                           void* user);

// Pools -------------------------------------------------------------------------------------------

typedef enum usmm_strategy USMM_ANY_INT {
  USMM_STRATEGY_DEFAULT,
  USMM_STRATEGY_ARENA,
  USMM_STRATEGY_DRIVER,
} usmm_strategy_t;

typedef enum usmm_backing USMM_ANY_INT {
  USMM_BACKING_DEFAULT,
  USMM_BACKING_AUTO,
  USMM_BACKING_PAGES,
  USMM_BACKING_SLABS,
} usmm_backing_t;

// Start from USMM_POOL_OPTIONS_INIT.
typedef struct usmm_pool_options {
  size_t struct_size;
  usmm_strategy_t strategy;
  usmm_backing_t backing;
  size_t max_size, initial_size, release_threshold;
  uint32_t wait_limit_ms;
  bool shareable, guard;
  // Called for each block that is live when the pool closes.
  void (*on_leak)(void* user, void* base, size_t size, const char* tag);
  void* user;
} usmm_pool_options_t;

// clang-format off
#define USMM_POOL_OPTIONS_INIT                                                     \
  {sizeof(usmm_pool_options_t), USMM_STRATEGY_DEFAULT, USMM_BACKING_DEFAULT, 0, 0, \
   USMM_UNLIMITED, 10000, false, false, NULL, NULL}
// clang-format on

typedef struct usmm_pool_info {
  usmm_kind_t kind;
  usmm_strategy_t strategy;
  const char* device_id;  // Valid until the handle is released.
  size_t max_alloc_size, max_size, release_threshold;
  void* native;
} usmm_pool_info_t;

typedef struct usmm_pool_stats {
  size_t live_bytes, reserved_bytes, pending_bytes, cached_bytes;
  size_t peak_live_bytes, peak_reserved_bytes, live_blocks;
  uint64_t allocations;
} usmm_pool_stats_t;

// Returns true to have the request tried again.
typedef bool (*usmm_out_of_memory_handler_t)(void* user, const usmm_error_t* error);

// The default pool of a kind.
USMM_API usmm_result_t usmm_device_get_pool(const usmm_device_t* device, usmm_kind_t kind,
                                            usmm_pool_t** pool);
// `options` may be NULL.
USMM_API usmm_result_t usmm_pool_create(const usmm_device_t* device, usmm_kind_t kind,
                                        const usmm_pool_options_t* options, usmm_pool_t** pool);
USMM_API usmm_result_t usmm_pool_adopt(const usmm_device_t* device, void* native,
                                       usmm_pool_t** pool);
USMM_API void usmm_pool_retain(usmm_pool_t* pool);
USMM_API void usmm_pool_release(usmm_pool_t* pool);
// Two handles can name one pool.
USMM_API bool usmm_pool_equal(const usmm_pool_t* a, const usmm_pool_t* b);
USMM_API usmm_result_t usmm_pool_get_info(const usmm_pool_t* pool, usmm_pool_info_t* info);
USMM_API usmm_result_t usmm_pool_get_stats(const usmm_pool_t* pool, usmm_pool_stats_t* stats);
// PoolStats::graph_bytes. usmm_pool_stats_t has no struct_size, and so cannot grow.
USMM_API usmm_result_t usmm_pool_get_graph_bytes(const usmm_pool_t* pool, size_t* bytes);
USMM_API usmm_result_t usmm_pool_reset_peaks(const usmm_pool_t* pool);
// `released` may be NULL.
USMM_API usmm_result_t usmm_pool_trim(const usmm_pool_t* pool, size_t bytes_to_keep,
                                      size_t* released);
USMM_API usmm_result_t usmm_pool_set_max_size(const usmm_pool_t* pool, size_t bytes);
USMM_API usmm_result_t usmm_pool_set_release_threshold(const usmm_pool_t* pool, size_t bytes);
// A `handler` of NULL removes it.
USMM_API usmm_result_t usmm_pool_set_out_of_memory_handler(const usmm_pool_t* pool,
                                                           usmm_out_of_memory_handler_t handler,
                                                           void* user);

// Graph pools -------------------------------------------------------------------------------------

typedef struct usmm_graph_pool usmm_graph_pool_t;

typedef struct usmm_graph_block {
  void* base;
  size_t size;
} usmm_graph_block_t;

USMM_API usmm_result_t usmm_graph_pool_create(const usmm_device_t* device,
                                              usmm_graph_pool_t** graph_pool);
USMM_API void usmm_graph_pool_retain(usmm_graph_pool_t* graph_pool);
USMM_API void usmm_graph_pool_release(usmm_graph_pool_t* graph_pool);
USMM_API usmm_result_t usmm_graph_pool_join(const usmm_graph_pool_t* graph_pool,
                                            const usmm_stream_t* stream);
// For a vendor's stream handle, as Device::Borrow.
USMM_API usmm_result_t usmm_graph_pool_join_borrowed(const usmm_graph_pool_t* graph_pool,
                                                     const usmm_device_t* device,
                                                     void* native_stream);
// Fills up to `capacity` entries, by address, and counts all.
USMM_API usmm_result_t usmm_graph_pool_list_blocks(const usmm_graph_pool_t* graph_pool,
                                                   usmm_graph_block_t* blocks, size_t capacity,
                                                   size_t* count);

// Blocks ------------------------------------------------------------------------------------------

USMM_API usmm_result_t usmm_alloc(const usmm_pool_t* pool, size_t bytes, size_t alignment,
                                  void** block);
USMM_API usmm_result_t usmm_alloc_async(const usmm_pool_t* pool, size_t bytes, size_t alignment,
                                        const usmm_stream_t* stream, void** block);
// For these three, a `stream` of NULL gives a block that is usable anywhere at once.
USMM_API usmm_result_t usmm_alloc_array(const usmm_pool_t* pool, size_t count, size_t size,
                                        size_t alignment, const usmm_stream_t* stream,
                                        void** block);
USMM_API usmm_result_t usmm_alloc_zeroed(const usmm_pool_t* pool, size_t bytes, size_t alignment,
                                         const usmm_stream_t* stream, void** block);
USMM_API usmm_result_t usmm_alloc_pitched(const usmm_pool_t* pool, size_t width, size_t height,
                                          size_t alignment, const usmm_stream_t* stream,
                                          void** block, size_t* pitch);

USMM_API usmm_result_t usmm_free(void* block);
USMM_API usmm_result_t usmm_free_async(void* block, const usmm_stream_t* stream);
USMM_API usmm_result_t usmm_free_idle(void* block);
USMM_API usmm_result_t usmm_record_use(const void* address, const usmm_stream_t* stream);

// For a vendor's stream handle that is only known to be valid during the call, as Device::Borrow.
USMM_API usmm_result_t usmm_alloc_borrowed(const usmm_pool_t* pool, size_t bytes, size_t alignment,
                                           const usmm_device_t* device, void* native_stream,
                                           void** block);
USMM_API usmm_result_t usmm_free_borrowed(void* block, const usmm_device_t* device,
                                          void* native_stream);
USMM_API usmm_result_t usmm_record_use_borrowed(const void* address, const usmm_device_t* device,
                                                void* native_stream);

typedef struct usmm_pointer_info {
  void* base;  // NULL, like the rest, if no live block holds the address.
  size_t size;
  usmm_kind_t kind;
  const char* device_id;  // Valid while the block is live.
} usmm_pointer_info_t;

// If `ask_driver` is not NULL, its driver is asked about memory that is not usmm's. If `pool` is
// not NULL, it receives a handle to the block's pool, or NULL.
USMM_API usmm_result_t usmm_query_pointer(const void* address, const usmm_device_t* ask_driver,
                                          usmm_pointer_info_t* info, usmm_pool_t** pool);

// Copies, fills and hints -------------------------------------------------------------------------

typedef enum usmm_location USMM_ANY_INT {
  USMM_LOCATION_DEVICE,
  USMM_LOCATION_HOST,
} usmm_location_t;

typedef enum usmm_advice USMM_ANY_INT {
  USMM_ADVICE_SET_READ_MOSTLY,
  USMM_ADVICE_CLEAR_READ_MOSTLY,
  USMM_ADVICE_SET_PREFERRED_DEVICE,
  USMM_ADVICE_SET_PREFERRED_HOST,
  USMM_ADVICE_CLEAR_PREFERRED,
  USMM_ADVICE_SET_ACCESSED_BY_DEVICE,
  USMM_ADVICE_CLEAR_ACCESSED_BY_DEVICE,
  USMM_ADVICE_SET_ACCESSED_BY_HOST,
  USMM_ADVICE_CLEAR_ACCESSED_BY_HOST,
  USMM_ADVICE_SET_NON_COHERENT,
  USMM_ADVICE_CLEAR_NON_COHERENT,
} usmm_advice_t;

USMM_API usmm_result_t usmm_copy(void* to, const void* from, size_t bytes,
                                 const usmm_stream_t* stream);
USMM_API usmm_result_t usmm_copy_2d(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                                    size_t width, size_t height, const usmm_stream_t* stream);
USMM_API usmm_result_t usmm_fill(void* to, size_t bytes, const void* pattern, size_t pattern_size,
                                 const usmm_stream_t* stream);
USMM_API usmm_result_t usmm_fill_2d(void* to, size_t pitch, size_t width, size_t height,
                                    const void* pattern, size_t pattern_size,
                                    const usmm_stream_t* stream);
USMM_API usmm_result_t usmm_prefetch(const void* address, size_t bytes, usmm_location_t to,
                                     const usmm_stream_t* stream);
USMM_API usmm_result_t usmm_advise(const void* address, size_t bytes, usmm_advice_t advice);

// Other processes, and traces ---------------------------------------------------------------------

typedef struct usmm_exported_block {
  unsigned char handle[64];
  uint64_t offset, size;
} usmm_exported_block_t;

USMM_API usmm_result_t usmm_export(const void* block, usmm_exported_block_t* exported);
USMM_API usmm_result_t usmm_import(const usmm_device_t* device,
                                   const usmm_exported_block_t* exported, void** block);
USMM_API usmm_result_t usmm_close_import(void* block);

USMM_API usmm_result_t usmm_start_trace(const char* path);
USMM_API usmm_result_t usmm_stop_trace(void);
USMM_API usmm_result_t usmm_push_tag(const char* tag);
USMM_API usmm_result_t usmm_pop_tag(void);

#undef USMM_ANY_INT
#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // USMM_USMM_C_H_
