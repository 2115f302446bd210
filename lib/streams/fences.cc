#include "lib/streams/fences.h"

#include <utility>
#include <vector>

#include "lib/base/detours.h"
#include "lib/base/range.h"
#include "lib/base/try.h"

namespace usmm::internal {
namespace {

class Driver final : public Fences {
 public:
  explicit Driver(Backend& backend) : backend_(backend), streams_(backend.streams()) {}
  ~Driver() override {
    if (IsGone(backend_)) return;
    for (const Fence fence : spare_) streams_.DestroyFence(ToPointer(fence));
  }

  Timeline::Source source() const override { return Timeline::Source::kStream; }

  bool MayBeCapturing(NativeStream stream) override {
    return backend_.captures() != nullptr && backend_.captures()->MayBeCapturing(stream);
  }

  Result<Fence> Record(NativeStream stream, std::optional<Fence> reused) override {
    if (!reused && spare_.empty()) {
      USMM_ASSIGN(NativeFence created, streams_.CreateFence());
      spare_.push_back(ToAddress(created));
    }
    const Fence fence = reused ? *reused : spare_.back();
    USMM_TRY(streams_.RecordFence(ToPointer(fence), stream));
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
  std::vector<Fence> spare_;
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

std::unique_ptr<Fences> DriverFences(Backend& backend) { return std::make_unique<Driver>(backend); }

std::unique_ptr<Fences> CallbackFences(StreamCallbacks callbacks) {
  return std::make_unique<Callbacks>(std::move(callbacks));
}

}  // namespace usmm::internal
