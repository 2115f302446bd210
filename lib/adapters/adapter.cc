#include "usmm/adapter.h"

#include <array>
#include <atomic>
#include <memory>
#include <string>

#include "absl/strings/str_cat.h"
#include "lib/front/access.h"
#include "lib/front/device_state.h"
#include "usmm/allocator.h"
#include "usmm/text.h"

namespace usmm {
namespace {

// References to a device that was reset may still be about, so it stays, behind its successor.
struct Kept {
  Device device;
  const Kept* earlier;
};
using Slot = std::atomic<const Kept*>;

// Takes no lock, so that a fork cannot leave one held. Threads that race open the same device.
[[gnu::noinline]] const Device& OpenInto(Slot& slot, const Kept* earlier, int cuda_ordinal) {
  const std::string id = cuda_ordinal < 0 ? "" : absl::StrCat("cuda:", cuda_ordinal);
  auto opened = std::make_unique<const Kept>(Kept{Device::Open(id).value(), earlier});
  return (slot.compare_exchange_strong(earlier, opened.get()) ? opened.release() : earlier)->device;
}

const Device& DeviceIn(Slot& slot, int cuda_ordinal) {
  const Kept* kept = slot.load(std::memory_order_acquire);
  if (kept != nullptr) {
    Backend& backend = internal::Access::Unwrap(kept->device).state->backend();
    if (internal::IsGone(backend) || !backend.WasReset()) return kept->device;
  }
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
