// A typed block that frees itself.
//
//   usmm::Result<usmm::Buffer<float>> x = usmm::Buffer<float>::Create(pool, count, stream);
//   MyKernel<<<grid, threads, 0, native_stream>>>(x->data(), x->size());
#ifndef USMM_BUFFER_H_
#define USMM_BUFFER_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <type_traits>
#include <utility>

#include "usmm/memory.h"
#include "usmm/pool.h"
#include "usmm/result.h"
#include "usmm/stream.h"

namespace usmm {

// Move-only. The elements are not initialised. A count of 0 gives an empty buffer.
template <typename T>
class Buffer {
  static_assert(std::is_trivially_copyable_v<T>, "A Buffer runs no constructor or destructor.");

 public:
  // Usable anywhere at once, and freed with Free.
  static Result<Buffer> Create(const Pool& pool, std::size_t count) {
    if (count == 0) return Buffer();
    return Own(pool, pool.AllocateArray(count, sizeof(T), alignof(T)), count, std::nullopt);
  }

  // Usable in the order of `stream`, and freed on it.
  static Result<Buffer> Create(const Pool& pool, std::size_t count, const Stream& stream) {
    if (count == 0) return Buffer();
    return Own(pool, pool.AllocateArrayAsync(count, sizeof(T), stream, alignof(T)), count, stream);
  }

  Buffer() = default;
  Buffer(Buffer&& other) noexcept { swap(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    Buffer(std::move(other)).swap(*this);
    return *this;
  }
  ~Buffer() { static_cast<void>(Reset()); }

  T* data() const { return data_; }
  std::size_t size() const { return size_; }
  std::size_t size_bytes() const { return size_ * sizeof(T); }
  bool empty() const { return size_ == 0; }

  // Frees the block now, and reports what the destructor cannot.
  Result<void> Reset() {
    T* block = Release();
    const std::optional<Stream> stream = std::exchange(stream_, std::nullopt);
    return internal::FreeInDestructor(block, pool_serial_, stream ? &*stream : nullptr);
  }

  // Hands the block to the caller, who has to free it.
  [[nodiscard]] T* Release() {
    size_ = 0;
    return std::exchange(data_, nullptr);
  }

  void swap(Buffer& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(pool_serial_, other.pool_serial_);
    stream_.swap(other.stream_);
  }

 private:
  static Result<Buffer> Own(const Pool& pool, const Result<void*>& block, std::size_t count,
                            const std::optional<Stream>& stream) {
    if (!block) return block.error();
    Buffer buffer;
    buffer.data_ = static_cast<T*>(*block);
    buffer.size_ = count;
    buffer.pool_serial_ = internal::SerialOf(pool);
    buffer.stream_ = stream;
    return buffer;
  }

  T* data_ = nullptr;
  std::size_t size_ = 0;
  std::uint64_t pool_serial_ = 0;
  std::optional<Stream> stream_;
};

}  // namespace usmm

#endif  // USMM_BUFFER_H_
