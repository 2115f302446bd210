// The C interface to devices, streams and traces.
#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>

#include "lib/c_api/boundary.h"
#include "lib/c_api/options.h"

using usmm::c_api::Into;
using usmm::c_api::Run;
using usmm::c_api::RunIntoHandle;
using usmm::c_api::RunVoid;

namespace {

usmm_device_info_t ToC(const usmm::DeviceInfo& from) {
  usmm_device_info_t info = {
      .id = {},
      .name = {},
      .driver = {},
      .global_mem_size = from.global_mem_size,
      .max_alloc_size = {from.max_alloc_size.host, from.max_alloc_size.device,
                         from.max_alloc_size.shared},
      .local_mem_size = from.local_mem_size,
      .default_alignment = from.default_alignment,
      .page_mapping = from.abilities.page_mapping,
      .driver_pools = from.abilities.driver_pools,
      .graph_capture = from.abilities.graph_capture,
      .sharing = from.abilities.sharing,
      .oversubscription = from.abilities.oversubscription};
  from.id.copy(info.id, sizeof info.id - 1);
  from.name.copy(info.name, sizeof info.name - 1);
  from.driver.copy(info.driver, sizeof info.driver - 1);
  return info;
}

// Shared by the callbacks of one stream, so it dies with the last of them.
struct UserCallbacks : usmm_stream_callbacks_t {
  explicit UserCallbacks(const usmm_stream_callbacks_t& given) : usmm_stream_callbacks_t(given) {}
  ~UserCallbacks() {
    if (created && destroy != nullptr) destroy(user);
  }

  bool created = false;
};

}  // namespace

const char* usmm_version() { return usmm::Version(); }

usmm_result_t usmm_list_devices(usmm_device_info_t* devices, size_t capacity, size_t* count) {
  if (capacity > 0) USMM_NOT_NULL(devices);
  USMM_NOT_NULL(count);
  return Run([] { return usmm::ListDevices(); },
             [&](const usmm::DeviceList& list) {
               *count = list.devices.size();
               for (size_t i = 0; i < std::min(capacity, *count); ++i) {
                 devices[i] = ToC(list.devices[i]);
               }
             });
}

usmm_result_t usmm_device_open(const char* id, const usmm_device_options_t* options,
                               usmm_device_t** device) {
  USMM_NOT_NULL(device);
  usmm_device_options_t read = USMM_DEVICE_OPTIONS_INIT;
  const usmm_result_t refused = usmm::c_api::ReadOptions(__func__, options, read);
  if (refused) return refused;
  const usmm::DeviceOptions chosen = {.max_alloc_size = read.max_alloc_size,
                                      .max_local_mem_size = read.max_local_mem_size,
                                      .host_memory_size = read.host_memory_size,
                                      .oversubscribe_shared = read.oversubscribe_shared,
                                      .context = read.context};
  return RunIntoHandle([&] { return usmm::Device::Open(id != nullptr ? id : "", chosen); }, device);
}

void usmm_device_retain(usmm_device_t* device) { usmm::c_api::Retain(device); }
void usmm_device_release(usmm_device_t* device) { usmm::c_api::Release(device); }

usmm_result_t usmm_device_get_info(const usmm_device_t* device, usmm_device_info_t* info) {
  USMM_NOT_NULL(device);
  USMM_NOT_NULL(info);
  *info = ToC(device->value.info());
  return USMM_SUCCESS;
}

usmm_result_t usmm_device_query_memory(const usmm_device_t* device, usmm_memory_info_t* info) {
  USMM_NOT_NULL(device);
  USMM_NOT_NULL(info);
  return Run([&] { return device->value.QueryMemory(); },
             [&](const usmm::MemoryInfo& memory) {
               *info = {memory.total_bytes, memory.free_bytes, memory.reclaimable_bytes};
             });
}

usmm_result_t usmm_device_check_local_memory(const usmm_device_t* device, size_t bytes) {
  USMM_NOT_NULL(device);
  return Run([&] { return device->value.CheckLocalMemory(bytes); });
}

usmm_result_t usmm_device_synchronize(const usmm_device_t* device) {
  USMM_NOT_NULL(device);
  return Run([&] { return device->value.Synchronize(); });
}

usmm_result_t usmm_device_can_access_peer(const usmm_device_t* device, const usmm_device_t* owner,
                                          bool* can) {
  USMM_NOT_NULL(device);
  USMM_NOT_NULL(owner);
  USMM_NOT_NULL(can);
  return Run([&] { return device->value.CanAccessPeer(owner->value); }, Into(can));
}

usmm_result_t usmm_device_enable_peer_access(const usmm_device_t* device,
                                             const usmm_device_t* owner) {
  USMM_NOT_NULL(device);
  USMM_NOT_NULL(owner);
  return Run([&] { return device->value.EnablePeerAccess(owner->value); });
}

usmm_result_t usmm_device_disable_peer_access(const usmm_device_t* device,
                                              const usmm_device_t* owner) {
  USMM_NOT_NULL(device);
  USMM_NOT_NULL(owner);
  return Run([&] { return device->value.DisablePeerAccess(owner->value); });
}

usmm_result_t usmm_device_open_pools_to(const usmm_device_t* device, const usmm_device_t* reader) {
  USMM_NOT_NULL(device);
  USMM_NOT_NULL(reader);
  return Run([&] { return device->value.OpenPoolsTo(reader->value); });
}

usmm_result_t usmm_device_register_host_memory(const usmm_device_t* device, void* address,
                                               size_t bytes) {
  USMM_NOT_NULL(device);
  USMM_NOT_NULL(address);
  return Run([&] { return device->value.RegisterHostMemory(address, bytes); });
}

usmm_result_t usmm_device_unregister_host_memory(const usmm_device_t* device, void* address) {
  USMM_NOT_NULL(device);
  USMM_NOT_NULL(address);
  return Run([&] { return device->value.UnregisterHostMemory(address); });
}

usmm_result_t usmm_stream_create(const usmm_device_t* device, usmm_stream_t** stream) {
  USMM_NOT_NULL(device);
  USMM_NOT_NULL(stream);
  return RunIntoHandle([&] { return device->value.CreateStream(); }, stream);
}

usmm_result_t usmm_stream_create_from_callbacks(const usmm_device_t* device,
                                                const usmm_stream_callbacks_t* callbacks,
                                                usmm_stream_t** stream) {
  USMM_NOT_NULL(device);
  USMM_NOT_NULL(callbacks);
  USMM_NOT_NULL(callbacks->record);
  USMM_NOT_NULL(callbacks->is_done);
  USMM_NOT_NULL(stream);
  std::shared_ptr<UserCallbacks> c;
  const usmm_result_t result = RunIntoHandle(
      [&] {
        c = std::make_shared<UserCallbacks>(*callbacks);
        return device->value.CreateStream(
            {.record = [c] { return c->record(c->user); },
             .is_done = [c](std::uint64_t fence) { return c->is_done(c->user, fence); },
             .release =
                 [c](std::uint64_t fence) {
                   if (c->release != nullptr) c->release(c->user, fence);
                 }});
      },
      stream);
  if (result == USMM_SUCCESS) c->created = true;
  return result;
}

usmm_result_t usmm_stream_adopt(const usmm_device_t* device, void* native, usmm_stream_t** stream) {
  USMM_NOT_NULL(device);
  USMM_NOT_NULL(stream);
  return RunIntoHandle([&] { return device->value.AdoptStream(native); }, stream);
}

void usmm_stream_retain(usmm_stream_t* stream) { usmm::c_api::Retain(stream); }
void usmm_stream_release(usmm_stream_t* stream) { usmm::c_api::Release(stream); }

usmm_result_t usmm_stream_get_native(const usmm_stream_t* stream, void** native) {
  USMM_NOT_NULL(stream);
  USMM_NOT_NULL(native);
  *native = stream->value.native();
  return USMM_SUCCESS;
}

usmm_result_t usmm_stream_synchronize(const usmm_stream_t* stream) {
  USMM_NOT_NULL(stream);
  return Run([&] { return stream->value.Synchronize(); });
}

usmm_result_t usmm_stream_wait_for(const usmm_stream_t* stream, const usmm_stream_t* other) {
  USMM_NOT_NULL(stream);
  USMM_NOT_NULL(other);
  return Run([&] { return stream->value.WaitFor(other->value); });
}

usmm_result_t usmm_stream_enqueue(const usmm_stream_t* stream, void (*work)(void* user),
                                  void* user) {
  USMM_NOT_NULL(stream);
  USMM_NOT_NULL(work);
  return Run([&] { return stream->value.Enqueue([work, user] { work(user); }); });
}

usmm_result_t usmm_start_trace(const char* path) {
  USMM_NOT_NULL(path);
  return Run([&] { return usmm::StartTrace(path); });
}

usmm_result_t usmm_stop_trace() {
  return Run([] { return usmm::StopTrace(); });
}

usmm_result_t usmm_push_tag(const char* tag) {
  USMM_NOT_NULL(tag);
  return RunVoid([&] { usmm::PushTag(tag); });
}

usmm_result_t usmm_pop_tag() {
  return RunVoid([] { usmm::PopTag(); });
}
