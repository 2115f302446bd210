#include "lib/front/imports.h"

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "lib/base/at_load.h"
#include "lib/base/host_heap.h"
#include "lib/base/try.h"
#include "lib/front/outside_blocks.h"

namespace usmm::internal {
namespace {

Sharing& SharingOf(const DeviceState& device) { return *device.backend().sharing(Kind::kDevice); }

std::optional<Points> AllWork(DeviceState& device) {
  Points work;
  const bool marked =
      Succeeds([&] { return device.MarkAllWork(Kind::kDevice, /*freed=*/0, work); });
  return marked ? std::optional(std::move(work)) : std::nullopt;
}

}  // namespace

Imports& Imports::Get() {
  static Imports& imports = *new Imports;
  return imports;
}

Result<void*> Imports::Open(const std::shared_ptr<DeviceState>& device,
                            const ExportedBlock& block) {
  // A refused ticket leaves nothing open.
  const absl::Cleanup close_unused = [&] { Upkeep(&device->streams(), /*may_wait=*/true); };
  const Lock lock(mutex_);
  any_unused_ = true;
  Allocation& allocation =
      open_.try_emplace({device->info().id, block.handle}, Allocation{device}).first->second;
  const DeviceStreams& opener = allocation.device->streams();
  if (!opener.IsOpenTo(&device->streams()) || !device->streams().IsOpenTo(&opener)) {
    return Error(ErrorCode::kWrongDevice,
                 "the block's allocation is open in another context of the device, and a process "
                 "can open it in only one");
  }
  if (allocation.base == nullptr) {
    USMM_ASSIGN(allocation.base, SharingOf(*device).Open(block.handle));
  }
  USMM_ASSIGN(const std::size_t size, SharingOf(*device).SizeOf(allocation.base));
  if (block.offset + block.size > size) {
    return Error(
        ErrorCode::kInvalidArgument,
        absl::StrCat("these bytes are not an exported block: ", block.size, " bytes at offset ",
                     block.offset, " run past an allocation of ", size));
  }
  const Address begin = ToAddress(allocation.base) + block.offset;
  const bool repeated = OutsideBlocks::Get().Around(begin).has_value();
  if (!OutsideBlocks::Get().Add(
          {{begin, begin + block.size}, Kind::kDevice, device, block.handle})) {
    return Error(ErrorCode::kInvalidArgument,
                 "the block overlaps an earlier import, which has to be closed first");
  }
  if (!repeated) ++allocation.blocks;
  return ToPointer(begin);
}

bool Imports::Close(Address address) {
  // Declared first, so that no device is destroyed under the lock.
  std::optional<OutsideBlock> block;
  std::shared_ptr<DeviceState> opener;
  std::unique_lock lock(mutex_);
  block = OutsideBlocks::Get().Drop(address, Kind::kDevice);
  if (!block) return false;
  Allocation& allocation = open_.find(std::tie(block->device->info().id, block->handle))->second;
  if (block->references > 1 || --allocation.blocks > 0) return true;
  any_unused_ = true;
  opener = allocation.device;
  Points work;
  allocation.work = IsGone(block->device->backend()) ? Points() : AllWork(*block->device);
  if (allocation.work) IfHeapAllows([&] { work = *allocation.work; });
  lock.unlock();

  // A GPU's driver wants the allocation closed before the exporter frees it, so it is worth a wait.
  IfHeapAllows([&] {
    if (!block->device->backend().free_waits() || !AllCanPass(work)) return;
    (void)AwaitAll(work, Clock::now() + PoolOptions().wait_limit);
  });
  Upkeep(&opener->streams(), /*may_wait=*/true);
  return true;
}

void Imports::Upkeep(const DeviceStreams* caller, bool may_wait) {
  if (!any_unused_) return;
  ByDeviceAndHandle closed;
  const Lock lock(mutex_);
  bool any_left = false;
  for (auto next = open_.begin(); next != open_.end();) {
    const auto entry = next++;
    Allocation& allocation = entry->second;
    if (allocation.blocks > 0) continue;
    const DeviceStreams& device = allocation.device->streams();
    const bool may_close =
        !device.backend().free_waits() || (may_wait && device.IsSameDevice(*caller));
    // A caller's context may end before the next try, and closes the allocation when it does.
    if (device.IsOpenTo(caller) && ((may_close && Succeeds([&] { return TryClose(allocation); })) ||
                                    allocation.device->context_may_end())) {
      closed.insert(open_.extract(entry));
    } else {
      any_left = true;
    }
  }
  any_unused_ = any_left;
}

bool Imports::TryClose(Allocation& allocation) {
  DeviceState& device = *allocation.device;
  if (allocation.base == nullptr || IsGone(device.backend())) return true;
  if (!allocation.work) allocation.work = AllWork(device);
  if (!allocation.work) return false;
  const Result<bool> passed = AwaitAll(*allocation.work, kNoWait);
  return passed && *passed && SharingOf(device).Close(allocation.base);
}

void Imports::DropReset() {
  ByDeviceAndHandle dropped;
  const Lock lock(mutex_);
  for (auto next = open_.begin(); next != open_.end();) {
    const auto entry = next++;
    const DeviceState& device = *entry->second.device;
    if (!device.streams().IsOpenTo(nullptr)) continue;
    if (IsGone(device.backend()) || !device.backend().WasReset()) continue;
    OutsideBlocks::Get().DropImports(device.info().id, std::get<IpcHandle>(entry->first));
    dropped.insert(open_.extract(entry));
  }
}

USMM_CREATE_AT_LOAD(Imports::Get());

}  // namespace usmm::internal
