#include "heap_backend.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <future>
#include <iterator>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

namespace {

using usmm::NativeFence;
using usmm::NativeStream;
using usmm::Result;

constexpr std::size_t kMemorySize = std::size_t{4} << 30;
constexpr std::size_t kAlignment = 64;
// An arena uses a slab from its first multiple of 64 KiB, so with this none of it is lost.
constexpr std::size_t kSlabAlignment = 64 << 10;

// A point in a stream's work. It is empty before there is any.
using Point = std::shared_future<void>;

void WaitUntil(const Point& point) {
  if (point.valid()) point.wait();
}

bool IsPast(const Point& point) {
  return !point.valid() || point.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

// A stream's handle is a number that is never reused, and a fence is a Point.
class TaskStreams final : public usmm::Streams {
 public:
  Result<NativeStream> Create() override { return reinterpret_cast<NativeStream>(++created_); }
  // Enqueue forgets a stream when its work is done, so there is nothing to do.
  void Destroy(NativeStream /*stream*/) override {}
  Result<usmm::StreamIdentity> Identify(NativeStream stream) override {
    using Role = usmm::StreamIdentity::Role;
    return usmm::StreamIdentity{stream == nullptr ? Role::kDefault : Role::kOrdinary,
                                reinterpret_cast<std::uintptr_t>(stream)};
  }
  Result<bool> Owns(NativeStream stream) override {
    return reinterpret_cast<std::uintptr_t>(stream) <= created_;
  }

  Result<void> Enqueue(NativeStream stream, std::function<void()> work) override {
    const std::lock_guard lock(mutex_);
    for (auto end = ends_.begin(); end != ends_.end();) {
      end = IsPast(end->second) ? ends_.erase(end) : std::next(end);
    }
    std::promise<void> done;
    const Point earlier = std::exchange(ends_[stream], done.get_future().share());
    std::thread([earlier, work = std::move(work), done = std::move(done)]() mutable {
      WaitUntil(earlier);
      std::exchange(work, nullptr)();
      done.set_value();
    }).detach();
    return {};
  }
  Result<void> Synchronize(NativeStream stream) override {
    WaitUntil(End(stream));
    return {};
  }
  Result<void> SynchronizeAll() override {
    std::unique_lock lock(mutex_);
    const std::map<NativeStream, Point> ends = ends_;
    lock.unlock();
    for (const auto& [stream, end] : ends) WaitUntil(end);
    return {};
  }

  Result<NativeFence> CreateFence() override { return static_cast<NativeFence>(new Point()); }
  void DestroyFence(NativeFence fence) override { delete static_cast<Point*>(fence); }
  Result<void> RecordFence(NativeFence fence, NativeStream stream) override {
    const Point end = End(stream);
    const std::lock_guard lock(mutex_);
    *static_cast<Point*>(fence) = end;
    return {};
  }
  Result<bool> QueryFence(NativeFence fence) override { return IsPast(At(fence)); }
  Result<void> WaitForFence(NativeStream stream, NativeFence fence) override {
    return Enqueue(stream, [point = At(fence)] { WaitUntil(point); });
  }

 private:
  Point End(NativeStream stream) {
    const std::lock_guard lock(mutex_);
    const auto end = ends_.find(stream);
    return end != ends_.end() ? end->second : Point();
  }
  Point At(NativeFence fence) {
    const std::lock_guard lock(mutex_);
    return *static_cast<Point*>(fence);
  }

  std::atomic<std::uintptr_t> created_{0};
  std::mutex mutex_;  // Guards the fences too.
  std::map<NativeStream, Point> ends_;
};

class HeapBackend final : public usmm::Backend, private usmm::Transfers {
 public:
  usmm::DeviceInfo Describe() override {
    usmm::DeviceInfo info;
    info.id = "heap";
    info.name = "The C heap";
    info.driver = "libc";
    info.global_mem_size = kMemorySize;
    info.max_alloc_size = {kMemorySize, kMemorySize, kMemorySize};
    info.local_mem_size = 32 << 10;
    info.default_alignment = kAlignment;
    return info;
  }
  const void* family() const override { return &streams_; }
  bool free_waits() const override { return false; }

  Result<void*> Allocate(usmm::Kind /*kind*/, std::size_t bytes) override {
    void* base = nullptr;
    if (used_.fetch_add(bytes) + bytes > kMemorySize ||
        posix_memalign(&base, kSlabAlignment, bytes) != 0) {
      used_ -= bytes;
      return usmm::Error(usmm::ErrorCode::kOutOfMemory, "the heap device is full");
    }
    return base;
  }
  Result<void> Free(usmm::Kind /*kind*/, void* base, std::size_t bytes) override {
    std::free(base);
    used_ -= bytes;
    return {};
  }
  Result<std::size_t> FreeBytes() override {
    return kMemorySize - std::min(kMemorySize, used_.load());
  }

  usmm::Streams& streams() override { return streams_; }
  usmm::Transfers& transfers() override { return *this; }

 private:
  Result<void> Copy(NativeStream stream, void* to, std::size_t to_pitch, const void* from,
                    std::size_t from_pitch, usmm::Extent2D extent) override {
    return streams_.Enqueue(stream, [=] {
      for (std::size_t row = 0; row < extent.height; ++row) {
        std::memcpy(static_cast<char*>(to) + row * to_pitch,
                    static_cast<const char*>(from) + row * from_pitch, extent.width);
      }
    });
  }
  Result<void> Set(NativeStream stream, void* to, std::size_t pitch, std::uint32_t value,
                   std::size_t value_size, usmm::Extent2D extent) override {
    return streams_.Enqueue(stream, [=] {
      for (std::size_t row = 0; row < extent.height; ++row) {
        for (std::size_t at = 0; at < extent.width; at += value_size) {
          std::memcpy(static_cast<char*>(to) + row * pitch + at, &value, value_size);
        }
      }
    });
  }

  // Like a driver's state, these are the same for all who open the device, and are never destroyed.
  static inline std::atomic<std::size_t> used_{0};
  static inline TaskStreams& streams_ = *new TaskStreams();
};

}  // namespace

std::unique_ptr<usmm::Backend> NewHeapBackend() { return std::make_unique<HeapBackend>(); }
