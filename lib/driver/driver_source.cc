#include "lib/driver/driver_source.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/btree_map.h"
#include "lib/base/mutex.h"
#include "lib/base/relaxed.h"
#include "lib/base/try.h"

namespace usmm::internal {
namespace {

// Requests without a usable stream go to one of its own, which carries no other work.
class Pooled final : public DriverSource {
 public:
  Pooled(Backend& backend, std::unique_ptr<DriverPool> pool, NativeStream service)
      : streams_(backend.streams()),
        pool_(std::move(pool)),
        service_(service),
        mutex_(backend.survives_fork_and_exit()) {}
  ~Pooled() override { streams_.Destroy(service_); }

  DriverPool* pool() const override { return pool_.get(); }

  Result<Range> Allocate(std::size_t bytes) override {
    USMM_ASSIGN(void* base, pool_->Allocate(bytes, service_));
    const Range allocation = {ToAddress(base), ToAddress(base) + bytes};
    if (const Result<void> ready = streams_.Synchronize(service_); !ready) {
      Recycle(allocation);
      return ready.error();
    }
    return allocation;
  }

  void Recycle(Range allocation) override {
    if (pool_->Free(ToPointer(allocation.begin), service_)) return;
    const Lock lock(mutex_);
    refused_.push_back(allocation);
    kept_bytes_ += allocation.size();
  }

  Result<void> Trim(std::size_t bytes_to_keep, bool /*may_wait*/) override {
    for (const Lock lock(mutex_); !refused_.empty(); refused_.pop_back()) {
      USMM_TRY(pool_->Free(ToPointer(refused_.back().begin), service_));
      kept_bytes_ -= refused_.back().size();
    }
    // The driver trims only the frees that it has seen finish.
    USMM_TRY(streams_.Synchronize(service_));
    return pool_->Trim(bytes_to_keep);
  }

  std::size_t kept_bytes() const override { return kept_bytes_; }
  Result<DriverPool::Usage> Usage() override { return pool_->GetUsage(); }
  Result<void> ResetPeak() override {
    const Result<void> reset = pool_->ResetPeak();
    return reset.code() == ErrorCode::kUnsupported ? Result<void>() : reset;
  }

 private:
  Streams& streams_;
  const std::unique_ptr<DriverPool> pool_;
  NativeStream service_;
  Mutex mutex_;
  std::vector<Range> refused_;  // Frees that failed, to be tried again.
  Relaxed<std::size_t> kept_bytes_;
};

// A GPU driver's free waits for the whole device, and breaks any capture. So idle allocations are
// kept until a moment when that is harmless, and serve requests of about their size meanwhile.
class Plain final : public DriverSource {
 public:
  Plain(Backend& backend, PlainMemory memory)
      : memory_(memory),
        free_waits_(backend.free_waits()),
        mutex_(backend.survives_fork_and_exit()) {}

  Result<Range> Allocate(std::size_t bytes) override {
    if (const std::optional<Range> kept = TakeKept(bytes, bytes + bytes / 4)) return *kept;
    USMM_ASSIGN(void* base, memory_.Allocate(bytes));
    const Lock lock(mutex_);
    usage_.reserved_bytes += bytes;
    usage_.peak_reserved_bytes = std::max(usage_.peak_reserved_bytes, usage_.reserved_bytes);
    return Range{ToAddress(base), ToAddress(base) + bytes};
  }

  void Recycle(Range allocation) override {
    free_waits_ ? Keep(allocation) : (void)FreeOrKeep(allocation);
  }

  Result<void> Trim(std::size_t bytes_to_keep, bool may_wait) override {
    while ((may_wait || !free_waits_) && Usage()->reserved_bytes > bytes_to_keep) {
      const std::optional<Range> kept = TakeKept(0, kUnlimited);
      if (!kept) break;
      USMM_TRY(FreeOrKeep(*kept));
    }
    return {};
  }

  std::size_t kept_bytes() const override { return kept_bytes_; }
  bool release_would_wait() const override { return free_waits_; }

  Result<DriverPool::Usage> Usage() override {
    const Lock lock(mutex_);
    return usage_;
  }

  Result<void> ResetPeak() override {
    const Lock lock(mutex_);
    usage_.peak_reserved_bytes = usage_.reserved_bytes;
    return {};
  }

 private:
  void Keep(Range allocation) {
    const Lock lock(mutex_);
    kept_.emplace(allocation.size(), allocation.begin);
    kept_bytes_ += allocation.size();
  }

  std::optional<Range> TakeKept(std::size_t least, std::size_t most) {
    const Lock lock(mutex_);
    const auto found = kept_.lower_bound(least);
    if (found == kept_.end() || found->first > most) return std::nullopt;
    const Range allocation = {found->second, found->second + found->first};
    kept_.erase(found);
    kept_bytes_ -= allocation.size();
    return allocation;
  }

  Result<void> FreeOrKeep(Range allocation) {
    Result<void> freed = memory_.Free(ToPointer(allocation.begin), allocation.size());
    if (freed) {
      const Lock lock(mutex_);
      usage_.reserved_bytes -= allocation.size();
    } else {
      Keep(allocation);
    }
    return freed;
  }

  const PlainMemory memory_;
  const bool free_waits_;
  Mutex mutex_;                                      // A leaf.
  absl::btree_multimap<std::size_t, Address> kept_;  // By size.
  Relaxed<std::size_t> kept_bytes_;
  DriverPool::Usage usage_;
};

}  // namespace

Result<std::unique_ptr<DriverSource>> PooledSource(Backend& backend,
                                                   std::unique_ptr<DriverPool> pool) {
  USMM_ASSIGN(NativeStream service, backend.streams().Create());
  return std::make_unique<Pooled>(backend, std::move(pool), service);
}

std::unique_ptr<DriverSource> PlainSource(Backend& backend, PlainMemory memory) {
  return std::make_unique<Plain>(backend, memory);
}

}  // namespace usmm::internal
