#ifndef USMM_LIB_BASE_PER_THREAD_H_
#define USMM_LIB_BASE_PER_THREAD_H_

#include <pthread.h>

#include <climits>
#include <memory>
#include <new>

namespace usmm::internal {

// Each thread's own T, deleted when the thread ends.
//
// It replaces a thread_local with a destructor, which has two faults: glibc aborts if it has no
// memory to register the destructor, and the object is gone while the destructors of statics and
// other thread-locals still call usmm.
template <typename T>
class PerThread {
 public:
  // Null if the thread has none.
  static T* Find() { return static_cast<T*>(pthread_getspecific(Key())); }

  static T& FindOrCreate() {
    if (Find() == nullptr) Replace(std::make_unique<T>());
    return *Find();
  }

  // Only an object that is not null can make it throw std::bad_alloc.
  static void Replace(std::unique_ptr<T> object) {
    T* previous = Find();
    if (pthread_setspecific(Key(), object.get()) != 0 && object != nullptr) throw std::bad_alloc();
    object.release();  // NOLINT(bugprone-unused-return-value): the key has it.
    delete previous;
  }

  // For USMM_CREATE_AT_LOAD.
  static pthread_key_t Key() {
    static const pthread_key_t key = [] {
      pthread_key_t created = PTHREAD_KEYS_MAX;  // Invalid, should there be no key left.
      pthread_key_create(&created, [](void* object) { delete static_cast<T*>(object); });
      return created;
    }();
    return key;
  }
};

}  // namespace usmm::internal

#endif  // USMM_LIB_BASE_PER_THREAD_H_
