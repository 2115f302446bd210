// A small SYCL-like runtime that schedules its own kernels and leaves all of its memory to usmm.
//
// Its queues are threads. Each describes its progress through StreamCallbacks, which is all that
// usmm needs to keep a freed block from others while kernels still use it.
#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <functional>
#include <future>
#include <iostream>
#include <memory>
#include <mutex>
#include <numeric>
#include <thread>
#include <utility>

#include "usmm/usmm.h"

namespace toy {

// Runs kernels one after the other.
class Queue {
 public:
  explicit Queue(const usmm::Device& device)
      : pool_(device.pool(usmm::Kind::kDevice)),
        stream_(device.CreateStream(Describe(progress_)).value()) {}
  ~Queue() {
    Push(nullptr);
    worker_.join();
  }

  void Submit(std::function<void()> kernel) {
    ++progress_->submitted;
    Push(std::move(kernel));
  }

  void Wait() {
    const auto done = std::make_shared<std::promise<void>>();
    Submit([done] { done->set_value(); });
    done->get_future().wait();
  }

  // The runtime's whole memory manager. Size checks, reuse and ordering are usmm's.
  template <typename T>
  T* MallocAsync(std::size_t count) {
    const usmm::Result<void*> block = pool_.AllocateArrayAsync(count, sizeof(T), stream_);
    return block ? static_cast<T*>(*block) : nullptr;
  }
  void FreeAsync(void* block) { usmm::FreeAsync(block, stream_).value(); }

 private:
  struct Progress {
    std::atomic<std::uint64_t> submitted{0};
    std::atomic<std::uint64_t> finished{0};
  };

  // A fence is a count of kernels. usmm may ask about one after the Queue has gone.
  static usmm::StreamCallbacks Describe(const std::shared_ptr<Progress>& progress) {
    usmm::StreamCallbacks callbacks;
    callbacks.record = [progress] { return progress->submitted.load(); };
    callbacks.is_done = [progress](std::uint64_t fence) { return progress->finished >= fence; };
    return callbacks;
  }

  void Push(std::function<void()> kernel) {
    const std::lock_guard lock(mutex_);
    kernels_.push_back(std::move(kernel));
    ready_.notify_one();
  }

  // An empty kernel ends the thread.
  void Work() {
    for (;;) {
      std::unique_lock lock(mutex_);
      ready_.wait(lock, [&] { return !kernels_.empty(); });
      const std::function<void()> kernel = std::move(kernels_.front());
      kernels_.pop_front();
      lock.unlock();
      if (!kernel) return;
      kernel();
      ++progress_->finished;
    }
  }

  const std::shared_ptr<Progress> progress_ = std::make_shared<Progress>();
  const usmm::Pool pool_;
  const usmm::Stream stream_;
  std::mutex mutex_;
  std::condition_variable ready_;
  std::deque<std::function<void()>> kernels_;
  std::thread worker_{&Queue::Work, this};
};

}  // namespace toy

int main() {
  constexpr int kCount = 10'000;
  const usmm::Device device = usmm::Device::Open("cpu").value();  // The kernels are host code.
  toy::Queue slow(device);
  toy::Queue fast(device);

  // One queue frees its block while the kernel that reads it has yet to start.
  std::promise<void> go;
  long sum = 0;
  int* x = slow.MallocAsync<int>(kCount);
  slow.Submit([x] { std::iota(x, x + kCount, 1); });
  slow.Submit([&go] { go.get_future().wait(); });
  slow.Submit([x, &sum] { sum = std::accumulate(x, x + kCount, 0L); });
  slow.FreeAsync(x);

  // So the other queue gets different memory, and does not have to wait.
  int* y = fast.MallocAsync<int>(kCount);
  fast.Submit([y] { std::fill(y, y + kCount, -1); });
  fast.FreeAsync(y);
  fast.Wait();

  go.set_value();
  slow.Wait();
  std::cout << "sum " << sum << '\n';
  const bool refused = slow.MallocAsync<int>(SIZE_MAX / 2) == nullptr;
  return sum == kCount * (kCount + 1L) / 2 && x != y && refused ? EXIT_SUCCESS : EXIT_FAILURE;
}
