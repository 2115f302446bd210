#include "lib/front/device_state.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/host_memory.h"
#include "lib/base/process_flags.h"
#include "lib/base/system.h"
#include "lib/base/try.h"
#include "lib/front/access.h"
#include "lib/front/process.h"
#include "lib/placement/bins.h"

namespace usmm::internal {
namespace {

constexpr std::size_t kLargestDefaultAlignment = 4096;
// Keeps every sum of sizes far from overflow, whatever a backend reports.
constexpr std::size_t kLargestCapacity = kAddressLimit / 8;

// The device's own figures, before any limit is lowered.
Result<DeviceInfo> DescribeHardware(Backend& backend, const DeviceOptions& options,
                                    const Settings& settings) {
  DeviceInfo info = backend.Describe();
  if (!std::has_single_bit(info.default_alignment) || info.default_alignment < kSmallestUnit ||
      info.default_alignment > kLargestDefaultAlignment) {
    return Error(ErrorCode::kInvalidArgument,
                 absl::StrCat(info.id, ": the default alignment must be a power of two from ",
                              kSmallestUnit, " to ", kLargestDefaultAlignment));
  }
  info.abilities.page_mapping = backend.page_mapper(Kind::kDevice) != nullptr;
  info.abilities.driver_pools = backend.driver_pools() != nullptr;
  info.abilities.graph_capture = backend.captures() != nullptr;
  info.abilities.sharing = backend.sharing(Kind::kDevice) != nullptr;

  if (options.oversubscribe_shared && !info.abilities.oversubscription) {
    return Error(ErrorCode::kUnsupported,
                 absl::StrCat(info.id, " cannot oversubscribe shared memory"));
  }
  if ((options.oversubscribe_shared || settings.oversubscribe) && info.abilities.oversubscription) {
    info.max_alloc_size.shared = std::max(info.max_alloc_size.shared, HostMemorySize(options));
  }
  for (const Kind kind : kAllKinds) {
    info.max_alloc_size[kind] = std::min(info.max_alloc_size[kind], kLargestCapacity);
  }
  return info;
}

Result<DeviceInfo> Lower(DeviceInfo info, const DeviceOptions& options, const Settings& settings) {
  if (options.max_alloc_size == 0 || options.max_local_mem_size == 0) {
    return Error(ErrorCode::kInvalidArgument,
                 "a limit of 0 would refuse everything; use kUnlimited for none");
  }
  for (const Kind kind : kAllKinds) {
    info.max_alloc_size[kind] =
        std::min({info.max_alloc_size[kind], options.max_alloc_size, settings.max_alloc_size});
  }
  info.local_mem_size =
      std::min({info.local_mem_size, options.max_local_mem_size, settings.max_local_mem_size});
  return info;
}

}  // namespace

std::size_t HostMemorySize(const DeviceOptions& options) {
  if (options.host_memory_size > 0) return options.host_memory_size;
  return QueryHostMemory(system::PhysicalMemory()).total;
}

Result<DeviceInfo> DescribeDevice(Backend& backend, const DeviceOptions& options,
                                  const Settings& settings) {
  USMM_ASSIGN(DeviceInfo hardware, DescribeHardware(backend, options, settings));
  return Lower(std::move(hardware), options, settings);
}

Result<std::shared_ptr<DeviceState>> DeviceState::Create(std::unique_ptr<Backend> backend,
                                                         const DeviceOptions& options,
                                                         const Settings& settings) {
  USMM_ASSIGN(const DeviceInfo hardware, DescribeHardware(*backend, options, settings));
  USMM_ASSIGN(DeviceInfo info, Lower(hardware, options, settings));
  std::shared_ptr<Backend> shared(backend.release(), [](Backend* unused) {
    IsGone(*unused) ? Process::Get().Abandon(unused) : delete unused;
  });
  auto streams = DeviceStreams::Make(std::move(shared), info.id, options.context);
  return std::make_shared<DeviceState>(std::move(info), hardware.max_alloc_size, settings,
                                       std::move(streams));
}

DeviceState::DeviceState(DeviceInfo info, PerKind<std::size_t> capacity, Settings settings,
                         std::shared_ptr<DeviceStreams> streams)
    : info_(std::move(info)),
      capacity_(capacity),
      settings_(std::move(settings)),
      streams_(std::move(streams)),
      peer_change_mutex_(backend().survives_fork_and_exit()) {}

DeviceState::~DeviceState() {
  if (!backend().borrows_context()) return;
  const bool stuck = stuck_since_.load() != Clock::time_point::max();
  DeviceStreams::ReturnContext(std::move(streams_),
                               stuck ? kNoWait : Clock::now() + PoolOptions().wait_limit);
}

Stream DeviceState::Wrap(DeviceStreams::Handle stream) {
  // In this order, so that the stream closes first.
  const auto both =
      std::make_shared<std::pair<std::shared_ptr<DeviceState>, DeviceStreams::Handle>>(
          shared_from_this(), std::move(stream));
  return Access::Wrap(DeviceStreams::Handle(both, both->second.get()));
}

Result<void> DeviceState::MarkAllWork(Kind kind, Address freed, Points& points) {
  if (kind != Kind::kDevice) return streams_->MarkAllWorkEverywhere(freed, points);
  USMM_TRY(streams_->MarkAllWork(freed, points));
  if (!any_peers_) return {};
  for (const std::shared_ptr<DeviceStreams>& peer : peers())
    USMM_TRY(peer->MarkAllWork(freed, points));
  return {};
}

OpenDevice::~OpenDevice() {
  state->OnLastHandleGone();
  for (const Kind kind : kAllKinds) pools[kind].reset();
  // Pools that closed earlier may still hold memory.
  if (state->context_may_end()) Process::Get().Upkeep(&state->streams());
}

bool DeviceState::HasPeer(const DeviceStreams& device) {
  const Lock lock(peers_mutex_);
  return std::any_of(peers_.begin(), peers_.end(),
                     [&](const auto& peer) { return peer->IsSameDevice(device); });
}

std::vector<std::shared_ptr<DeviceStreams>> DeviceState::peers() {
  const Lock lock(peers_mutex_);
  return peers_;
}

void DeviceState::SetPeer(DeviceStreams& peer, bool allowed) {
  const std::shared_ptr<DeviceStreams> shared = peer.shared_from_this();
  const Lock lock(peers_mutex_);
  std::erase(peers_, shared);
  if (allowed) peers_.push_back(shared);
  any_peers_ = !peers_.empty();
}

}  // namespace usmm::internal
