#include "lib/backing/driver_memory.h"

#include <chrono>
#include <mutex>

#include "lib/base/try.h"

namespace usmm::internal {

DriverMemory::DriverMemory(Backend& backend, Kind kind, bool shareable)
    : backend_(backend),
      sharing_(shareable ? backend.sharing(kind) : nullptr),
      kind_(kind),
      free_waits_(backend.free_waits()),
      mutex_(backend.survives_fork_and_exit()) {}

Result<void*> DriverMemory::Allocate(std::size_t bytes) const {
  return sharing_ != nullptr ? sharing_->Allocate(bytes) : backend_.Allocate(kind_, bytes);
}

Result<void> DriverMemory::CallDriver(Range allocation) const {
  void* base = ToPointer(allocation.begin);
  return sharing_ != nullptr ? sharing_->Free(base, allocation.size())
                             : backend_.Free(kind_, base, allocation.size());
}

Result<bool> DriverMemory::Free(Range allocation) {
  if (!free_waits_) {
    USMM_TRY(CallDriver(allocation));
    return true;
  }
  const Lock lock(mutex_);
  if (!leaving_.empty()) return false;
  USMM_ASSIGN(const bool gone, FreeOnThread(allocation));
  if (!gone) SetLeaving(allocation);
  return true;
}

Result<void> DriverMemory::FinishLeaving() {
  if (leaving_bytes_ == 0) return {};
  const Lock lock(mutex_);
  thread_.AwaitEndOrBlock();
  if (leaving_.empty() || thread_.busy()) return {};
  USMM_ASSIGN(const bool gone, thread_.outcome() ? Result<bool>(true) : FreeOnThread(leaving_));
  if (gone) SetLeaving({});
  return {};
}

void DriverMemory::NoteFinishedFree() {
  if (leaving_bytes_ == 0) return;
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (lock && !thread_.busy() && thread_.outcome()) SetLeaving({});
}

// Far longer than the driver's own work takes, most of which is the unpinning of host memory.
Result<bool> DriverMemory::FreeOnThread(Range allocation) {
  constexpr std::chrono::milliseconds kPatience(100);
  constexpr std::size_t kHostBytesPerMillisecond = 2 * kMiB;
  const std::size_t host_bytes = kind_ == Kind::kDevice ? 0 : allocation.size();
  const auto call = [this, allocation] { return CallDriver(allocation); };
  // With no thread to be had, the small chance of a wait is better than keeping the memory.
  if (!thread_.Start(backend_, call)) {
    USMM_TRY(call());
    return true;
  }
  thread_.AwaitEnd(kPatience + std::chrono::milliseconds(host_bytes / kHostBytesPerMillisecond));
  if (thread_.busy()) return false;
  USMM_TRY(thread_.outcome());
  return true;
}

void DriverMemory::SetLeaving(Range allocation) {
  leaving_ = allocation;
  leaving_bytes_ = allocation.size();
}

}  // namespace usmm::internal
