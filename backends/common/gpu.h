// The way from a backend into its driver: in the right context, in a capture mode that breaks
// nothing, and with errors translated.
//
// CUDA and HIP have nearly the same calls, so this folder implements each interface once, as a
// template over an `Api`. That is a vendor's table of types, constants and functions, under names
// that both share: see cuda/api.h and hip/api.h.
#ifndef USMM_BACKENDS_COMMON_GPU_H_
#define USMM_BACKENDS_COMMON_GPU_H_

#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "backends/common/library.h"
#include "lib/base/try.h"
#include "usmm/backend.h"

namespace usmm::internal {

// Both vendors give the handles 0 and 1 to the legacy stream, and 2 to each thread's own. No driver
// uses 3, so here it is Streams::own_default.
inline constexpr std::uintptr_t kPerThreadHandle = 2;
inline constexpr std::uintptr_t kOwnDefaultHandle = 3;

inline NativeStream OwnDefault() { return std::bit_cast<NativeStream>(kOwnDefaultHandle); }

inline StreamIdentity::Role RoleOf(NativeStream stream) {
  using enum StreamIdentity::Role;
  const auto handle = std::bit_cast<std::uintptr_t>(stream);
  if (handle > kOwnDefaultHandle) return kOrdinary;
  return handle == kPerThreadHandle ? kPerThread : kDefault;
}

// Whether the stream that the handle means depends on the context that is current.
inline bool FollowsContext(NativeStream stream) {
  return std::bit_cast<std::uintptr_t>(stream) < kOwnDefaultHandle;
}

// The things that a reset may or may not destroy, depending on the vendor.
enum class Resource : std::uint8_t {
  kStream,
  kEvent,
  kDeviceMemory,
  kHostMemory,  // Pinned, managed or registered.
  kAddresses,
  kPage,
  kPool,  // With its blocks.
};

// What a driver call returned. Unlike an Error, it needs no memory.
template <typename Api>
struct Reply {
  explicit operator bool() const { return status == Api::kSuccess; }

  typename Api::Status status = Api::kSuccess;
  const char* call = "";
};

template <typename Api>
[[gnu::cold]] Error Failure(const Api& api, const char* call, typename Api::Status status) {
  return DriverError(status == Api::kOutOfMemory ? ErrorCode::kOutOfMemory : ErrorCode::kDriver,
                     call, static_cast<int>(status), api.ErrorName(status));
}

template <typename Api>
Result<void> ToResult(const Api& api, Reply<Api> reply) {
  if (reply) return {};
  return Failure(api, reply.call, reply.status);
}

template <typename Api>
[[gnu::cold]] Error DeviceWasReset(int ordinal) {
  return {ErrorCode::kDriverGone, std::string(Api::kName) + ":" + std::to_string(ordinal) +
                                      " was reset by the program; open the device again"};
}

template <typename Api>
Error MemoryOfAnotherDevice(int owner) {
  return {ErrorCode::kWrongDevice, std::string("the address is device memory of ") + Api::kName +
                                       ":" + std::to_string(owner)};
}

// Calls `function` in whatever context is current, and returns the driver's status.
template <typename Api, typename Signature, typename... Args>
typename Api::Status Invoke(const Api& api, const Function<Signature>& function, Args... args) {
  // Our failure must not show in the application's next check, nor may one of its own vanish.
  const bool had_error = api.HasLastError();
  const typename Api::Status status = function.call(args...);
  if (status != Api::kSuccess && !had_error) api.ForgetLastError();
  return status;
}

// As Invoke, with the name of the call.
template <typename Api, typename Signature, typename... Args>
Reply<Api> Ask(const Api& api, const Function<Signature>& function, Args... args) {
  return {Invoke(api, function, args...), function.name};
}

// As Invoke, with the status translated.
template <typename Api, typename Signature, typename... Args>
Result<void> Check(const Api& api, const Function<Signature>& function, Args... args) {
  return ToResult(api, Ask(api, function, args...));
}

// The value of a device's attribute. 0 if the driver has never heard of it.
template <typename Api, typename Attribute>
Result<std::size_t> QueryAttribute(const Api& api, Attribute attribute, int ordinal) {
  int value = 0;
  const auto status = Invoke(api, api.device_attribute, &value, attribute, ordinal);
  if (status == Api::kSuccess) return static_cast<std::size_t>(value);
  if (status == Api::kInvalidValue) return std::size_t{0};
  return Failure(api, api.device_attribute.name, status);
}

// While any thread holds a global capture, calls such as allocation and event queries fail and
// invalidate it, unless the calling thread is in relaxed mode.
template <typename Api>
class RelaxedMode {
 public:
  explicit RelaxedMode(const Api& api)
      : api_(api), entered_(api.exchange_capture_mode && Exchange()) {}
  RelaxedMode(const RelaxedMode&) = delete;
  RelaxedMode& operator=(const RelaxedMode&) = delete;
  ~RelaxedMode() {
    if (entered_) Exchange();
  }

 private:
  bool Exchange() { return Invoke(api_, api_.exchange_capture_mode, &mode_) == Api::kSuccess; }

  const Api& api_;
  typename Api::CaptureMode mode_ = Api::kRelaxed;
  const bool entered_;
};

// One device of one driver. Thread-safe.
template <typename Api>
class Gpu {
 public:
  using Status = typename Api::Status;

  // A null `native` context means the device's primary one.
  Gpu(Api table, int device, NativeContext native)
      : api(std::move(table)), ordinal(device), context(api, device, native) {}

  // HIP learnt handle 1 late, and 0 means the same to every function that is bound.
  static typename Api::Stream ToStream(NativeStream stream) {
    if (RoleOf(stream) == StreamIdentity::Role::kDefault) return nullptr;
    return static_cast<typename Api::Stream>(stream);
  }

  // Device addresses are integers in some calls and pointers in others.
  static typename Api::Pointer ToPointer(const void* address) {
    return std::bit_cast<typename Api::Pointer>(address);
  }

  Result<void> CheckNotReset() {
    if (context.WasReset()) return DeviceWasReset<Api>(ordinal);
    return {};
  }

  // Runs `body`, which returns a Result, in the device's context and in relaxed mode.
  template <typename Body>
  auto Inside(Body body) {
    return InsideFor(OwnDefault(), body);
  }

  // As Inside, for a body that names `stream`. If that is the default stream of a green context,
  // the green context stays current.
  template <typename Body>
  auto InsideFor(NativeStream stream, Body body) -> decltype(body()) {
    USMM_TRY(CheckNotReset());
    typename Api::Context::Previous previous{};
    USMM_TRY(ToResult(api, context.Enter(stream, previous)));
    const absl::Cleanup leave = [&] { context.Leave(previous); };
    const RelaxedMode relaxed(api);
    USMM_TRY(ToResult(api, context.WatchForReset()));
    return body();
  }

  template <typename Signature, typename... Args>
  Result<void> Call(const Function<Signature>& function, Args... args) {
    return CallFor(OwnDefault(), function, args...);
  }

  template <typename Signature, typename... Args>
  Result<void> CallFor(NativeStream stream, const Function<Signature>& function, Args... args) {
    return InsideFor(stream, [&] { return Check(api, function, args...); });
  }

  // For hot paths. An ordinary stream carries its own context, so `body`, which returns a Reply,
  // first runs in whichever is current. It is not put in relaxed mode. Allocates nothing, and
  // leaves it to the caller to rule out a reset.
  template <typename Body>
  Reply<Api> AskOnStream(NativeStream stream, Body body) {
    if (Api::kStreamsCarryContext && RoleOf(stream) == StreamIdentity::Role::kOrdinary) {
      const Reply<Api> reply = body();
      if (reply.status != Api::kInvalidContext) return reply;
    }
    return AskInContext(stream, body);
  }

  // As AskOnStream, with a reset and the reply translated.
  template <typename Body>
  Result<void> OnStream(NativeStream stream, Body body) {
    USMM_TRY(CheckNotReset());
    return ToResult(api, AskOnStream(stream, body));
  }

  // Makes a call that gives something back, and allocates nothing. After a reset it succeeds, and
  // reaches the driver only for what has survived.
  template <typename Signature, typename... Args>
  Reply<Api> GiveBack(Resource resource, const Function<Signature>& function, Args... args) {
    const auto call = [&] {
      const RelaxedMode relaxed(api);
      return Ask(api, function, args...);
    };
    if (!context.WasReset()) return AskInContext(OwnDefault(), call);
    if (context.SurvivesReset(resource)) context.RunAfterReset(call);
    return {};
  }

  // Runs `body`, which returns a Reply, in the context where `stream` has its meaning.
  template <typename Body>
  [[gnu::noinline]] Reply<Api> AskInContext(NativeStream stream, Body body) {
    typename Api::Context::Previous previous{};
    if (const Reply<Api> entered = context.Enter(stream, previous); !entered) return entered;
    const absl::Cleanup leave = [&] { context.Leave(previous); };
    return body();
  }

  const Api api;
  const int ordinal;
  typename Api::Context context;
};

// What every backend of one vendor has, so that each can reach another's device.
template <typename Api>
class GpuOwner {
 public:
  // kUnsupported if `backend` is not of this vendor.
  static Result<Gpu<Api>*> GpuOf(Backend& backend) {
    if (auto* owner = dynamic_cast<GpuOwner*>(&backend)) return &owner->gpu_;
    return Error(ErrorCode::kUnsupported, "peer access needs two devices of the same backend");
  }

 protected:
  GpuOwner(Api api, int ordinal, NativeContext context) : gpu_(std::move(api), ordinal, context) {}

  Gpu<Api> gpu_;
};

// Grants or revokes one device's access, for pages and pools alike.
template <typename Api>
typename Api::Access AccessFor(int ordinal, bool allowed) {
  typename Api::Access access{};
  access.location.type = Api::kDeviceLocation;
  access.location.id = ordinal;
  access.flags = allowed ? Api::kReadWrite : Api::kNoAccess;
  return access;
}

}  // namespace usmm::internal

#endif  // USMM_BACKENDS_COMMON_GPU_H_
