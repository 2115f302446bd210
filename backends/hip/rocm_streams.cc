#include "backends/hip/rocm_streams.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "backends/hip/retired_streams.h"
#include "lib/base/try.h"

namespace usmm::internal::hip {
namespace {

// How many streams one call examines in search of idle ones. More than the one that it may add, so
// idle streams do not pile up, and few, so that its cost does not grow with their number.
constexpr std::size_t kExaminedPerCall = 4;

const void* KeyOf(NativeStream stream) {
  thread_local const char this_thread = 0;
  return RoleOf(stream) == StreamIdentity::Role::kPerThread ? &this_thread : stream;
}

}  // namespace

RocmStreams::~RocmStreams() {
  for (const auto& [key, relay] : relays_) {
    if (relay->handover != nullptr) DestroyFence(relay->handover);
    if (relay->stream != nullptr) RetireStream(gpu_, relay->stream);
  }
  DestroyIdleStreams(gpu_, SIZE_MAX);
}

Result<NativeStream> RocmStreams::Create() {
  DestroyIdleStreams(gpu_, kExaminedPerCall);
  USMM_ASSIGN(hipStream_t stream, CreateRetirableStream(gpu_));
  return stream;
}

void RocmStreams::Destroy(NativeStream stream) {
  DestroyIdleStreams(gpu_, kExaminedPerCall);
  RetireStream(gpu_, static_cast<hipStream_t>(stream));
}

Result<void> RocmStreams::SynchronizeAll() {
  USMM_TRY(GpuStreams::SynchronizeAll());
  DestroyIdleStreams(gpu_, SIZE_MAX);
  return {};
}

Result<void> RocmStreams::RecordFence(NativeFence fence, NativeStream stream) {
  // An event keeps no pointer to the legacy stream.
  if (RoleOf(stream) == StreamIdentity::Role::kDefault)
    return GpuStreams::RecordFence(fence, stream);
  const Api& api = gpu_.api;
  USMM_ASSIGN(hipEvent_t event, GpuFence<Api>::EventToRecord(gpu_, fence));
  auto* const real = static_cast<hipStream_t>(stream);
  return gpu_.Inside([&]() -> Result<void> {
    // In a capture the fence is an edge of the graph, and forgets its stream when the capture ends.
    USMM_ASSIGN(bool capturing, IsCapturing(real));
    if (capturing) return Check(api, api.event_record, event, real);
    USMM_ASSIGN(Relay* const relay, Acquire(stream));
    const absl::Cleanup release = [&] { --relay->users; };
    const std::lock_guard lock(relay->mutex);
    USMM_TRY(Check(api, api.event_record, relay->handover, real));
    // Another thread may have begun a capture meanwhile, which the relay must not join.
    USMM_ASSIGN(capturing, IsCapturing(real));
    if (capturing) return Check(api, api.event_record, event, real);
    USMM_TRY(Check(api, api.stream_wait, relay->stream, relay->handover, 0u));
    return Check(api, api.event_record, event, relay->stream);
  });
}

Result<RocmStreams::Relay*> RocmStreams::Acquire(NativeStream stream) {
  const void* const key = KeyOf(stream);
  const std::lock_guard lock(mutex_);
  auto it = relays_.find(key);
  if (it == relays_.end()) {
    if (const auto idle = FindIdleRelay(); idle != relays_.end()) {
      auto node = relays_.extract(idle);
      node.key() = key;
      it = relays_.insert(std::move(node)).position;
    } else {
      it = relays_.emplace(key, std::make_unique<Relay>()).first;
    }
  }
  // What a failure leaves undone here, the next call does.
  Relay& relay = *it->second;
  if (relay.stream == nullptr) {
    USMM_ASSIGN(relay.stream, CreateRetirableStream(gpu_));
  }
  if (relay.handover == nullptr) {
    USMM_ASSIGN(NativeFence handover, CreateFence());
    relay.handover = GpuFence<Api>::EventOf(handover);
  }
  ++relay.users;
  return &relay;
}

RocmStreams::Relays::iterator RocmStreams::FindIdleRelay() {
  for (std::size_t left = std::min(kExaminedPerCall, relays_.size()); left > 0; --left) {
    auto it = relays_.upper_bound(last_examined_);
    if (it == relays_.end()) it = relays_.begin();
    last_examined_ = it->first;
    const Relay& relay = *it->second;
    if (relay.users > 0) continue;
    if (relay.stream == nullptr || Ask(gpu_.api, gpu_.api.stream_query, relay.stream)) return it;
  }
  return relays_.end();
}

Result<bool> RocmStreams::IsCapturing(hipStream_t stream) const {
  const Api& api = gpu_.api;
  Api::CaptureStatus capture = Api::kNotCapturing;
  if (api.is_capturing) USMM_TRY(Check(api, api.is_capturing, stream, &capture));
  return capture == Api::kCapturing;
}

}  // namespace usmm::internal::hip
