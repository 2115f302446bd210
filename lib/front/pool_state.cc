#include "lib/front/pool_state.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/try.h"
#include "lib/front/access.h"
#include "lib/front/process.h"
#include "lib/front/running_out.h"
#include "usmm/text.h"

namespace usmm::internal {
namespace {

// Plain frees share one wait for the device, which comes after this many of them, or once they hold
// a share of the pool that would make it grow noticeably.
constexpr std::size_t kMostBatchedFrees = 256;
constexpr std::size_t kFullBatch = 1 << 16;
constexpr std::size_t kBatchesInPool = 16;
constexpr std::size_t kFewestBatchedBytes = 8 * kMiB;

// Enough for a fence on an idle stream to finish.
constexpr std::chrono::microseconds kUpkeepPatience(200);
// Memory can wait for several points in turn, and busy threads could supply new ones for ever.
constexpr int kMostTrimRounds = 16;
constexpr std::chrono::milliseconds kLongestWaitLimit = std::chrono::hours(24 * 365);

std::uint64_t SerialOf(const ResolvedStream* stream) {
  return stream != nullptr ? stream->state->serial : 0;
}

// A stream that uses a block may have begun a capture since, which then uses the block as well.
Result<void> MarkUses(const Uses& uses, const ResolvedStream* freed_on, Points& after) {
  for (const std::shared_ptr<StreamState>& use : uses) {
    if (freed_on != nullptr && freed_on->state == use.get()) continue;
    after.push_back(Now(use->timeline));
    Result<ResolvedStream> capture = ResolvedStream();
    if (!use->IfCapturing([&] { capture = use->device.Resolve(*use, use->native); })) continue;
    USMM_TRY(capture);
    after.push_back(Now(capture->state->timeline));
  }
  return {};
}

}  // namespace

Pool PoolState::Open(std::shared_ptr<DeviceState> device, Kind kind, const PoolOptions& options,
                     std::unique_ptr<Allocator> allocator, bool quick) {
  auto pool =
      std::make_shared<PoolState>(std::move(device), kind, options, std::move(allocator), quick);
  pool->allocator_->set_pool(pool);
  // The deleter lives as long as the pool's own weak handle, so it lets go when it runs.
  std::shared_ptr<PoolState> handle(
      pool.get(), [pool](PoolState*) mutable { std::exchange(pool, nullptr)->Close(); });
  pool->handle_ = handle;
  Process::Get().Add(pool);
  if (pool->needs_upkeep()) Process::Get().RequestUpkeep();
  return Access::Wrap(std::move(handle));
}

PoolState::PoolState(std::shared_ptr<DeviceState> device, Kind kind, const PoolOptions& options,
                     std::unique_ptr<Allocator> allocator, bool quick)
    : quick_arena_(quick ? dynamic_cast<Arena*>(allocator.get()) : nullptr),
      quick_max_bytes_(quick ? device->info().max_alloc_size[kind] : 0),
      default_alignment_(device->info().default_alignment),
      device_(std::move(device)),
      allocator_(std::move(allocator)),
      kind_(kind),
      strategy_(*options.strategy),
      shareable_(options.shareable),
      wait_limit_(std::min(options.wait_limit, kLongestWaitLimit)),
      max_size_(options.max_size),
      release_threshold_(options.release_threshold) {
  if (options.on_leaks) leaks_.emplace(options.on_leaks);
}

Result<void*> PoolState::Allocate(std::size_t bytes, std::size_t alignment,
                                  const StreamRef* stream) {
  std::uint64_t serial = stream != nullptr ? Access::Unwrap(*stream).serial : 0;
  Result<void*> block = AllocateUnobserved(bytes, alignment, stream, serial);
  if (leaks_ && block) leaks_->Add({*block, bytes, CurrentTag()});
  if (IsSet(Detour::kTracing)) {
    const TracedRequest request = ForTrace(bytes, alignment, serial);
    block ? RecordAllocation(request, *block) : RecordRefusal(request, block.error());
  }
  return block;
}

Result<void*> PoolState::AllocateUnobserved(std::size_t bytes, std::size_t alignment,
                                            const StreamRef* stream, std::uint64_t& stream_serial) {
  USMM_TRY(CheckRequest(device_->info(), kind_, bytes, alignment));
  if (DriversGone()) USMM_TRY(device_->streams().CheckDriver());

  Request request = {bytes, std::max(alignment, default_alignment_)};
  std::optional<ResolvedStream> resolved;
  if (stream != nullptr) {
    const DeviceStreams& owner = Access::Unwrap(*stream).device;
    if (kind_ == Kind::kDevice && !owner.IsSameDevice(device_->streams())) {
      return Error(ErrorCode::kWrongDevice,
                   absl::StrCat("wrong device: ", name(), " cannot serve a stream of ",
                                owner.device_id() == device_->info().id ? "another context"
                                                                        : owner.device_id()));
    }
    USMM_ASSIGN(resolved, Access::Resolve(*stream));
    request.stream = &*resolved;
    stream_serial = SerialOf(request.stream);
  }

  Result<void*> block = allocator_->Allocate(request);
  if (block.code() != ErrorCode::kOutOfMemory) return block;
  return RunOut(*this, request, block.error());
}

Error PoolState::Refuse(Error error, std::size_t alignment, const StreamRef* stream) const {
  if (IsSet(Detour::kTracing)) {
    const std::uint64_t serial = stream != nullptr ? Access::Unwrap(*stream).serial : 0;
    RecordRefusal(ForTrace(error.requested_bytes, alignment, serial), error);
  }
  return error;
}

Result<void> PoolState::Free(const Block& block, const ResolvedStream* stream, bool idle) {
  Disposal disposal = {stream, {}, idle};
  const bool plain = stream == nullptr && !idle;
  if (plain) device_->MarkAllWork(kind_, disposal.after);
  if (!idle && !block.uses.empty()) USMM_TRY(MarkUses(block.uses, stream, disposal.after));

  if (const auto unmarked = stream != nullptr ? stream->UnmarkedWork(block.capture) : nullptr) {
    disposal.after.push_back(Now(unmarked->timeline));
  }

  // The observers hear first, because the address can be someone else's as soon as it is free.
  void* base = ToPointer(block.range.begin);
  const std::size_t bytes = block.range.size();
  if (leaks_) leaks_->Remove(base);
  if (IsSet(Detour::kTracing)) RecordFree(ForTrace(bytes, 0, SerialOf(stream)), base);

  Result<void> freed = allocator_->Free(block.range.begin, disposal);
  if (!freed && freed.code() != ErrorCode::kCorruption) {
    if (freed.code() == ErrorCode::kAlreadyFreed) return freed;
    if (leaks_) leaks_->Add({base, bytes, CurrentTag()});
    if (IsSet(Detour::kTracing)) RecordAllocation(ForTrace(bytes, 0, SerialOf(stream)), base);
    return freed;
  }
  if (plain) CountPlainFree(bytes, disposal.after);
  if (closed_ && allocator_->Stats().live_blocks == 0) Upkeep();
  return freed;
}

void PoolState::CountPlainFree(std::size_t bytes, const Points& all_work) {
  const std::size_t most_bytes =
      std::max(kFewestBatchedBytes, allocator_->RoughReservedBytes() / kBatchesInPool);
  const std::size_t share = std::max(kFullBatch / kMostBatchedFrees,
                                     std::min(bytes, most_bytes) / (most_bytes / kFullBatch) + 1);
  if (batch_fill_.fetch_add(share) + share < kFullBatch) return;
  batch_fill_ = 0;
  bool idle = true;
  for (const Point& point : all_work) {
    if (point.timeline->source() != Timeline::Source::kDevice) continue;
    if (!point.passed()) point.timeline->Force();
    idle &= point.passed();
  }
  if (!idle) return;
  allocator_->OnDeviceIdle();
  Upkeep();
}

TracedRequest PoolState::ForTrace(std::size_t bytes, std::size_t alignment,
                                  std::uint64_t stream) const {
  TracedRequest request;
  request.device = &device_->info();
  request.kind = kind_;
  request.bytes = bytes;
  request.alignment = alignment;
  request.stream = stream;
  request.pool = this;
  request.reserved_bytes =
      strategy_ == Strategy::kArena ? allocator_->RoughReservedBytes() : Stats().reserved_bytes;
  return request;
}

Result<std::size_t> PoolState::Trim(std::size_t bytes_to_keep, Clock::duration patience) {
  USMM_TRY(device_->streams().CheckDriver());
  std::size_t released = 0;
  for (int round = 0; round < kMostTrimRounds; ++round) {
    USMM_ASSIGN(const std::size_t bytes, allocator_->Trim(bytes_to_keep, /*may_wait=*/false));
    released += bytes;
    if (Stats().reserved_bytes <= bytes_to_keep) return released;
    if (!AwaitAny(allocator_->Awaited(), Clock::now() + patience)) break;
  }
  if (allocator_->release_would_wait() && device_->streams().AwaitQuiet(Clock::now() + patience)) {
    USMM_ASSIGN(const std::size_t bytes, allocator_->Trim(bytes_to_keep, /*may_wait=*/true));
    released += bytes;
  }
  return released;
}

Result<void> PoolState::SetMaxSize(std::size_t bytes) {
  USMM_TRY(device_->streams().CheckDriver());
  USMM_TRY(CheckMaxSize(strategy_, bytes));
  const std::size_t limit = LimitFor(*device_, kind_, bytes);
  if (!allocator_->SetLimit(limit)) {
    if (Stats().live_bytes <= limit) USMM_TRY(Trim(limit, wait_limit_));
    if (!allocator_->SetLimit(limit)) {
      return Error(ErrorCode::kInvalidArgument,
                   absl::StrCat(name(), " cannot be capped at ", DescribeBytes(bytes), " while ",
                                DescribeBytes(allocator_->RoughReservedBytes()), " are in use"));
    }
  }
  max_size_ = bytes;
  return {};
}

Result<void> PoolState::SetReleaseThreshold(std::size_t bytes) {
  USMM_TRY(device_->streams().CheckDriver());
  USMM_TRY(allocator_->SetReleaseThreshold(bytes));
  release_threshold_ = bytes;
  Process::Get().RequestUpkeep();
  Upkeep();
  return {};
}

void PoolState::SetHandler(OutOfMemoryHandler handler) {
  const Lock lock(handler_mutex_);
  handler_.swap(handler);
}

OutOfMemoryHandler PoolState::handler() {
  const Lock lock(handler_mutex_);
  return handler_;
}

PoolStats PoolState::Stats() const {
  if (IsGone(device_->backend())) return {};
  PoolStats stats = allocator_->Stats();
  stats.cached_bytes = SaturatingSub(stats.reserved_bytes, stats.live_bytes + stats.pending_bytes);
  return stats;
}

// A failure here leaves memory cached, and the next upkeep tries again.
void PoolState::Upkeep() {
  if (!needs_upkeep() || IsGone(device_->backend())) return;
  if (!closed_ && Stats().reserved_bytes <= release_threshold_) return;
  if (!closed_ || !allocator_->IsEmpty()) {
    (void)Trim(closed_ ? 0 : release_threshold_.load(), kUpkeepPatience);
  }
  if (closed_ && allocator_->IsEmpty()) Process::Get().Remove(*this);
}

void PoolState::Close() {
  if (leaks_ && !IsSet(Detour::kForked)) leaks_->Report();
  SetHandler(nullptr);
  if (IsGone(device_->backend())) return;
  closed_ = true;
  allocator_->Close();
  Upkeep();
  Process::Get().RequestUpkeep();
}

std::optional<Pool> PoolState::handle() const {
  std::shared_ptr<PoolState> handle = handle_.lock();
  return handle != nullptr ? std::optional(Access::Wrap(std::move(handle))) : std::nullopt;
}

std::size_t PoolState::LimitFor(const DeviceState& device, Kind kind, std::size_t max_size) {
  return max_size > 0 ? std::min(max_size, device.capacity(kind)) : device.capacity(kind);
}

std::string PoolState::NameFor(const DeviceState& device, Kind kind) {
  return absl::StrCat("the pool of ", ToString(kind), " memory on ", device.info().id);
}

Result<void> PoolState::CheckMaxSize(Strategy strategy, std::size_t max_size) {
  if (strategy != Strategy::kArena || max_size == 0 || max_size >= kGranule) return {};
  return Error(
      ErrorCode::kInvalidArgument,
      absl::StrCat("a max_size of ", DescribeBytes(max_size),
                   " could hold nothing: an arena reserves at least ", FormatSize(kGranule)));
}

}  // namespace usmm::internal
