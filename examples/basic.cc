// Allocates in stream order on the best device, moves data, and shows what usmm refuses.
#include <cstdlib>
#include <iostream>
#include <vector>

#include "usmm/usmm.h"

// Prints why a call was refused. Returns whether that is the reason expected.
template <typename T>
bool Refused(const usmm::Result<T>& result, usmm::ErrorCode expected) {
  std::cout << result.error().message << '\n';
  return result.code() == expected;
}

// Taking the value of a failed Result throws, which suits a short program.
int main() try {
  const usmm::Device device = usmm::Device::Open().value();
  const usmm::Stream stream = device.CreateStream().value();
  const usmm::Pool& pool = device.pool(usmm::Kind::kDevice);
  std::cout << device.info().id << ": " << device.info().name << ", blocks of up to "
            << usmm::FormatSize(pool.max_alloc_size()) << '\n';

  std::vector<float> host(1000);
  const std::size_t bytes = host.size() * sizeof(float);
  const float value = 2.5F;
  void* block = pool.AllocateAsync(bytes, stream).value();
  usmm::Fill(block, bytes, &value, sizeof value, stream).value();
  usmm::Copy(host.data(), block, bytes, stream).value();
  bool right = Refused(usmm::Fill(block, 2 * bytes, &value, sizeof value, stream),
                       usmm::ErrorCode::kOutOfBounds);
  usmm::FreeAsync(block, stream).value();  // No need to wait for the copy first.
  stream.Synchronize().value();

  right &= host == std::vector<float>(host.size(), value);
  right &= Refused(usmm::FreeAsync(block, stream), usmm::ErrorCode::kAlreadyFreed);
  right &= Refused(pool.Allocate(pool.max_alloc_size() + 1), usmm::ErrorCode::kInvalidSize);
  return right ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const usmm::Exception& exception) {
  std::cerr << exception.what() << '\n';
  return EXIT_FAILURE;
}
