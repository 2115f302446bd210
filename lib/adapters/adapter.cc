#include "usmm/adapter.h"

#include <array>
#include <atomic>
#include <memory>
#include <string>

#include "absl/strings/str_cat.h"
#include "usmm/allocator.h"
#include "usmm/text.h"

namespace usmm {
namespace {

// Takes no lock, so that a fork cannot leave one held. Threads that race open the same device.
[[gnu::noinline]] const Device& OpenInto(std::atomic<const Device*>& slot, const std::string& id) {
  auto opened = std::make_unique<const Device>(Device::Open(id).value());
  const Device* first = nullptr;
  return slot.compare_exchange_strong(first, opened.get()) ? *opened.release() : *first;
}

void Check(const Result<void>& result) { result.value(); }

}  // namespace

const Device& DefaultDevice() {
  static constinit std::atomic<const Device*> slot = nullptr;
  const Device* device = slot.load(std::memory_order_acquire);
  return device != nullptr ? *device : OpenInto(slot, "");
}

const Device& CudaDevice(int ordinal) {
  static constinit std::array<std::atomic<const Device*>, 256> slots{};
  if (static_cast<std::size_t>(ordinal) >= slots.size()) [[unlikely]] {
    Check(Error(ErrorCode::kUnavailable, absl::StrCat("there is no device cuda:", ordinal)));
  }
  const Device* device = slots[ordinal].load(std::memory_order_acquire);
  return device != nullptr ? *device : OpenInto(slots[ordinal], absl::StrCat("cuda:", ordinal));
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
