// A callback in the form that a driver's user object takes: a C function and its argument.
#ifndef USMM_BACKENDS_COMMON_GRAPH_CALLBACK_H_
#define USMM_BACKENDS_COMMON_GRAPH_CALLBACK_H_

#include <functional>
#include <memory>
#include <mutex>
#include <utility>

namespace usmm::internal {

// A plain function is its own argument, and so needs no memory. Anything else goes on the heap.
class GraphCallback {
 public:
  using Destructor = void (*)(void*);

  explicit GraphCallback(std::function<void()> callback) {
    if (const auto* plain = callback.target<Plain>()) {
      plain_ = *plain;
    } else if (const auto* nothrow = callback.target<void (*)() noexcept>()) {
      plain_ = *nothrow;
    } else {
      owned_ = std::make_unique<Boxed>(std::move(callback));
      boxed_ = owned_.get();
    }
  }

  Destructor destructor() const { return plain_ != nullptr ? &RunPlain : &RunBoxed; }
  void* argument() const { return plain_ != nullptr ? reinterpret_cast<void*>(plain_) : boxed_; }

  // The driver has the pair now, and will run it once.
  void HandOver() { boxed_ = owned_.release(); }

  // Makes that run do nothing. False if it cannot, and then the run must never happen.
  bool Cancel() {
    if (plain_ == nullptr) {
      *boxed_ = nullptr;
      return true;
    }
    // The runs of a plain function are all alike, so it does not matter which one is skipped.
    const std::lock_guard lock(mutex_);
    if (runs_to_skip_ > 0 && skipped_ != plain_) return false;
    skipped_ = plain_;
    ++runs_to_skip_;
    return true;
  }

 private:
  using Plain = void (*)();
  using Boxed = std::function<void()>;

  static void RunPlain(void* argument) {
    const auto plain = reinterpret_cast<Plain>(argument);
    {
      const std::lock_guard lock(mutex_);
      if (runs_to_skip_ > 0 && skipped_ == plain) {
        --runs_to_skip_;
        return;
      }
    }
    plain();
  }

  static void RunBoxed(void* argument) {
    const std::unique_ptr<Boxed> callback(static_cast<Boxed*>(argument));
    if (*callback) (*callback)();
  }

  static constinit inline std::mutex mutex_;  // Guards the two below.
  static constinit inline Plain skipped_ = nullptr;
  static constinit inline int runs_to_skip_ = 0;

  Plain plain_ = nullptr;
  Boxed* boxed_ = nullptr;
  std::unique_ptr<Boxed> owned_;  // Until HandOver.
};

}  // namespace usmm::internal

#endif  // USMM_BACKENDS_COMMON_GRAPH_CALLBACK_H_
