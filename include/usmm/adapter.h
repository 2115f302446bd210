// What the allocator adapters share: their exception, and the devices that they default to.
#ifndef USMM_ADAPTER_H_
#define USMM_ADAPTER_H_

#include <cstddef>
#include <memory>
#include <new>
#include <optional>
#include <utility>

#include "usmm/device.h"
#include "usmm/export.h"
#include "usmm/memory.h"
#include "usmm/pool.h"
#include "usmm/result.h"
#include "usmm/stream.h"

namespace usmm {

// What an adapter throws for any refused request, since containers expect std::bad_alloc.
class USMM_API BadAlloc : public std::bad_alloc {
 public:
  explicit BadAlloc(const Error& error) : error_(std::make_shared<const Error>(error)) {}

  const char* what() const noexcept override { return error_->message.c_str(); }
  const Error& error() const { return *error_; }

 private:
  std::shared_ptr<const Error> error_;
};

// Device::Open() and Device::Open("cuda:N"), kept open until the process ends so that their pools
// keep their memory between one container and the next. After a reset they open the device again,
// with the caps that its default pools had. They throw Exception if there is none.
USMM_API const Device& DefaultDevice();
USMM_API const Device& CudaDevice(int ordinal);

namespace internal {

USMM_API bool WasReset(const Device& device);
// Gives each default pool of `to` the cap of the same pool of `from`, if it has one.
USMM_API void CopyCaps(const Device& from, const Device& to);

// As the one in usmm/memory.h, for a stream that may be a bare handle.
USMM_API Result<void> FreeInDestructor(void* block, const Pool& pool, StreamRef stream);

[[noreturn]] USMM_API void ThrowBadAlloc(const Error& error);

// Returns `pool`, or throws Exception unless it is of that kind.
USMM_API Pool RequireKind(const Pool& pool, Kind kind);
USMM_API Pool RequireHostReachable(const Pool& pool);

inline void* BlockOrThrow(const Result<void*>& block) {
  if (!block) ThrowBadAlloc(block.error());
  return *block;
}

// A pool, and the stream that orders its blocks if there is one.
class Source {
 public:
  explicit Source(const Pool& pool, std::optional<Stream> stream = std::nullopt)
      : pool_(pool), stream_(std::move(stream)) {}

  // No elements give null.
  void* Allocate(std::size_t count, std::size_t size, std::size_t alignment) const {
    if (count == 0) return nullptr;
    return BlockOrThrow(stream_ ? pool_.AllocateArrayAsync(count, size, *stream_, alignment)
                                : pool_.AllocateArray(count, size, alignment));
  }

  // Containers free in destructors, so a refusal cannot be thrown. It leaves the pool intact.
  void Free(void* block) const noexcept {
    static_cast<void>(FreeInDestructor(block, SerialOf(pool_), stream_ ? &*stream_ : nullptr));
  }

  const Pool& pool() const { return pool_; }

  // The stream counts, because a free on another one would not wait for the same work.
  friend bool operator==(const Source& a, const Source& b) {
    return a.pool_ == b.pool_ && a.stream_ == b.stream_;
  }

 private:
  Pool pool_;
  std::optional<Stream> stream_;
};

}  // namespace internal
}  // namespace usmm

#endif  // USMM_ADAPTER_H_
