// Puts usmm in front of a device of your own. conformance.cc tests that device.
#include <cstdlib>
#include <iostream>
#include <string>

#include "heap_backend.h"
#include "usmm/usmm.h"

int main() {
  const usmm::Device device = usmm::Device::FromBackend(NewHeapBackend()).value();
  const usmm::Stream stream = device.CreateStream().value();
  const usmm::Pool& pool = device.pool(usmm::Kind::kDevice);

  std::string text(12, ' ');
  const auto buffer = usmm::Buffer<char>::Create(pool, text.size(), stream).value();
  usmm::Fill(buffer.data(), buffer.size(), "abc", 3, stream).value();
  usmm::Copy(text.data(), buffer.data(), buffer.size(), stream).value();
  stream.Synchronize().value();

  const usmm::Result<void*> too_large = pool.Allocate(pool.max_alloc_size() + 1);
  std::cout << device.info().name << ": " << text << '\n' << too_large.error().message << '\n';
  const bool right = text == "abcabcabcabc" && too_large.code() == usmm::ErrorCode::kInvalidSize;
  return right ? EXIT_SUCCESS : EXIT_FAILURE;
}
