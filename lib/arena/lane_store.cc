// Where lanes come from and go to. They are never deleted, so that a stale pointer stays safe.

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "lib/arena/lane.h"
#include "lib/base/at_load.h"
#include "lib/base/host_heap.h"
#include "lib/base/mutex.h"

namespace usmm::internal {

// Every lane that was ever made. A fork holds all their locks.
class LaneStore {
 public:
  static LaneStore& Get() {
    static LaneStore& store = *new LaneStore;
    return store;
  }

  Lane& Take() {
    const Lock lock(mutex_);
    if (spare_.empty()) {
      ReserveFor(spare_, all_.size() + 1);  // So that Put cannot fail.
      spare_.push_back(all_.emplace_back(std::make_unique<Lane>()).get());
    }
    Lane& lane = *spare_.back();
    spare_.pop_back();
    return lane;
  }

  void Put(Lane& lane) {
    const Lock lock(mutex_);
    spare_.push_back(&lane);
  }

 private:
  LaneStore() { AddForkHooks({LockAll, UnlockAll, UnlockAll}); }

  static void LockAll() USMM_UNCHECKED_LOCKING {
    for (const std::unique_ptr<Lane>& lane : Get().all_) lane->lock_.lock();
  }
  static void UnlockAll() USMM_UNCHECKED_LOCKING {
    for (const std::unique_ptr<Lane>& lane : Get().all_) lane->lock_.unlock();
  }

  Mutex mutex_;
  std::vector<std::unique_ptr<Lane>> all_ USMM_GUARDED_BY(mutex_);
  std::vector<Lane*> spare_ USMM_GUARDED_BY(mutex_);
};

Lane& Lane::Open(Commons& commons, Options options) {
  Lane& lane = LaneStore::Get().Take();
  absl::Cleanup put_back = [&] { LaneStore::Get().Put(lane); };
  const Guard guard(lane.lock_);
  lane.blocks_.emplace(commons.rounding);
  std::move(put_back).Cancel();
  lane.commons_ = &commons;
  lane.account_.Open(commons.ledger);
  lane.arena_ = commons.arena;
  lane.key_ = KeyOf(options.stream.get());
  lane.in_order_key_ = options.allows_hits && options.ordered ? lane.key() : kNoHits;
  lane.timeline_ = options.stream != nullptr ? options.stream->timeline.get() : nullptr;
  lane.allows_hits_ = options.allows_hits;
  lane.ordered_ = options.ordered;
  lane.stream_ = options.stream.get();
  lane.shared_stream_ = std::move(options.stream);
  return lane;
}

void Lane::Recycle() {
  {
    // Dropping the stream may call the driver, so it outlasts the lock.
    std::shared_ptr<StreamState> stream;
    const Guard guard(lock_);
    stream = std::move(shared_stream_);
    account_.Close();
    commons_->donors.Remove(donor_link_);
    commons_->waiters.Remove(waiter_link_);
    commons_->hosts.Remove(host_link_);
    blocks_.reset();
    arena_ = nullptr;
    stream_ = nullptr;
    in_order_key_ = kNoHits;
    allows_hits_ = false;
    last_use_ = {};
    allocations_ = 0;
    frees_ = 0;
    blocks_sent_away = 0;
    for (Relaxed<std::size_t>& held : held_bytes_) held = 0;
  }
  LaneStore::Get().Put(*this);
}

USMM_CREATE_AT_LOAD(LaneStore::Get());

}  // namespace usmm::internal
