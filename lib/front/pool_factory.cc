#include "lib/front/pool_factory.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/arena/arena.h"
#include "lib/base/try.h"
#include "lib/diagnostics/guard.h"
#include "lib/driver/driver_allocator.h"
#include "lib/front/access.h"
#include "lib/front/pool_state.h"
#include "lib/front/process.h"
#include "lib/front/running_out.h"
#include "usmm/text.h"

namespace usmm::internal {
namespace {

Error Lacks(const DeviceState& device, Kind kind, const char* ability) {
  return {ErrorCode::kUnsupported, absl::StrCat(ToString(kind), " memory on ", device.info().id,
                                                " (", device.info().driver, ") ", ability)};
}

// Checks the options, and fills in from the settings what they leave open.
Result<void> Complete(const DeviceState& device, Kind kind, PoolOptions& options) {
  const Settings& settings = device.settings();
  if (options.strategy > Strategy::kDriver || options.backing > Backing::kSlabs) {
    return Error(ErrorCode::kInvalidArgument, "the strategy or the backing is no known value");
  }
  if (options.shareable && device.backend().sharing(kind) == nullptr) {
    return Lacks(device, kind, "cannot be shared with other processes");
  }
  const bool can_map = device.backend().page_mapper(kind) != nullptr && !options.shareable;
  if (options.backing == Backing::kPages && !can_map) {
    return Lacks(device, kind, "cannot be mapped in pages for this pool; use slabs");
  }
  if (!options.backing) options.backing = can_map ? settings.backing : Backing::kSlabs;
  if (!options.strategy) options.strategy = settings.strategy;
  options.guard |= settings.guard;
  if (!options.on_leaks && settings.leaks) {
    options.on_leaks = LeakList::Printer(PoolState::NameFor(device, kind));
  }
  return PoolState::CheckMaxSize(*options.strategy, options.max_size);
}

Rounding ChooseRounding(const DeviceState& device, Kind kind, const PoolOptions& options) {
  Rounding rounding = {.unit = device.info().default_alignment};
  // A cap's users count every byte. Blocks of a middling size then fill the gaps between large
  // ones.
  if (options.max_size > 0) {
    rounding.large_above = kLargestSmallBlock / 4;
    return rounding;
  }
  // A gap lets a checker see an overrun into the next block.
  if (device.backend().checker() != nullptr) rounding.padding = rounding.unit;
  // Where untouched padding costs nothing, it buys blocks that start on pages touched before.
  const PageMapper* mapper = device.backend().page_mapper(kind);
  rounding.size_classes = mapper != nullptr && mapper->faults_on_touch();
  return rounding;
}

std::unique_ptr<Arena> MakeArena(const DeviceState& device, Kind kind, const PoolOptions& options,
                                 bool allows_hits) {
  Arena::Options arena;
  arena.heap = {kind, *options.backing, options.shareable, device.capacity(kind)};
  arena.limit = PoolState::LimitFor(device, kind, options.max_size);
  arena.release_threshold = options.release_threshold;
  arena.checker = device.backend().checker();
  arena.rounding = ChooseRounding(device, kind, options);
  arena.allows_hits = allows_hits;
  return std::make_unique<Arena>(device.streams(), arena);
}

Result<std::unique_ptr<DriverSource>> MakeDriverSource(const DeviceState& device, Kind kind,
                                                       const PoolOptions& options,
                                                       NativePool adopted) {
  Backend& backend = device.backend();
  DriverPools* pools = backend.driver_pools();
  if (adopted != nullptr) {
    USMM_ASSIGN(std::unique_ptr<DriverPool> pool, pools->Adopt(adopted));
    return PooledSource(device.streams(), std::move(pool));
  }
  const bool vendor_pool = kind == Kind::kDevice && !options.shareable;
  if (vendor_pool && options.max_size > 0) USMM_TRY(backend.CheckDriverCap());
  if (!vendor_pool || pools == nullptr) {
    return DirectSource(backend, kind, options.shareable);
  }
  USMM_ASSIGN(std::unique_ptr<DriverPool> pool, pools->Create(options.max_size));
  USMM_TRY(pool->SetReleaseThreshold(options.release_threshold));
  return PooledSource(device.streams(), std::move(pool));
}

Result<Pool> Build(const std::shared_ptr<DeviceState>& device, Kind kind, PoolOptions options,
                   NativePool adopted = nullptr) {
  USMM_TRY(device->streams().CheckDriver());
  USMM_TRY(Complete(*device, kind, options));

  std::unique_ptr<Allocator> allocator;
  const bool allows_hits =
      !options.guard && !options.on_leaks && device->backend().checker() == nullptr;
  if (options.strategy == Strategy::kArena) {
    allocator = MakeArena(*device, kind, options, allows_hits);
  } else {
    USMM_ASSIGN(auto source, MakeDriverSource(*device, kind, options, adopted));
    allocator = std::make_unique<DriverAllocator>(
        device->streams(), std::move(source),
        DriverAllocator::Options{kind, PoolState::LimitFor(*device, kind, options.max_size),
                                 device->info().default_alignment, allows_hits});
  }
  if (options.guard)
    allocator = std::make_unique<GuardAllocator>(device->streams(), std::move(allocator));

  const Lock lock(device->peer_change_mutex());
  for (const std::shared_ptr<DeviceStreams>& peer : device->peers()) {
    if (kind == Kind::kDevice) USMM_TRY(allocator->SetPeerAccess(peer->shared_backend(), true));
  }
  return PoolState::Open(device, kind, options, std::move(allocator), allows_hits);
}

Result<void> ReserveAtStart(PoolState& pool, std::size_t bytes) {
  WaitBudget budget(pool.wait_limit());
  Result<void> reserved = bytes <= pool.limit() ? pool.allocator().Reserve(bytes, budget)
                                                : Error(ErrorCode::kOutOfMemory, "");
  if (reserved.code() != ErrorCode::kOutOfMemory) return reserved;
  return ExplainShortage(pool, bytes, reserved.error());
}

}  // namespace

Result<Pool> CreatePool(const std::shared_ptr<DeviceState>& device, Kind kind,
                        PoolOptions options) {
  USMM_TRY(CheckKind(device->info(), kind));
  const std::size_t initial_size = options.initial_size;
  if (options.max_size > 0 && initial_size > options.max_size) {
    return Error(ErrorCode::kInvalidArgument,
                 absl::StrCat("the initial_size of ", DescribeBytes(initial_size),
                              " is above the max_size of ", DescribeBytes(options.max_size)));
  }
  Process::Get().Upkeep(&device->streams());
  USMM_ASSIGN(Pool pool, Build(device, kind, std::move(options)));
  if (initial_size > 0) USMM_TRY(ReserveAtStart(Access::Unwrap(pool), initial_size));
  return pool;
}

Result<Pool> CreateDefaultPool(const std::shared_ptr<DeviceState>& device, Kind kind) {
  PoolOptions options;
  options.max_size = device->settings().max_size;
  options.release_threshold = device->settings().release_threshold;
  options.shareable = device->settings().shareable && kind == Kind::kDevice;
  USMM_ASSIGN(Pool pool, Build(device, kind, std::move(options)));
  Access::Unwrap(pool).MakeMaxSizeACeiling();
  return pool;
}

Result<Pool> AdoptPool(const std::shared_ptr<DeviceState>& device, NativePool native) {
  if (device->backend().driver_pools() == nullptr) {
    return Lacks(*device, Kind::kDevice, "has no pools in its driver");
  }
  if (native == nullptr) return Error(ErrorCode::kInvalidArgument, "the pool to adopt is null");
  PoolOptions options;
  options.strategy = Strategy::kDriver;
  return Build(device, Kind::kDevice, std::move(options), native);
}

}  // namespace usmm::internal
