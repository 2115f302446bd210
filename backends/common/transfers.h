// Copies, fills and hints on CUDA and HIP.
#ifndef USMM_BACKENDS_COMMON_TRANSFERS_H_
#define USMM_BACKENDS_COMMON_TRANSFERS_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "backends/common/captures.h"
#include "backends/common/gpu.h"

namespace usmm::internal {

struct TransferLimits {
  std::size_t max_pitch = 0;  // Of the driver's two-dimensional calls.
  bool takes_hints = false;   // Whether shared memory can be prefetched and advised.
};

template <typename Api>
class GpuTransfers final : public Transfers {
 public:
  GpuTransfers(Gpu<Api>& gpu, GpuCaptures<Api>& captures, TransferLimits limits)
      : gpu_(gpu), captures_(captures), limits_(limits) {}

  Result<void> Copy(NativeStream stream, void* to, std::size_t to_pitch, const void* from,
                    std::size_t from_pitch, Extent2D extent) override {
    return gpu_.InsideFor(stream, [&] {
      return CopyRows(gpu_.ToStream(stream), static_cast<char*>(to), to_pitch,
                      static_cast<const char*>(from), from_pitch, extent);
    });
  }

  Result<void> Set(NativeStream stream, void* to, std::size_t pitch, std::uint32_t value,
                   std::size_t value_size, Extent2D extent) override {
    return gpu_.InsideFor(stream, [&] {
      return SetRows(gpu_.ToStream(stream), static_cast<char*>(to), pitch, value, value_size,
                     extent);
    });
  }

  Result<void> Prefetch(NativeStream stream, const void* address, std::size_t bytes,
                        Location to) override {
    // A graph has no prefetch node, and a hint is not worth a broken capture.
    if (!limits_.takes_hints || !gpu_.api.prefetch || captures_.Interferes(stream)) return {};
    return gpu_.CallFor(stream, gpu_.api.prefetch, gpu_.ToPointer(address), bytes,
                        to == Location::kHost ? Api::kHostOrdinal : gpu_.ordinal,
                        gpu_.ToStream(stream));
  }

  Result<void> Advise(const void* address, std::size_t bytes, Advice advice) override {
    const auto native = Api::Translate(advice);
    if (!limits_.takes_hints || !gpu_.api.advise || !native) return {};
    const bool about_host = advice == Advice::kSetPreferredHost ||
                            advice == Advice::kSetAccessedByHost ||
                            advice == Advice::kClearAccessedByHost;
    return gpu_.Call(gpu_.api.advise, gpu_.ToPointer(address), bytes, *native,
                     about_host ? Api::kHostOrdinal : gpu_.ordinal);
  }

 private:
  using Stream = typename Api::Stream;

  Result<void> CopyRows(Stream stream, char* to, std::size_t to_pitch, const char* from,
                        std::size_t from_pitch, Extent2D extent) {
    const Api& api = gpu_.api;
    if (extent.height == 1 || (to_pitch == extent.width && from_pitch == extent.width)) {
      return api.Copy(stream, to, from, extent.width * extent.height);
    }
    if (std::max(to_pitch, from_pitch) <= limits_.max_pitch) {
      Result<void> copied = api.Copy2D(stream, to, to_pitch, from, from_pitch, extent);
      // Within a device, the driver may refuse any pitch that it did not choose itself.
      if (copied.error().driver_code != Api::kInvalidValue) return copied;
    }
    for (std::size_t row = 0; row < extent.height; ++row) {
      USMM_TRY(api.Copy(stream, to + row * to_pitch, from + row * from_pitch, extent.width));
    }
    return {};
  }

  Result<void> SetRows(Stream stream, char* to, std::size_t pitch, std::uint32_t value,
                       std::size_t value_size, Extent2D extent) {
    if (extent.height == 1 || pitch == extent.width) {
      return SetRow(stream, to, value, value_size, extent.width * extent.height);
    }
    if (pitch > limits_.max_pitch) {
      for (std::size_t row = 0; row < extent.height; ++row) {
        USMM_TRY(SetRow(stream, to + row * pitch, value, value_size, extent.width));
      }
      return {};
    }
    if (value_size <= Api::kWidest2DValue) {
      return gpu_.api.Set2D(stream, to, pitch, value, value_size, extent);
    }
    // Doubling the finished rows takes log(height) calls, where one for each row may be millions.
    USMM_TRY(SetRow(stream, to, value, value_size, extent.width));
    for (std::size_t done = 1; done < extent.height; done *= 2) {
      USMM_TRY(CopyRows(stream, to + done * pitch, pitch, to, pitch,
                        {extent.width, std::min(done, extent.height - done)}));
    }
    return {};
  }

  Result<void> SetRow(Stream stream, void* to, std::uint32_t value, std::size_t value_size,
                      std::size_t bytes) {
    const Api& api = gpu_.api;
    const auto set = [&](const auto& function) {
      return Check(api, function, gpu_.ToPointer(to), value, bytes / value_size, stream);
    };
    if (value_size == 1) return set(api.set_8);
    return value_size == 2 ? set(api.set_16) : set(api.set_32);
  }

  Gpu<Api>& gpu_;
  GpuCaptures<Api>& captures_;
  const TransferLimits limits_;
};

}  // namespace usmm::internal

#endif  // USMM_BACKENDS_COMMON_TRANSFERS_H_
