#include "lib/streams/fences.h"

#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "lib/base/detours.h"
#include "lib/base/host_heap.h"
#include "lib/base/range.h"
#include "lib/base/try.h"

namespace usmm::internal {
namespace {

class Driver final : public Fences {
 public:
  // With a scope, the fences cover the whole device.
  Driver(Backend& backend, std::optional<DeviceFences::Scope> scope)
      : backend_(backend), streams_(backend.streams()), scope_(scope) {}
  ~Driver() override {
    if (IsGone(backend_)) return;
    for (const Fence fence : spare_) streams_.DestroyFence(ToPointer(fence));
  }

  Timeline::Source source() const override {
    return scope_ == DeviceFences::Scope::kAllWork ? Timeline::Source::kDevice
                                                   : Timeline::Source::kStream;
  }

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
    USMM_TRY(scope_ ? backend_.device_fences()->Record(ToPointer(fence), *scope_)
                    : streams_.RecordFence(ToPointer(fence), stream));
    if (!reused) spare_.pop_back();
    return fence;
  }

  Result<bool> IsDone(Fence fence) override { return streams_.QueryFence(ToPointer(fence)); }
  void Release(Fence fence) override { spare_.push_back(fence); }

  bool OrderBefore(Fence fence, Backend& backend, NativeStream stream) override {
    return backend.family() == backend_.family() &&
           backend.streams().WaitForFence(stream, ToPointer(fence)).ok();
  }

 private:
  Backend& backend_;
  Streams& streams_;
  const std::optional<DeviceFences::Scope> scope_;
  std::vector<Fence> spare_;  // It has room for all that were created.
  std::size_t created_ = 0;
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

std::unique_ptr<Fences> StreamFences(Backend& backend) {
  return std::make_unique<Driver>(backend, std::nullopt);
}

std::unique_ptr<Fences> WholeDeviceFences(Backend& backend, DeviceFences::Scope scope) {
  return std::make_unique<Driver>(backend, scope);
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
