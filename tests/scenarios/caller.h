// The forms in which a program can call usmm, behind one interface.
#ifndef USMM_TESTS_SCENARIOS_CALLER_H_
#define USMM_TESTS_SCENARIOS_CALLER_H_

#include <cstddef>
#include <optional>
#include <ostream>

#include "tests/scenarios/scenario.h"

namespace usmm::scenarios {

enum class Form { kStream, kBareHandle, kPlain };

inline std::ostream& operator<<(std::ostream& out, Form form) {
  if (form == Form::kPlain) return out << "plain calls";
  return out << (form == Form::kStream ? "a Stream" : "a bare handle");
}

// Owns a stream, and allocates and frees in one form.
class Caller {
 public:
  Caller(const Device& device, Form form) : device_(device), form_(form) {
    if (form == Form::kStream) stream_ = *device.CreateStream();
    native_ = stream_ ? stream_->native() : sim::CreateStream();
  }
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;
  ~Caller() {
    if (!stream_) sim::DestroyStream(native_);
  }

  NativeStream native() const { return native_; }
  StreamRef ref() const { return stream_ ? StreamRef(*stream_) : device_.Borrow(native_); }

  Result<void*> Allocate(const Pool& pool, std::size_t bytes) const {
    return form_ == Form::kPlain ? pool.Allocate(bytes) : pool.AllocateAsync(bytes, ref());
  }
  void Free(void* block) const {
    (form_ == Form::kPlain ? usmm::Free(block) : FreeAsync(block, ref())).value();
  }
  // Only a Stream's wait goes through usmm.
  void Synchronize() const { stream_ ? stream_->Synchronize().value() : sim::Synchronize(native_); }

 private:
  Device device_;
  Form form_;
  std::optional<Stream> stream_;
  NativeStream native_;
};

}  // namespace usmm::scenarios

#endif  // USMM_TESTS_SCENARIOS_CALLER_H_
