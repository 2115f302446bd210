#include "tools/replay/replay.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lib/base/try.h"
#include "tools/replay/verifier.h"
#include "usmm/memory.h"

namespace usmm::replay {
namespace {

using Clock = std::chrono::steady_clock;
using trace::Event;
using trace::Op;

// Events between two readings of the clock, which costs about as much as a request.
constexpr std::size_t kBatch = 1 << 14;
// Marks are the only work that a replay queues. Streams that "keep finishing their work" are
// therefore drained this often, however busy the machine is.
constexpr std::size_t kEventsPerDrain = 16;

class Replayer {
 public:
  Replayer(const trace::Trace& trace, const Device& device, const Options& options)
      : trace_(trace), device_(device), options_(options), blocks_(trace.blocks.size()) {}

  Result<void> Prepare();
  Outcome Run();

 private:
  // Null for a plain call.
  const Stream* StreamOf(const Event& event) const {
    if (options_.plain) return nullptr;
    if (options_.spread != 0) return &streams_[event.block % options_.spread];
    return event.stream == trace::kNoStream ? nullptr : &streams_[event.stream % kMostStreams];
  }

  Result<void> Request(const Event& event) {
    const Stream* stream = StreamOf(event);
    void*& address = blocks_[event.block];
    if (event.op == Op::kFree) {
      void* block = std::exchange(address, nullptr);
      return stream ? FreeAsync(block, *stream) : Free(block);
    }
    const trace::Block& block = trace_.blocks[event.block];
    const Pool& pool = *pools_[block.kind];
    USMM_ASSIGN(address, stream ? pool.AllocateAsync(block.bytes, *stream, block.alignment)
                                : pool.Allocate(block.bytes, block.alignment));
    return {};
  }

  Result<void> RunPass(int pass);
  Result<void> RunTimed(std::size_t end);
  Result<void> RunObserved();
  Result<void> Mark(const Event& event);
  Result<void> FinishVerifying();
  Result<void> FreeLeftovers();
  void Summarize(Outcome& outcome) const;

  const trace::Trace& trace_;
  const Device& device_;
  const Options& options_;
  PerKind<std::optional<Pool>> pools_;
  std::vector<Stream> streams_;
  std::optional<Verifier> verifier_;

  std::vector<void*> blocks_;  // Null unless live.
  std::size_t next_event_ = 0;
  Clock::duration elapsed_{};
};

Result<void> Replayer::Prepare() {
  for (const trace::Block& block : trace_.blocks) {
    if (pools_[block.kind]) continue;
    const Pool& standard = device_.pool(block.kind);
    PoolOptions options;
    options.strategy = options_.strategy;
    options.backing = options_.backing;
    options.max_size = options_.max_size.value_or(standard.max_size());
    options.release_threshold = standard.release_threshold();
    USMM_ASSIGN(pools_[block.kind], device_.CreatePool(block.kind, options));
  }
  const std::uint32_t named = std::min(trace_.stream_count, kMostStreams);
  const std::uint32_t count = options_.plain ? 0 : (options_.spread ? options_.spread : named);
  while (streams_.size() < count) {
    USMM_ASSIGN(const Stream stream, device_.CreateStream());
    streams_.push_back(stream);
  }
  if (options_.verify) {
    USMM_ASSIGN(verifier_, Verifier::Create(device_));
  }
  return {};
}

Outcome Replayer::Run() {
  Outcome outcome;
  for (int pass = 0; pass < options_.passes && !outcome.failure; ++pass) {
    const Result<void> ran = RunPass(pass);
    const Result<void> freed = FreeLeftovers();
    if (!ran || !freed) outcome.failure = ran ? freed.error() : ran.error();
    const double nanoseconds = std::chrono::duration<double, std::nano>(elapsed_).count();
    outcome.ns_per_pair.push_back(next_event_ ? 2 * nanoseconds / static_cast<double>(next_event_)
                                              : 0);
  }
  Summarize(outcome);
  return outcome;
}

Result<void> Replayer::RunPass(int pass) {
  const std::size_t count = trace_.events.size();
  next_event_ = 0;
  elapsed_ = {};
  if (options_.layout) *options_.layout = {};
  while (next_event_ < count) {
    const std::size_t end = std::min(next_event_ + kBatch, count);
    while (next_event_ < end)
      USMM_TRY(verifier_ || options_.layout ? RunObserved() : RunTimed(end));
    if (options_.on_progress) {
      options_.on_progress((pass + static_cast<double>(end) / static_cast<double>(count)) /
                           options_.passes);
    }
  }
  return verifier_ ? FinishVerifying() : Result<void>();
}

Result<void> Replayer::RunTimed(std::size_t end) {
  const Clock::time_point start = Clock::now();
  for (; next_event_ < end; ++next_event_) {
    const Event& event = trace_.events[next_event_];
    if (const Result<void> done = Request(event); !done) [[unlikely]] {
      elapsed_ += Clock::now() - start;
      Error error = done.error();
      error.message = absl::StrCat("line ", event.line, ": ", error.message);
      return error;
    }
  }
  elapsed_ += Clock::now() - start;
  return {};
}

Result<void> Replayer::RunObserved() {
  const Event& event = trace_.events[next_event_];
  const bool is_alloc = event.op == Op::kAlloc;
  if (verifier_ && !is_alloc) USMM_TRY(verifier_->ReadBack(blocks_[event.block], event.line));
  USMM_TRY(RunTimed(next_event_ + 1));
  if (verifier_ && is_alloc) USMM_TRY(Mark(event));
  if (verifier_ && options_.spread != 0 && next_event_ % kEventsPerDrain == 0) {
    USMM_TRY(verifier_->Drain());
  }
  if (trace::Layout* layout = options_.layout) {
    if (is_alloc)
      layout->addresses.push_back(reinterpret_cast<std::uintptr_t>(blocks_[event.block]));
    std::uint64_t& reserved = layout->reserved_bytes.emplace_back();
    for (const Kind kind : kAllKinds) {
      if (pools_[kind]) reserved += pools_[kind]->stats().reserved_bytes;
    }
  }
  return {};
}

// Marks go on a stream that the block's free is bound to wait for: the allocating one, else the
// freeing one. A plain Free waits for any.
Result<void> Replayer::Mark(const Event& event) {
  const trace::Block& block = trace_.blocks[event.block];
  const Stream* stream = StreamOf(event);
  if (!stream && block.free_event != trace::kNeverFreed) {
    stream = StreamOf(trace_.events[block.free_event]);
  }
  return verifier_->Mark(blocks_[event.block], block.bytes,
                         std::max(block.alignment, device_.info().default_alignment),
                         stream ? *stream : device_.default_stream(), event.line);
}

Result<void> Replayer::FinishVerifying() {
  for (void* block : blocks_) {
    if (block) USMM_TRY(verifier_->ReadBack(block, trace_.events.back().line));
  }
  return verifier_->Drain();
}

Result<void> Replayer::FreeLeftovers() {
  USMM_TRY(device_.Synchronize());
  for (void*& block : blocks_) USMM_TRY(FreeIdle(std::exchange(block, nullptr)));
  return {};
}

void Replayer::Summarize(Outcome& outcome) const {
  outcome.device = device_.info().id;
  outcome.streams = streams_.size();
  outcome.verified = verifier_ && !outcome.failure;
  std::size_t live_bytes = 0;
  for (std::size_t i = 0; i < next_event_; ++i) {
    const Event& event = trace_.events[i];
    const std::size_t bytes = trace_.blocks[event.block].bytes;
    outcome.allocations += event.op == Op::kAlloc;
    live_bytes = event.op == Op::kAlloc ? live_bytes + bytes : live_bytes - bytes;
    outcome.peak_live_bytes = std::max(outcome.peak_live_bytes, live_bytes);
  }
  outcome.left_live = 2 * outcome.allocations - next_event_;
  for (const Kind kind : kAllKinds) {
    if (!pools_[kind]) continue;
    outcome.pools.push_back({kind, pools_[kind]->strategy(), pools_[kind]->stats()});
    outcome.peak_reserved_bytes += outcome.pools.back().stats.peak_reserved_bytes;
  }
}

}  // namespace

Result<Outcome> Run(const trace::Trace& trace, const Device& device, const Options& options) {
  Replayer replayer(trace, device, options);
  USMM_TRY(replayer.Prepare());
  return replayer.Run();
}

}  // namespace usmm::replay
