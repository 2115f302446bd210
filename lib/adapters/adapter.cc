#include "usmm/adapter.h"

#include <array>
#include <atomic>
#include <memory>
#include <string>

#include "absl/strings/str_cat.h"
#include "lib/front/access.h"
#include "lib/front/device_state.h"
#include "lib/front/pool_state.h"
#include "usmm/allocator.h"
#include "usmm/text.h"

namespace usmm {
namespace {

// Callers may hold references to a device after it was reset, so it is never destroyed. The link
// to it keeps leak checkers quiet.
struct Kept {
  Device device;
  const Kept* earlier;
};
using Slot = std::atomic<const Kept*>;

// Takes no lock, so that a fork cannot leave one held. Threads that race open the same device.
[[gnu::noinline]] const Device& OpenInto(Slot& slot, const Kept* earlier, int cuda_ordinal) {
  const std::string id = cuda_ordinal < 0 ? "" : absl::StrCat("cuda:", cuda_ordinal);
  auto opened = std::make_unique<const Kept>(Kept{Device::Open(id).value(), earlier});
  if (earlier != nullptr) internal::CopyCaps(earlier->device, opened->device);
  return (slot.compare_exchange_strong(earlier, opened.get()) ? opened.release() : earlier)->device;
}

const Device& DeviceIn(Slot& slot, int cuda_ordinal) {
  const Kept* kept = slot.load(std::memory_order_acquire);
  if (kept != nullptr && !internal::WasReset(kept->device)) return kept->device;
  return OpenInto(slot, kept, cuda_ordinal);
}

void Check(const Result<void>& result) { result.value(); }

}  // namespace

const Device& DefaultDevice() {
  static constinit Slot slot = nullptr;
  return DeviceIn(slot, /*cuda_ordinal=*/-1);
}

const Device& CudaDevice(int ordinal) {
  static constinit std::array<Slot, 256> slots{};
  if (static_cast<std::size_t>(ordinal) >= slots.size()) [[unlikely]] {
    Check(Error(ErrorCode::kUnavailable, absl::StrCat("there is no device cuda:", ordinal)));
  }
  return DeviceIn(slots[ordinal], ordinal);
}

// Defined here so that callers can compile without RTTI.
bool MemoryResource::do_is_equal(const memory_resource& other) const noexcept {
  const auto* resource = dynamic_cast<const MemoryResource*>(&other);
  return resource != nullptr && source_ == resource->source_;
}

namespace internal {

bool WasReset(const Device& device) {
  Backend& backend = Access::Unwrap(device).state->backend();
  return !IsGone(backend) && backend.WasReset();
}

void CopyCaps(const Device& from, const Device& to) {
  for (const Kind kind : {Kind::kHost, Kind::kDevice, Kind::kShared}) {
    // It is refused only if someone else has already filled the new pool beyond it.
    if (const std::size_t cap = from.pool(kind).max_size()) (void)to.pool(kind).SetMaxSize(cap);
  }
}

Result<void> FreeInDestructor(void* block, const Pool& pool, StreamRef stream) {
  const DeviceStreams& of_pool = Access::Unwrap(pool).device().streams();
  const DeviceStreams& of_stream = Access::Unwrap(stream).device;
  const bool usable = of_pool.IsUsable() && (&of_stream == &of_pool || of_stream.IsUsable());
  return usable ? FreeAsync(block, stream) : FreeInDestructor(block, SerialOf(pool), nullptr);
}

void ThrowBadAlloc(const Error& error) { throw BadAlloc(error); }

Pool RequireKind(const Pool& pool, Kind kind) {
  if (pool.kind() != kind) {
    Check(Error(ErrorCode::kUnsupportedKind,
                absl::StrCat("a resource of ", ToString(kind), " memory was given a pool of ",
                             ToString(pool.kind()), " memory")));
  }
  return pool;
}

Pool RequireHostReachable(const Pool& pool) {
  if (pool.kind() == Kind::kDevice) {
    Check(Error(ErrorCode::kUnsupportedKind,
                "the host cannot reach device memory; give this allocator a host or shared pool"));
  }
  return pool;
}

}  // namespace internal
}  // namespace usmm
