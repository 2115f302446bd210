// Checks on usmm's own code: which lock guards what, and invariants. Neither costs a release build
// anything, and no mistake of a caller's can trip them.
#ifndef USMM_LIB_BASE_CHECKS_H_
#define USMM_LIB_BASE_CHECKS_H_

#include <cassert>

#include "absl/base/thread_annotations.h"

// Clang's thread safety analysis reads these, and .ci/lint runs it.
#define USMM_LOCKABLE ABSL_LOCKABLE
#define USMM_SCOPED_LOCK ABSL_SCOPED_LOCKABLE
#define USMM_GUARDED_BY ABSL_GUARDED_BY
#define USMM_REQUIRES ABSL_EXCLUSIVE_LOCKS_REQUIRED
#define USMM_ACQUIRE ABSL_EXCLUSIVE_LOCK_FUNCTION
#define USMM_TRY_ACQUIRE ABSL_EXCLUSIVE_TRYLOCK_FUNCTION
#define USMM_RELEASE ABSL_UNLOCK_FUNCTION
#define USMM_ASSERT_HELD ABSL_ASSERT_EXCLUSIVE_LOCK
#define USMM_UNCHECKED_LOCKING ABSL_NO_THREAD_SAFETY_ANALYSIS

// On in debug builds, and so under the sanitizers in CI.
#define USMM_INVARIANT assert

#endif  // USMM_LIB_BASE_CHECKS_H_
