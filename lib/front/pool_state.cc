#include "lib/front/pool_state.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/host_heap.h"
#include "lib/base/try.h"
#include "lib/front/access.h"
#include "lib/front/advice.h"
#include "lib/front/process.h"
#include "lib/front/running_out.h"
#include "usmm/text.h"

namespace usmm::internal {
namespace {

constexpr std::chrono::milliseconds kLongestWaitLimit = std::chrono::hours(24 * 365);

std::uint64_t StreamSerial(const ResolvedStream* stream) {
  return stream != nullptr ? stream->state->serial : 0;
}

// Whether the free counts towards a batch, which gives it its fence and paces it. One from a
// capture waits for its graph in any case.
bool JoinsABatch(FreeForm form, const Disposal& disposal) {
  if (form == FreeForm::kPlain) return !disposal.after.empty();
  if (disposal.stream != nullptr && disposal.stream->state->capture != 0) return false;
  return std::any_of(disposal.after.begin(), disposal.after.end(), [](const Point& point) {
    return point.timeline->source() == Timeline::Source::kDevice;
  });
}

}  // namespace

Pool PoolState::Open(std::shared_ptr<DeviceState> device, Kind kind, const PoolOptions& options,
                     std::unique_ptr<Allocator> allocator, bool allows_hits) {
  auto pool = std::make_shared<PoolState>(std::move(device), kind, options, std::move(allocator),
                                          allows_hits);
  pool->allocator_->set_owner(pool);
  // The deleter lives as long as the pool's own weak handle, so it lets go when it runs.
  std::shared_ptr<PoolState> handle(
      pool.get(), [pool](PoolState*) mutable { std::exchange(pool, nullptr)->Close(); });
  pool->handle_ = handle;
  Process::Get().Add(pool);
  if (pool->needs_upkeep()) Process::Get().RequestUpkeep(*pool);
  return Access::Wrap(std::move(handle));
}

PoolState::PoolState(std::shared_ptr<DeviceState> device, Kind kind, const PoolOptions& options,
                     std::unique_ptr<Allocator> allocator, bool allows_hits)
    : arena_(dynamic_cast<Arena*>(allocator.get())),
      largest_hit_(allows_hits ? device->info().max_alloc_size[kind] : 0),
      default_alignment_(device->info().default_alignment),
      backend_(device->backend()),
      device_(std::move(device)),
      allocator_(std::move(allocator)),
      kind_(kind),
      strategy_(*options.strategy),
      guarded_(options.guard),
      shareable_(options.shareable),
      wait_limit_(std::min(options.wait_limit, kLongestWaitLimit)),
      max_size_(options.max_size),
      release_threshold_(options.release_threshold),
      parked_frees_(*allocator_, backend_.survives_fork_and_exit()),
      plain_frees_(*device_, kind, *allocator_) {
  if (options.on_leaks) leaks_.emplace(options.on_leaks);
}

// Memory that work may still use stays for good, with the backend that a free may still be inside.
PoolState::~PoolState() {
  if (!abandoned_) return;
  Process::Get().Abandon(allocator_.release());
  Process::Get().Abandon(device_->streams().shared_backend());
}

Result<void*> PoolState::Allocate(std::size_t bytes, std::size_t alignment,
                                  const StreamRef* stream) {
  std::uint64_t serial = stream != nullptr ? Access::Unwrap(*stream).serial : 0;
  LeakList::Entry leak = leaks_ ? leaks_->Prepare(bytes, CurrentTag()) : LeakList::Entry();
  Result<void*> block = AllocateUnobserved(bytes, alignment, stream, serial);
  if (leaks_ && block) leaks_->Add(std::move(leak), *block);
  if (IsSet(ProcessFlag::kTracing)) {
    const TracedRequest request = ForTrace(bytes, alignment, serial);
    block ? RecordAllocation(request, *block) : RecordRefusal(request, block.error());
  }
  return block;
}

Result<void*> PoolState::AllocateUnobserved(std::size_t bytes, std::size_t alignment,
                                            const StreamRef* stream, std::uint64_t& stream_serial) {
  USMM_TRY(CheckRequest(device_->info(), kind_, bytes, alignment));
  // Resolving one of the device's own streams looks for a reset, and once is enough.
  const bool own_stream =
      stream != nullptr && &Access::Unwrap(*stream).device == &device_->streams();
  if (inherited_ || !own_stream) USMM_TRY(CheckUsable());

  WaitBudget budget(wait_limit_);
  Request request = {bytes, std::max(alignment, default_alignment_), nullptr, &budget};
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
    stream_serial = StreamSerial(request.stream);
  }

  FinishParkedFrees();
  if (plain_frees_.has_backlog()) {
    if (void* block = allocator_->AllocateWithoutGrowing(request)) return block;
    USMM_TRY(plain_frees_.AwaitRoom(budget));
  }
  Result<void*> block = allocator_->Allocate(request);
  if (allocator_->trim_wanted() != kUnlimited) Process::Get().RequestUpkeep(*this);
  if (block.code() != ErrorCode::kOutOfMemory) return block;
  return RunOut(*this, request, block.error());
}

Error PoolState::Refuse(Error error, std::size_t alignment, const StreamRef* stream) const {
  if (IsSet(ProcessFlag::kTracing)) {
    const std::uint64_t serial = stream != nullptr ? Access::Unwrap(*stream).serial : 0;
    RecordRefusal(ForTrace(error.requested_bytes, alignment, serial), error);
  }
  return error;
}

Result<void> PoolState::Free(const Block& block, FreeForm form, const StreamRef* stream) {
  if (IsGone()) return {};
  std::optional<ResolvedStream> resolved;
  Disposal disposal;
  const auto decide = [&]() -> Result<void> {
    if (stream != nullptr) {
      USMM_ASSIGN(resolved, Access::Resolve(*stream));
    }
    return DecideWaits(block, form, resolved ? &*resolved : nullptr, disposal);
  };
  Result<void> freed;
  const bool decided = IfHeapAllows([&] { freed = decide(); });
  // A stream that can no longer be used has no work left, but the block's other users may have.
  if ((!decided || !freed) && stream != nullptr && !Access::Unwrap(*stream).device.IsUsable()) {
    return Free(block, FreeForm::kPlain, nullptr);
  }
  if (!freed) return freed;

  // The observers hear first, because the address can be someone else's as soon as it is free.
  void* base = ToPointer(block.range.begin);
  const auto traced = [&] {
    return ForTrace(block.range.size(), 0, StreamSerial(resolved ? &*resolved : nullptr));
  };
  LeakList::Entry leak = leaks_ ? leaks_->Remove(base) : LeakList::Entry();
  if (IsSet(ProcessFlag::kTracing)) RecordFree(traced(), base);

  bool disposed = false;
  IfHeapAllows([&] {
    if (!decided || (block.notes != nullptr && !ClearAdvice(block))) return;
    freed = allocator_->Free(block.range.begin, disposal);
    disposed = true;
  });
  if (!disposed) {
    freed = stream != nullptr
                ? parked_frees_.Park(block, &Access::Unwrap(*stream), Access::HandleOf(*stream))
                : parked_frees_.Park(block, nullptr, nullptr);
  }
  if (!freed && freed.code() != ErrorCode::kCorruption) {
    if (freed.code() == ErrorCode::kAlreadyFreed) return freed;
    if (leaks_) leaks_->Add(std::move(leak), base);
    if (IsSet(ProcessFlag::kTracing)) RecordAllocation(traced(), base);
    return freed;
  }
  const bool batch_finished = disposed && JoinsABatch(form, disposal) &&
                              plain_frees_.Count(block.range.size(), disposal.after);
  if (batch_finished || (closed_ && Stats().live_blocks == 0)) Upkeep();
  return freed;
}

void PoolState::FinishParkedFrees() {
  if (!parked_frees_.any()) return;
  if (const std::size_t bytes = parked_frees_.Finish()) plain_frees_.Count(bytes, {});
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

void PoolState::SetHandler(OutOfMemoryHandler handler) {
  const Lock lock(handler_mutex_);
  handler_.swap(handler);
}

OutOfMemoryHandler PoolState::handler() {
  const Lock lock(handler_mutex_);
  return handler_;
}

PoolStats PoolState::Stats() const {
  PoolStats stats;
  if (!abandoned_ && !internal::IsGone(backend_)) stats = allocator_->Stats();
  stats.cached_bytes = SaturatingSub(stats.reserved_bytes, stats.live_bytes + stats.pending_bytes);
  return stats;
}

// The child has one thread, so nothing reads these meanwhile.
void PoolState::AfterForkInChild() {
  if (!shareable_) return;
  inherited_ = true;
  largest_hit_ = 0;
}

Result<void> PoolState::CheckUsable() const {
  USMM_TRY(device_->streams().CheckDriver());
  if (!inherited_) return {};
  return Error(ErrorCode::kDriverGone,
               absl::StrCat(name(),
                            " is shareable, so after fork its memory is still the parent's; "
                            "create a pool in the child, or open the device again"));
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
