// The C interface to allocating, freeing, querying, moving and sharing blocks.
#include <algorithm>
#include <array>
#include <optional>

#include "lib/c_api/boundary.h"

using usmm::c_api::Into;
using usmm::c_api::Run;

static_assert(USMM_LOCATION_HOST == static_cast<int>(usmm::Location::kHost));
static_assert(USMM_ADVICE_CLEAR_NON_COHERENT == static_cast<int>(usmm::Advice::kClearNonCoherent));
static_assert(sizeof(usmm_exported_block_t::handle) == sizeof(usmm::IpcHandle));

usmm_result_t usmm_alloc(const usmm_pool_t* pool, size_t bytes, size_t alignment, void** block) {
  USMM_NOT_NULL(pool);
  USMM_NOT_NULL(block);
  return Run([&] { return pool->value.Allocate(bytes, alignment); }, Into(block));
}

usmm_result_t usmm_alloc_async(const usmm_pool_t* pool, size_t bytes, size_t alignment,
                               const usmm_stream_t* stream, void** block) {
  USMM_NOT_NULL(pool);
  USMM_NOT_NULL(stream);
  USMM_NOT_NULL(block);
  return Run([&] { return pool->value.AllocateAsync(bytes, stream->value, alignment); },
             Into(block));
}

usmm_result_t usmm_alloc_array(const usmm_pool_t* pool, size_t count, size_t size, size_t alignment,
                               const usmm_stream_t* stream, void** block) {
  USMM_NOT_NULL(pool);
  USMM_NOT_NULL(block);
  return Run(
      [&] {
        if (stream == nullptr) return pool->value.AllocateArray(count, size, alignment);
        return pool->value.AllocateArrayAsync(count, size, stream->value, alignment);
      },
      Into(block));
}

usmm_result_t usmm_alloc_zeroed(const usmm_pool_t* pool, size_t bytes, size_t alignment,
                                const usmm_stream_t* stream, void** block) {
  USMM_NOT_NULL(pool);
  USMM_NOT_NULL(block);
  return Run(
      [&] {
        if (stream == nullptr) return pool->value.AllocateZeroed(bytes, alignment);
        return pool->value.AllocateZeroedAsync(bytes, stream->value, alignment);
      },
      Into(block));
}

usmm_result_t usmm_alloc_pitched(const usmm_pool_t* pool, size_t width, size_t height,
                                 size_t alignment, const usmm_stream_t* stream, void** block,
                                 size_t* pitch) {
  USMM_NOT_NULL(pool);
  USMM_NOT_NULL(block);
  USMM_NOT_NULL(pitch);
  return Run(
      [&] {
        if (stream == nullptr) return pool->value.AllocatePitched({width, height}, alignment);
        return pool->value.AllocatePitchedAsync({width, height}, stream->value, alignment);
      },
      [&](const usmm::PitchedBlock& rows) {
        *block = rows.base;
        *pitch = rows.pitch;
      });
}

usmm_result_t usmm_free(void* block) {
  return Run([&] { return usmm::Free(block); });
}

usmm_result_t usmm_free_async(void* block, const usmm_stream_t* stream) {
  USMM_NOT_NULL(stream);
  return Run([&] { return usmm::FreeAsync(block, stream->value); });
}

usmm_result_t usmm_free_idle(void* block) {
  return Run([&] { return usmm::FreeIdle(block); });
}

usmm_result_t usmm_record_use(const void* address, const usmm_stream_t* stream) {
  USMM_NOT_NULL(stream);
  return Run([&] { return usmm::RecordUse(address, stream->value); });
}

usmm_result_t usmm_alloc_borrowed(const usmm_pool_t* pool, size_t bytes, size_t alignment,
                                  const usmm_device_t* device, void* native_stream, void** block) {
  USMM_NOT_NULL(pool);
  USMM_NOT_NULL(device);
  USMM_NOT_NULL(block);
  return Run(
      [&] {
        return pool->value.AllocateAsync(bytes, device->value.Borrow(native_stream), alignment);
      },
      Into(block));
}

usmm_result_t usmm_free_borrowed(void* block, const usmm_device_t* device, void* native_stream) {
  USMM_NOT_NULL(device);
  return Run([&] { return usmm::FreeAsync(block, device->value.Borrow(native_stream)); });
}

usmm_result_t usmm_record_use_borrowed(const void* address, const usmm_device_t* device,
                                       void* native_stream) {
  USMM_NOT_NULL(device);
  return Run([&] { return usmm::RecordUse(address, device->value.Borrow(native_stream)); });
}

usmm_result_t usmm_query_pointer(const void* address, const usmm_device_t* ask_driver,
                                 usmm_pointer_info_t* info, usmm_pool_t** pool) {
  USMM_NOT_NULL(info);
  using Found = std::optional<usmm::PointerInfo>;
  return Run(
      [&]() -> usmm::Result<Found> {
        if (ask_driver == nullptr) return usmm::QueryPointer(address);
        return usmm::QueryPointer(address, ask_driver->value);
      },
      [&](const Found& found) {
        if (pool != nullptr) *pool = found && found->pool ? new usmm_pool(*found->pool) : nullptr;
        *info = {};
        if (!found) return;
        *info = {.base = found->base,
                 .size = found->size,
                 .kind = static_cast<usmm_kind_t>(found->kind),
                 .device_id = found->device != nullptr ? found->device->id.c_str() : nullptr};
      });
}

usmm_result_t usmm_copy(void* to, const void* from, size_t bytes, const usmm_stream_t* stream) {
  USMM_NOT_NULL(stream);
  USMM_NOT_NULL(to);
  USMM_NOT_NULL(from);
  return Run([&] { return usmm::Copy(to, from, bytes, stream->value); });
}

usmm_result_t usmm_copy_2d(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                           size_t width, size_t height, const usmm_stream_t* stream) {
  USMM_NOT_NULL(stream);
  USMM_NOT_NULL(to);
  USMM_NOT_NULL(from);
  return Run(
      [&] { return usmm::Copy2D(to, to_pitch, from, from_pitch, {width, height}, stream->value); });
}

usmm_result_t usmm_fill(void* to, size_t bytes, const void* pattern, size_t pattern_size,
                        const usmm_stream_t* stream) {
  USMM_NOT_NULL(stream);
  USMM_NOT_NULL(to);
  USMM_NOT_NULL(pattern);
  return Run([&] { return usmm::Fill(to, bytes, pattern, pattern_size, stream->value); });
}

usmm_result_t usmm_fill_2d(void* to, size_t pitch, size_t width, size_t height, const void* pattern,
                           size_t pattern_size, const usmm_stream_t* stream) {
  USMM_NOT_NULL(stream);
  USMM_NOT_NULL(to);
  USMM_NOT_NULL(pattern);
  return Run([&] {
    return usmm::Fill2D(to, pitch, {width, height}, pattern, pattern_size, stream->value);
  });
}

usmm_result_t usmm_prefetch(const void* address, size_t bytes, usmm_location_t to,
                            const usmm_stream_t* stream) {
  USMM_NOT_NULL(stream);
  USMM_NOT_NULL(address);
  USMM_IN_ENUM(to, USMM_LOCATION_HOST);
  return Run([&] {
    return usmm::Prefetch(address, bytes, static_cast<usmm::Location>(to), stream->value);
  });
}

usmm_result_t usmm_advise(const void* address, size_t bytes, usmm_advice_t advice) {
  USMM_NOT_NULL(address);
  USMM_IN_ENUM(advice, USMM_ADVICE_CLEAR_NON_COHERENT);
  return Run([&] { return usmm::Advise(address, bytes, static_cast<usmm::Advice>(advice)); });
}

usmm_result_t usmm_export(const void* block, usmm_exported_block_t* exported) {
  USMM_NOT_NULL(block);
  USMM_NOT_NULL(exported);
  return Run([&] { return usmm::Export(block); },
             [&](const usmm::ExportedBlock& ticket) {
               std::ranges::copy(ticket.handle, exported->handle);
               exported->offset = ticket.offset;
               exported->size = ticket.size;
             });
}

usmm_result_t usmm_import(const usmm_device_t* device, const usmm_exported_block_t* exported,
                          void** block) {
  USMM_NOT_NULL(device);
  USMM_NOT_NULL(exported);
  USMM_NOT_NULL(block);
  const usmm::ExportedBlock ticket = {std::to_array(exported->handle), exported->offset,
                                      exported->size};
  return Run([&] { return usmm::Import(device->value, ticket); }, Into(block));
}

usmm_result_t usmm_close_import(void* block) {
  return Run([&] { return usmm::CloseImport(block); });
}
