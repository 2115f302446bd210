#include "backends/cuda/context.h"

#include <array>
#include <cstddef>

#include "absl/strings/str_cat.h"
#include "lib/base/try.h"

namespace usmm::internal::cuda {
namespace {

// Releasing the last reference to a primary context destroys it, with the work still queued on it
// and whatever the program loaded or allocated through the context of a usmm stream. So the first
// reference to each is kept for good, as the CUDA runtime does.
bool KeepForGood(int ordinal) {
  static std::array<std::atomic<bool>, 256> kept;
  const auto index = static_cast<std::size_t>(ordinal);
  return index >= kept.size() || !kept[index].exchange(true);
}

}  // namespace

Context::~Context() {
  if (must_release_) api_.primary_release.call(ordinal_);
}

Result<void> Context::CheckDevice() const {
  USMM_ASSIGN(const int device, DeviceOf(context_.load()));
  if (device == ordinal_) return {};
  return Error(ErrorCode::kWrongDevice,
               absl::StrCat("the context belongs to cuda:", device, ", not cuda:", ordinal_));
}

Result<bool> Context::Owns(CUstream stream) const {
  if (!api_.stream_context) return true;
  CUcontext context = nullptr;
  USMM_TRY(Check(api_, api_.stream_context, stream, &context));
  if (context == context_.load()) return true;
  USMM_ASSIGN(const int device, DeviceOf(context));
  if (device != ordinal_) return false;
  // An event can only be recorded on a stream of its own context.
  return Error(ErrorCode::kWrongDevice,
               "the stream belongs to another context of this device; open the device with it");
}

bool Context::IsPrimaryInactive() const {
  unsigned flags = 0;
  int active = 0;
  return api_.primary_state && Check(api_, api_.primary_state, ordinal_, &flags, &active) &&
         active == 0;
}

Result<CUcontext> Context::Get() {
  if (CUcontext context = context_.load(std::memory_order_acquire)) return context;
  const std::lock_guard lock(retain_mutex_);
  CUcontext context = context_.load();
  if (context == nullptr) {
    const RelaxedMode relaxed(api_);
    USMM_TRY(Check(api_, api_.primary_retain, &context, ordinal_));
    must_release_ = !KeepForGood(ordinal_);
    context_.store(context, std::memory_order_release);
  }
  return context;
}

Result<void> Context::Push(Previous& previous) {
  USMM_ASSIGN(CUcontext context, Get());
  USMM_TRY(Check(api_, api_.context_push, context));
  previous.pushed = true;
  return {};
}

Result<int> Context::DeviceOf(CUcontext context) const {
  USMM_TRY(Check(api_, api_.context_push, context));
  CUdevice device = 0;
  const Result<void> asked = Check(api_, api_.context_device, &device);
  Leave({.pushed = true});
  USMM_TRY(asked);
  return device;
}

}  // namespace usmm::internal::cuda
