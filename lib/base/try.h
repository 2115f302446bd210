// Passes a failed Result up to the caller.
#ifndef USMM_LIB_BASE_TRY_H_
#define USMM_LIB_BASE_TRY_H_

#include <utility>

#include "usmm/result.h"

namespace usmm::internal {

// An error with no message but the name of its code. It allocates nothing.
Result<void> TerseFailure(ErrorCode code);

}  // namespace usmm::internal

// USMM_TRY(stream.Synchronize());
#define USMM_TRY(expression)                                               \
  do {                                                                     \
    if (const auto& usmm_tried = (expression); !usmm_tried) [[unlikely]] { \
      return usmm_tried.error();                                           \
    }                                                                      \
  } while (false)

// USMM_ASSIGN(void* block, pool.Allocate(bytes));
#define USMM_ASSIGN(target, expression) \
  USMM_ASSIGN_VIA(USMM_JOIN(usmm_result_, __LINE__), target, expression)

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are declarations.
#define USMM_ASSIGN_VIA(result, target, expression) \
  auto result = (expression);                       \
  if (!result) [[unlikely]] {                       \
    return result.error();                          \
  }                                                 \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define USMM_JOIN(a, b) USMM_JOIN_EXPANDED(a, b)
#define USMM_JOIN_EXPANDED(a, b) a##b

#endif  // USMM_LIB_BASE_TRY_H_
