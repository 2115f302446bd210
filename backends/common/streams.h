// Streams and fences on CUDA and HIP.
#ifndef USMM_BACKENDS_COMMON_STREAMS_H_
#define USMM_BACKENDS_COMMON_STREAMS_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

#include "backends/common/captures.h"
#include "backends/common/fence.h"
#include "backends/common/gpu.h"

namespace usmm::internal {

template <typename Api>
class GpuStreams : public Streams {
 public:
  GpuStreams(Gpu<Api>& gpu, GpuCaptures<Api>& captures) : gpu_(gpu), captures_(captures) {}

  Result<NativeStream> Create() override {
    typename Api::Stream stream = nullptr;
    USMM_TRY(gpu_.Call(gpu_.api.stream_create, &stream, Api::kNonBlocking));
    return stream;
  }

  void Destroy(NativeStream stream) override {
    gpu_.GiveBack(Resource::kStream, gpu_.api.stream_destroy, gpu_.ToStream(stream));
  }

  Result<StreamIdentity> Identify(NativeStream stream) override {
    const Api& api = gpu_.api;
    StreamIdentity identity{RoleOf(stream), std::nullopt};
    const bool is_ordinary = identity.role == StreamIdentity::Role::kOrdinary;
    // The front end has just looked for a reset.
    if (is_ordinary ? gpu_.context.saw_reset() : gpu_.context.MayDivert(stream)) {
      USMM_TRY(gpu_.CheckNotReset());
      USMM_ASSIGN(identity.subcontext, gpu_.context.SubcontextOf(stream));
    }
    if (!api.stream_id) return identity;

    const bool is_own_default =
        identity.role == StreamIdentity::Role::kDefault && identity.subcontext == 0;
    unsigned long long id =
        is_own_default ? default_id_.load(std::memory_order_relaxed) : kUnknownId;
    if (id == kUnknownId) {
      // Asking a capturing stream for its number invalidates the capture, in any mode.
      if (is_ordinary ? captures_.AskIfCapturing(stream) : captures_.Interferes(stream))
        return identity;
      const auto ask = [&] { return Ask(api, api.stream_id, gpu_.ToStream(stream), &id); };
      USMM_TRY(ToResult(api, gpu_.AskOnStream(stream, ask)));
      if (is_own_default) default_id_.store(id, std::memory_order_relaxed);
    }
    identity.id = id;
    return identity;
  }

  std::optional<std::uint64_t> IdIfUndiverted(NativeStream stream) override {
    const Api& api = gpu_.api;
    if (!api.stream_id || RoleOf(stream) != StreamIdentity::Role::kOrdinary ||
        captures_.MayBeDiverted(stream)) {
      return std::nullopt;
    }
    unsigned long long id = 0;
    const auto ask = [&] { return Ask(api, api.stream_id, gpu_.ToStream(stream), &id); };
    if (!gpu_.AskOnStream(stream, ask)) return std::nullopt;
    return id;
  }

  Result<bool> Owns(NativeStream stream) override {
    if (RoleOf(stream) != StreamIdentity::Role::kOrdinary) return true;
    return gpu_.Inside([&] { return gpu_.context.Owns(gpu_.ToStream(stream)); });
  }

  Result<void> Enqueue(NativeStream stream, std::function<void()> work) override {
    if (captures_.Interferes(stream)) return EnqueueInGraph(stream, std::move(work));
    // Unlike a host function, a callback is also called when the stream has failed, and can never
    // become part of a graph. So it runs exactly once and may delete the work.
    auto owned = std::make_unique<Work>(std::move(work));
    USMM_TRY(gpu_.CallFor(stream, gpu_.api.add_callback, gpu_.ToStream(stream), &RunOnce,
                          owned.get(), 0u));
    owned.release();  // NOLINT(bugprone-unused-return-value): RunOnce has it.
    return {};
  }

  Result<void> Synchronize(NativeStream stream) override {
    return gpu_.CallFor(stream, gpu_.api.stream_synchronize, gpu_.ToStream(stream));
  }

  Result<void> SynchronizeAll() override {
    if (gpu_.context.IsAbsent()) return {};
    return gpu_.Call(gpu_.api.synchronize_all);
  }

  Result<NativeFence> CreateFence() override { return Fence::Create(gpu_); }
  void DestroyFence(NativeFence fence) override { Fence::Destroy(gpu_, fence); }

  Result<void> RecordFence(NativeFence fence, NativeStream stream) override {
    const Api& api = gpu_.api;
    USMM_ASSIGN(const Event event, Fence::EventToRecord(gpu_, fence));
    return gpu_.OnStream(stream,
                         [&] { return Ask(api, api.event_record, event, gpu_.ToStream(stream)); });
  }

  Result<bool> QueryFence(NativeFence fence) override {
    const Api& api = gpu_.api;
    const Event event = Fence::EventOf(fence);
    if (event == nullptr || gpu_.context.WasReset()) return true;
    const Reply<Api> reply = gpu_.AskInContext(OwnDefault(), [&] {
      const RelaxedMode relaxed(api);
      return Ask(api, api.event_query, event);
    });
    if (reply.status == Api::kNotReady) return false;
    USMM_TRY(ToResult(api, reply));
    return true;
  }

  Result<void> WaitForFence(NativeStream stream, NativeFence fence) override {
    const Event event = Fence::EventOf(fence);
    if (event == nullptr) return gpu_.CheckNotReset();
    return gpu_.CallFor(stream, gpu_.api.stream_wait, gpu_.ToStream(stream), event, 0u);
  }

  NativeStream own_default() const override { return OwnDefault(); }

 private:
  using Event = typename Api::Event;
  using Fence = GpuFence<Api>;
  using Work = std::function<void()>;

  static constexpr unsigned long long kUnknownId = ~0ull;

  static void RunOnce(typename Api::Stream /*stream*/, typename Api::Status status, void* data) {
    const std::unique_ptr<Work> work(static_cast<Work*>(data));
    if (status == Api::kSuccess) (*work)();
  }

  static void RunAgain(void* data) { (*static_cast<Work*>(data))(); }

  // The work runs at each launch, so the graph has to own it.
  Result<void> EnqueueInGraph(NativeStream stream, Work work) {
    if (!gpu_.api.launch_host_function) {
      return Error(ErrorCode::kUnsupported, "this driver cannot capture host work into a graph");
    }
    USMM_ASSIGN(const std::optional<std::uint64_t> capture, captures_.CaptureId(stream));
    if (!capture) {
      return Error(ErrorCode::kInvalidArgument,
                   "the stream takes no work: it would join a capture, or its own is invalid");
    }
    const auto shared = std::make_shared<Work>(std::move(work));
    const Result<void> owned = captures_.OnGraphReleased(stream, [shared] {});
    if (owned.code() == ErrorCode::kUnsupported) {
      KeepForGood(shared);
    } else {
      USMM_TRY(owned);
    }
    return gpu_.CallFor(stream, gpu_.api.launch_host_function, gpu_.ToStream(stream), &RunAgain,
                        shared.get());
  }

  // For a graph whose end the driver cannot report. The list lets a leak checker see the work.
  static void KeepForGood(std::shared_ptr<Work> work) {
    struct Kept {
      std::shared_ptr<Work> work;
      Kept* next;
    };
    static constinit std::atomic<Kept*> list = nullptr;
    auto* kept = new Kept{std::move(work), nullptr};
    kept->next = list.exchange(kept);
  }

  Gpu<Api>& gpu_;
  GpuCaptures<Api>& captures_;
  std::atomic<unsigned long long> default_id_ = kUnknownId;
};

}  // namespace usmm::internal

#endif  // USMM_BACKENDS_COMMON_STREAMS_H_
