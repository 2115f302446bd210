// Graph capture on CUDA and HIP.
#ifndef USMM_BACKENDS_COMMON_CAPTURES_H_
#define USMM_BACKENDS_COMMON_CAPTURES_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <utility>

#include "backends/common/gpu.h"
#include "backends/common/graph_callback.h"

namespace usmm::internal {

template <typename Api>
class GpuCaptures final : public Captures {
 public:
  explicit GpuCaptures(Gpu<Api>& gpu) : gpu_(gpu) {}

  bool supported() const { return static_cast<bool>(gpu_.api.is_capturing); }

  // For the backend's own use, on drivers without capture too.
  bool Interferes(NativeStream stream) { return supported() && MayBeCapturing(stream); }

  // As MayBeCapturing, where a reset has been ruled out and the context exists.
  bool AskIfCapturing(NativeStream stream) {
    typename Api::CaptureStatus capture = Api::kNotCapturing;
    const Reply<Api> asked = gpu_.AskOnStream(stream, [&] {
      return Ask(gpu_.api, gpu_.api.is_capturing, gpu_.ToStream(stream), &capture);
    });
    return !asked || capture != Api::kNotCapturing;
  }

  bool MayBeCapturing(NativeStream stream) override {
    if (gpu_.context.WasReset()) return false;
    if (RoleOf(stream) != StreamIdentity::Role::kOrdinary && gpu_.context.IsAbsent()) return false;
    return AskIfCapturing(stream);
  }

  // The usual case is one driver call, and is kept apart so that it needs next to no stack frame.
  bool MayBeDiverted(NativeStream stream) override {
    if (Api::kStreamsCarryContext && !Api::kHitChecksReset &&
        RoleOf(stream) == StreamIdentity::Role::kOrdinary && !gpu_.context.saw_reset()) [[likely]] {
      typename Api::CaptureStatus capture = Api::kNotCapturing;
      const auto handle = static_cast<typename Api::Stream>(stream);
      if (Invoke(gpu_.api, gpu_.api.is_capturing, handle, &capture) == Api::kSuccess) [[likely]] {
        return capture != Api::kNotCapturing;
      }
    }
    return AskIfDiverted(stream);
  }

  bool waits_break_all_captures() const override { return Api::kWaitsBreakAllCaptures; }

  Result<std::optional<std::uint64_t>> CaptureId(NativeStream stream) override {
    USMM_ASSIGN(const Capture capture, Describe(stream));
    return capture.id;
  }

  Result<void> OnGraphReleased(NativeStream stream, std::function<void()> released) override {
    const Api& api = gpu_.api;
    if (!api.capture_graph || !api.user_object_create || !api.user_object_release ||
        !api.graph_retain) {
      return Error(ErrorCode::kUnsupported, "this driver cannot tell when a graph is destroyed");
    }
    USMM_ASSIGN(const Capture capture, Describe(stream));
    if (!capture.id) return Error(ErrorCode::kInvalidArgument, "the stream is not capturing");

    return gpu_.Inside([&]() -> Result<void> {
      GraphCallback callback(std::move(released));
      typename Api::UserObject object = nullptr;
      USMM_TRY(Check(api, api.user_object_create, &object, callback.argument(),
                     callback.destructor(), 1u, kNoDestructorSync));
      callback.HandOver();
      const Reply<Api> moved = Ask(api, api.graph_retain, capture.graph, object, 1u, kMoveToGraph);
      // The graph lives on, so the object must die in silence.
      if (!moved && callback.Cancel()) (void)Invoke(api, api.user_object_release, object, 1u);
      return ToResult(api, moved);
    });
  }

 private:
  // The only flags that the two calls have, with the same values in CUDA and HIP.
  static constexpr unsigned kNoDestructorSync = 1;
  static constexpr unsigned kMoveToGraph = 1;

  struct Capture {
    std::optional<std::uint64_t> id;
    typename Api::Graph graph = nullptr;
  };

  [[gnu::noinline]] bool AskIfDiverted(NativeStream stream) {
    auto& context = gpu_.context;
    const StreamIdentity::Role role = RoleOf(stream);
    if (role == StreamIdentity::Role::kOrdinary) {
      const bool reset = Api::kHitChecksReset ? context.WasReset() : context.saw_reset();
      return reset || AskIfCapturing(stream);
    }
    if (context.MayDivert(stream)) return true;
    // The legacy stream is never captured. While a blocking stream is, work on it fails, but goes
    // nowhere else.
    return role == StreamIdentity::Role::kPerThread && !context.IsAbsent() &&
           AskIfCapturing(stream);
  }

  Result<Capture> Describe(NativeStream stream) {
    const Api& api = gpu_.api;
    if (!api.capture_graph && !api.capture_id) {
      USMM_TRY(gpu_.CheckNotReset());
      if (!MayBeCapturing(stream)) return Capture{};
      return Error(ErrorCode::kUnsupported, "this driver cannot tell captures apart");
    }
    return gpu_.InsideFor(stream, [&]() -> Result<Capture> {
      const auto handle = gpu_.ToStream(stream);
      typename Api::CaptureStatus state = Api::kNotCapturing;
      typename Api::CaptureNumber id = 0;
      Capture capture;
      const auto status = api.capture_graph ? Invoke(api, api.capture_graph, handle, &state, &id,
                                                     &capture.graph, nullptr, nullptr)
                                            : Invoke(api, api.capture_id, handle, &state, &id);
      // The default stream gives this while another stream captures.
      if (status == Api::kCaptureImplicit) return Capture{};
      if (status != Api::kSuccess) return Failure(api, api.capture_id.name, status);
      // The driver gives no number for a capture that has been invalidated.
      if (state == Api::kCapturing) capture.id = id;
      return capture;
    });
  }

  Gpu<Api>& gpu_;
};

}  // namespace usmm::internal

#endif  // USMM_BACKENDS_COMMON_CAPTURES_H_
