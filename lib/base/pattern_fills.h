#ifndef USMM_LIB_BASE_PATTERN_FILLS_H_
#define USMM_LIB_BASE_PATTERN_FILLS_H_

#include <cstddef>
#include <span>

#include "usmm/result.h"
#include "usmm/types.h"

namespace usmm::internal {

// A second base for the Transfers of a backend that takes heap memory for each piece of work. A
// fill made of several pieces could fail after the first, so such a backend queues it as one.
class PatternFills {
 public:
  // The pattern runs on from row to row, and is read before the call returns.
  virtual Result<void> Fill(NativeStream stream, void* to, std::size_t pitch, Extent2D extent,
                            std::span<const unsigned char> pattern) = 0;

 protected:
  ~PatternFills() = default;
};

}  // namespace usmm::internal

#endif  // USMM_LIB_BASE_PATTERN_FILLS_H_
