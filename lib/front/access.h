#ifndef USMM_LIB_FRONT_ACCESS_H_
#define USMM_LIB_FRONT_ACCESS_H_

#include <cstdint>
#include <memory>
#include <utility>

#include "lib/base/range.h"
#include "lib/streams/device_streams.h"
#include "usmm/device.h"

namespace usmm::internal {

// Goes between the public handles and what lies behind them.
struct Access {
  static Device Wrap(std::shared_ptr<OpenDevice> open) { return Device(std::move(open)); }
  static Pool Wrap(std::shared_ptr<PoolState> handle) { return Pool(std::move(handle)); }
  static Stream Wrap(std::shared_ptr<StreamState> handle) { return Stream(std::move(handle)); }
  static GraphPool Wrap(std::shared_ptr<GraphPoolState> state) {
    return GraphPool(std::move(state));
  }
  static StreamRef Refer(StreamState& stream, NativeStream bare) { return {&stream, bare}; }

  static OpenDevice& Unwrap(const Device& device) { return *device.open_; }
  static PoolState& Unwrap(const Pool& pool) { return *pool.state_; }
  static StreamState& Unwrap(StreamRef stream) { return *stream.state_; }

  // A borrowed handle 0 takes the default stream's hits, and is told from it by this mark.
  static NativeStream BorrowedDefault() { return ToPointer(UINTPTR_MAX); }

  static bool IsBorrowed(StreamRef stream) { return stream.bare_ != nullptr; }
  static NativeStream HandleOf(StreamRef stream) {
    const bool own = stream.bare_ == nullptr || stream.bare_ == BorrowedDefault();
    return own ? stream.state_->native : stream.bare_;
  }
  static Result<ResolvedStream> Resolve(StreamRef stream) {
    return stream.state_->device.Resolve(*stream.state_, HandleOf(stream), IsBorrowed(stream));
  }
};

}  // namespace usmm::internal

#endif  // USMM_LIB_FRONT_ACCESS_H_
