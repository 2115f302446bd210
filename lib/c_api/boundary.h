// What every C entry point does at the border: check arguments, stop exceptions, keep the error.
#ifndef USMM_LIB_C_API_BOUNDARY_H_
#define USMM_LIB_C_API_BOUNDARY_H_

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <new>
#include <type_traits>
#include <utility>

#include "usmm/usmm.h"
#include "usmm/usmm_c.h"

namespace usmm::c_api {

// A C handle: one copy of a C++ handle, and a count of the caller's references to it.
template <typename T>
struct Handle {
  explicit Handle(const T& object) : value(object) {}

  const T value;
  std::atomic<std::size_t> references = 1;
};

}  // namespace usmm::c_api

struct usmm_device : usmm::c_api::Handle<usmm::Device> {
  using Handle::Handle;
};
struct usmm_stream : usmm::c_api::Handle<usmm::Stream> {
  using Handle::Handle;
};
struct usmm_graph_pool : usmm::c_api::Handle<usmm::GraphPool> {
  using Handle::Handle;
};
struct usmm_pool : usmm::c_api::Handle<usmm::Pool> {
  using Handle::Handle;
};

namespace usmm::c_api {

template <typename H>
void Retain(H* handle) {
  if (handle != nullptr) handle->references.fetch_add(1, std::memory_order_relaxed);
}

template <typename H>
void Release(H* handle) {
  if (handle != nullptr && handle->references.fetch_sub(1, std::memory_order_acq_rel) == 1) {
    delete handle;
  }
}

// Its strings point into `error`.
usmm_error_t ToC(const Error& error);

// Each of these sets this thread's last error and returns its code.
[[gnu::cold]] usmm_result_t Fail(const Error& error) noexcept;
[[gnu::cold]] usmm_result_t FailArgument(usmm_result_t code, const char* function, const char* name,
                                         const char* problem) noexcept;
[[gnu::cold]] usmm_result_t FailWithCurrentException() noexcept;

// Runs `call`, which returns a Result, and hands its value to `deliver`.
template <typename Call, typename Deliver = std::identity>
usmm_result_t Run(const Call& call, const Deliver& deliver = {}) noexcept {
  try {
    const auto result = call();
    if (!result) [[unlikely]] {
      return Fail(result.error());
    }
    if constexpr (!std::is_void_v<decltype(result.value())>) deliver(*result);
    return USMM_SUCCESS;
  } catch (...) {
    return FailWithCurrentException();
  }
}

// The same for a call that returns nothing.
template <typename Call>
usmm_result_t RunVoid(const Call& call) noexcept {
  return Run([&] { return call(), Result<void>(); });
}

// The same for a call whose value becomes a new handle. The handle's memory comes first, so that
// nothing can fail once the call has done its work.
template <typename Call, typename H>
usmm_result_t RunIntoHandle(const Call& call, H** out) noexcept {
  std::unique_ptr<void, void (*)(void*)> memory(nullptr, ::operator delete);
  return Run(
      [&] {
        memory.reset(::operator new(sizeof(H)));
        return call();
      },
      [&](const auto& value) { *out = new (memory.release()) H(value); });
}

// Delivers a value as it is.
template <typename T>
auto Into(T* out) {
  return [out](const T& value) { *out = value; };
}

template <typename H>
inline constexpr usmm_result_t kNullCode = USMM_ERROR_NULL_POINTER;
template <typename H>
  requires requires(H handle) { handle.references; }
inline constexpr usmm_result_t kNullCode<H*> = USMM_ERROR_NULL_HANDLE;

}  // namespace usmm::c_api

#define USMM_REQUIRE(condition, code, argument, problem)                    \
  do {                                                                      \
    if (!(condition)) [[unlikely]] {                                        \
      return usmm::c_api::FailArgument(code, __func__, #argument, problem); \
    }                                                                       \
  } while (false)

#define USMM_NOT_NULL(argument)                                                             \
  USMM_REQUIRE((argument) != nullptr, usmm::c_api::kNullCode<decltype(argument)>, argument, \
               "is null")

// Every enumeration counts from 0 to `last`.
#define USMM_IN_ENUM(argument, last)                                                       \
  USMM_REQUIRE((argument) >= 0 && (argument) <= (last), USMM_ERROR_INVALID_ENUM, argument, \
               "is not a value of its enumeration")

#endif  // USMM_LIB_C_API_BOUNDARY_H_
