// Keeps a pool's peak of live bytes with no shared write on the fast path.
//
// Each lane has a ceiling, and the ceilings add up to no more than the peak. Below its ceiling a
// lane cannot set a record, so it tells no one. Above it, it takes back the room that other lanes
// are not using, and only if that is too little does the peak rise. That is exact.
//
// Threads that race near the peak would queue here, so their lanes may pass their ceilings by a
// margin before they tell. The peak can then fall short by those margins.
#ifndef USMM_LIB_ARENA_LIVE_LEDGER_H_
#define USMM_LIB_ARENA_LIVE_LEDGER_H_

#include <chrono>
#include <cstddef>
#include <mutex>

#include "lib/base/relaxed.h"

namespace usmm::internal {

// Its mutex is a leaf. It is always taken under a lock that a fork holds, so it need not be one.
class LiveLedger {
 public:
  // Changed by one thread at a time.
  class Account {
   public:
    void Open(LiveLedger& ledger) { ledger_ = &ledger; }
    // With nothing live.
    void Close() { ledger_->Close(*this); }

    std::size_t live() const { return live_; }

    void Add(std::size_t bytes) {
      live_ += bytes;
      if (live_ > alarm_) ledger_->Raise(*this);
    }
    void Subtract(std::size_t bytes) {
      live_ -= bytes;
      if (!listed_) ledger_->Offer(*this);
    }

    // The same, for when the ledger need not hear of it.
    bool CanAddQuietly(std::size_t bytes) const { return live_ + bytes <= alarm_; }
    bool CanSubtractQuietly() const { return listed_; }
    void AddQuietly(std::size_t bytes) { live_ += bytes; }
    void SubtractQuietly(std::size_t bytes) { live_ -= bytes; }

   private:
    friend class LiveLedger;

    Relaxed<std::size_t> live_;
    // The rest is written under the ledger's mutex.
    Relaxed<std::size_t> alarm_;  // The ceiling, and any margin.
    Relaxed<bool> listed_;        // It may have room to spare.
    std::size_t ceiling_ = 0;
    Account* next_ = nullptr;
    LiveLedger* ledger_ = nullptr;
  };

  std::size_t peak() const { return peak_; }
  void ResetPeak();
  // The live bytes of all accounts, but for frees in flight. Each that had room to spare has to ask
  // for it again.
  std::size_t CountLive();

 private:
  void Raise(Account& account);
  void Offer(Account& account);
  void Close(Account& account);

  bool IsRacing(bool contended);
  void List(Account& account);
  void SetCeiling(Account& account, std::size_t ceiling);
  // Takes the first listed account's room away.
  void TakeBackRoom();

  std::mutex mutex_;
  Account* listed_ = nullptr;
  std::size_t ceilings_ = 0;
  std::chrono::steady_clock::time_point racing_until_;
  Relaxed<std::size_t> peak_;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_ARENA_LIVE_LEDGER_H_
