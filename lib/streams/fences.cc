#include "lib/streams/fences.h"

#include <thread>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "lib/base/host_heap.h"
#include "lib/base/process_flags.h"
#include "lib/base/range.h"
#include "lib/base/try.h"

namespace usmm::internal {
namespace {

class Driver : public Fences {
 public:
  explicit Driver(Backend& backend) : backend_(backend), streams_(backend.streams()) {}
  ~Driver() override {
    if (IsGone(backend_)) return;
    for (const Fence fence : spare_) streams_.DestroyFence(ToPointer(fence));
  }

  Timeline::Source source() const override { return Timeline::Source::kStream; }

  Result<bool> WouldBeCaptured(NativeStream stream) override {
    return IsCapturing(backend_.captures(), stream);
  }

  Result<Fence> Record(NativeStream stream, std::optional<Fence> reused) override {
    if (!reused && spare_.empty()) {
      ReserveFor(spare_, created_ + 1);
      USMM_ASSIGN(NativeFence created, streams_.CreateFence());
      spare_.push_back(ToAddress(created));
      ++created_;
    }
    const Fence fence = reused ? *reused : spare_.back();
    USMM_TRY(Move(ToPointer(fence), stream));
    if (!reused) spare_.pop_back();
    return fence;
  }

  Result<bool> IsDone(Fence fence) override { return streams_.QueryFence(ToPointer(fence)); }
  void Release(Fence fence) override { spare_.push_back(fence); }

  // A fence that a reset has destroyed reads as finished, and must not reach the other device.
  bool OrderBefore(Fence fence, Backend& backend, NativeStream stream) override {
    if (backend.family() != backend_.family()) return false;
    if (&backend != &backend_) {
      if (const Result<bool> done = IsDone(fence); !done || *done) return done.ok();
    }
    return backend.streams().WaitForFence(stream, ToPointer(fence)).ok();
  }

 protected:
  virtual Result<void> Move(NativeFence fence, NativeStream stream) {
    return streams_.RecordFence(fence, stream);
  }

  Backend& backend_;

 private:
  Streams& streams_;
  std::vector<Fence> spare_;  // It has room for all that were created.
  std::size_t created_ = 0;
};

class WholeDevice final : public Driver {
 public:
  using Driver::Driver;

  Timeline::Source source() const override { return Timeline::Source::kDevice; }
  bool CoversCaller() const override { return backend_.device_fences()->CurrentWork() != 0; }

 private:
  Result<void> Move(NativeFence fence, NativeStream) override {
    return backend_.device_fences()->Record(fence);
  }
};

class InsideWork final : public Driver {
 public:
  InsideWork(Backend& backend, DeviceFences::Scope scope) : Driver(backend), scope_(scope) {}

  bool CoversCaller() const override {
    return backend_.device_fences()->CurrentWork() != 0 &&
           (scope_ == DeviceFences::Scope::kOtherWork || std::this_thread::get_id() != owner_);
  }

 private:
  Result<void> Move(NativeFence fence, NativeStream) override {
    return backend_.device_fences()->RecordInsideWork(fence, scope_);
  }

  const DeviceFences::Scope scope_;
  const std::thread::id owner_ = std::this_thread::get_id();
};

class Callbacks final : public Fences {
 public:
  explicit Callbacks(StreamCallbacks callbacks) : callbacks_(std::move(callbacks)) {}

  Timeline::Source source() const override { return Timeline::Source::kCallbacks; }
  Result<Fence> Record(NativeStream, std::optional<Fence>) override { return callbacks_.record(); }
  Result<bool> IsDone(Fence fence) override { return callbacks_.is_done(fence); }
  void Release(Fence fence) override {
    if (callbacks_.release) callbacks_.release(fence);
  }

 private:
  StreamCallbacks callbacks_;
};

}  // namespace

std::unique_ptr<Fences> StreamFences(Backend& backend) { return std::make_unique<Driver>(backend); }

std::unique_ptr<Fences> WholeDeviceFences(Backend& backend) {
  return std::make_unique<WholeDevice>(backend);
}

std::unique_ptr<Fences> InsideWorkFences(Backend& backend, DeviceFences::Scope scope) {
  return std::make_unique<InsideWork>(backend, scope);
}

std::unique_ptr<Fences> CallbackFences(StreamCallbacks callbacks) {
  return std::make_unique<Callbacks>(std::move(callbacks));
}

Result<bool> IsCapturing(Captures* captures, NativeStream stream) {
  if (captures == nullptr || !captures->MayBeCapturing(stream)) return false;
  const Result<std::optional<std::uint64_t>> id = captures->CaptureId(stream);
  if (id.code() == ErrorCode::kUnsupported) return true;
  USMM_TRY(id);
  // With no number, it is an invalidated capture, or the first answer was a passing failure.
  return id->has_value() || captures->MayBeCapturing(stream);
}

Result<void> OrderStreams(Backend& signaller_backend, NativeStream signaller,
                          Backend& waiter_backend, NativeStream waiter) {
  Streams& streams = signaller_backend.streams();
  USMM_ASSIGN(NativeFence fence, streams.CreateFence());
  const absl::Cleanup destroy = [&] { streams.DestroyFence(fence); };
  USMM_TRY(streams.RecordFence(fence, signaller));
  return waiter_backend.streams().WaitForFence(waiter, fence);
}

}  // namespace usmm::internal
