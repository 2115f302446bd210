// Notices a reset on a driver whose contexts have no ids, by a byte of device memory that the reset
// frees. Its address may come back, but its buffer id does not.
#ifndef USMM_BACKENDS_COMMON_RESET_MARKER_H_
#define USMM_BACKENDS_COMMON_RESET_MARKER_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>

#include "backends/common/gpu.h"

namespace usmm::internal {

// Freeing the byte would wait for the device, so all backends of a device share one, which stays
// until the next reset. Thread-safe, and it allocates no host memory.
template <typename Api>
class ResetMarker {
 public:
  ResetMarker(const Api& api, int ordinal) : api_(api), ordinal_(ordinal) {}

  // In the device's context and in relaxed mode. Only the first success does anything.
  Reply<Api> Place() {
    if (placed() || !api_.pointer_attribute) return {};
    const std::lock_guard lock(mutex_);
    if (placed()) return {};
    Byte unshared;
    const auto index = static_cast<std::size_t>(ordinal_);
    Byte& shared = index < bytes_.size() ? bytes_[index] : unshared;
    if (shared.address == Pointer{} || IsFreed(shared)) {
      Byte fresh;
      Reply<Api> reply = Ask(api_, api_.allocate_device, &fresh.address, std::size_t{1});
      if (!reply) return reply;
      reply = QueryId(fresh.address, fresh.id);
      if (!reply) {
        (void)Invoke(api_, api_.free_device, fresh.address);
        return reply;
      }
      shared = fresh;
    }
    byte_ = shared;
    placed_.store(true, std::memory_order_release);
    return {};
  }

  bool placed() const { return placed_.load(std::memory_order_acquire); }
  bool IsGone() const { return placed() && IsFreed(byte_); }
  // Equal for the backends of a device that were first used between the same two resets.
  std::uint64_t generation() const { return placed() ? byte_.id : 0; }

 private:
  using Pointer = typename Api::Pointer;

  struct Byte {
    Pointer address{};
    std::uint64_t id = 0;  // ROCm writes only 32 bits of it.
  };

  Reply<Api> QueryId(Pointer address, std::uint64_t& id) const {
    return Ask(api_, api_.pointer_attribute, &id, Api::kBufferId, address);
  }

  // Other errors, such as a kernel's fault, say nothing about the byte.
  bool IsFreed(const Byte& byte) const {
    std::uint64_t id = 0;
    const auto status = QueryId(byte.address, id).status;
    if (status == Api::kSuccess) return id != byte.id;
    return status == Api::kInvalidValue || status == Api::kInvalidContext ||
           status == Api::kContextDestroyed;
  }

  static constinit inline std::mutex mutex_;
  static std::array<Byte, 256> bytes_;  // By device, under mutex_.

  const Api& api_;
  const int ordinal_;
  Byte byte_;  // Constant once placed.
  std::atomic<bool> placed_ = false;
};

template <typename Api>
constinit std::array<typename ResetMarker<Api>::Byte, 256> ResetMarker<Api>::bytes_{};

}  // namespace usmm::internal

#endif  // USMM_BACKENDS_COMMON_RESET_MARKER_H_
