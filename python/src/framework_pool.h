// A device's default pool, as PyTorch and CuPy both need it: its blocks are aligned to 512 bytes
// and open to the other GPUs, and its release threshold works with no synchronisation.
#ifndef USMM_PYTHON_SRC_FRAMEWORK_POOL_H_
#define USMM_PYTHON_SRC_FRAMEWORK_POOL_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "python/src/idle_trimmer.h"
#include "usmm/usmm.h"

namespace usmm::python {

inline const auto kLegacyHandle = reinterpret_cast<NativeStream>(1);
inline const auto kPerThreadHandle = reinterpret_cast<NativeStream>(2);

// Thread-safe, and never destroyed.
class USMM_API FrameworkPool {
 public:
  // Textures need it, and both frameworks' own allocators give it.
  static constexpr std::size_t kAlignment = 512;

  static constexpr std::size_t RoundUp(std::size_t bytes) {
    return (bytes + kAlignment - 1) & ~(kAlignment - 1);
  }

  // The one object for that device.
  static FrameworkPool& Of(const Device& device);

  const Pool& pool() const { return pool_; }
  // For internal::FreeInDestructor, since a tensor or an array may die after a reset of the device.
  std::uint64_t serial() const { return serial_; }

  // Frees a new block that cannot be handed out after all.
  static void PutBack(void* block, StreamRef stream);

  // `bytes` is not 0.
  Result<void*> Allocate(std::size_t bytes, StreamRef stream) {
    if (trims_) [[unlikely]] {
      return AllocateAndTrim(bytes, stream);
    }
    return AllocateAligned(bytes, stream);
  }

  // The same if the stream's own free memory has such a block, or else null. It never waits.
  void* TryAllocate(std::size_t bytes, StreamRef stream) {
    if (trims_) [[unlikely]] {
      if (trimmer_.has_unfinished_trim()) return nullptr;
      trimmer_.NoteRequest(bytes);
    }
    if (bytes > largest_rounded_) return nullptr;
    void* const block = pool_.TryAllocateAsync(RoundUp(bytes), stream);
    if (IsAligned(block)) [[likely]] {
      return block;
    }
    PutBack(block, stream);
    return nullptr;
  }

 private:
  FrameworkPool(const Device& device, FrameworkPool* next);

  Result<void*> AllocateAndTrim(std::size_t bytes, StreamRef stream);

  // Asking for an alignment would leave usmm's fast path. But blocks whose sizes are all multiples
  // of 512 lie on multiples of 512, unless another user of the stream puts one between them.
  Result<void*> AllocateAligned(std::size_t bytes, StreamRef stream) {
    if (bytes > largest_rounded_) [[unlikely]] {
      return pool_.AllocateAsync(bytes, stream, kAlignment);
    }
    Result<void*> block = pool_.AllocateAsync(RoundUp(bytes), stream);
    if (!block || IsAligned(*block)) [[likely]] {
      return block;
    }
    PutBack(*block, stream);
    return pool_.AllocateAsync(RoundUp(bytes), stream, kAlignment);
  }

  static bool IsAligned(void* block) {
    return reinterpret_cast<std::uintptr_t>(block) % kAlignment == 0;
  }

  const Pool pool_;
  const std::uint64_t serial_ = internal::SerialOf(pool_);
  const std::size_t largest_rounded_;  // Larger requests keep their exact size.
  const bool trims_;
  const Device device_;
  const std::vector<Device> peers_;  // Kept open, so that their access lasts.
  FrameworkPool* const next_;
  IdleTrimmer trimmer_;
};

}  // namespace usmm::python

#endif  // USMM_PYTHON_SRC_FRAMEWORK_POOL_H_
