// This program is built with AddressSanitizer, whether or not the library is.

#include <gtest/gtest.h>

#include <future>

#include "usmm/usmm.h"

namespace usmm {
namespace {

void Touch(void* block, std::size_t offset) { static_cast<volatile char*>(block)[offset] = 1; }

class AddressSanitizerDeathTest : public testing::Test {
 protected:
  void SetUp() override { GTEST_FLAG_SET(death_test_style, "threadsafe"); }

  const Device device_ = *Device::Open("cpu");
  const Pool& pool_ = device_.pool(Kind::kDevice);
  const Stream stream_ = *device_.CreateStream();
};

TEST_F(AddressSanitizerDeathTest, ReportsOneBytePastABlock) {
  for (const std::size_t bytes : {100, 128}) {
    const Buffer<char> block = *Buffer<char>::Create(pool_, bytes, stream_);
    const Buffer<char> neighbour = *Buffer<char>::Create(pool_, bytes, stream_);
    Touch(block.data(), bytes - 1);
    EXPECT_DEATH(Touch(block.data(), bytes), "use-after-poison");
  }
}

TEST_F(AddressSanitizerDeathTest, ReportsAFreedBlock) {
  void* plain = *pool_.Allocate(100);
  Free(plain).value();
  EXPECT_DEATH(Touch(plain, 0), "use-after-poison");

  void* ordered = *pool_.AllocateAsync(100, stream_);
  const auto use_in_later_work = [&] {
    stream_.Enqueue([&] { Touch(ordered, 0); }).value();
    FreeAsync(ordered, stream_).value();
    stream_.Enqueue([&] { Touch(ordered, 0); }).value();
    stream_.Synchronize().value();
  };
  EXPECT_DEATH(use_in_later_work(), "use-after-poison");
  FreeIdle(ordered).value();
}

TEST_F(AddressSanitizerDeathTest, AllowsWorkQueuedBeforeAFreeOrAReuse) {
  std::promise<void> go;
  stream_.Enqueue([gate = go.get_future().share()] { gate.wait(); }).value();
  int touched = 0;
  for (const std::size_t bytes : {1000, 10, 500}) {
    void* block = *pool_.AllocateAsync(bytes, stream_);
    stream_
        .Enqueue([=, &touched] {
          for (std::size_t i = 0; i < bytes; ++i, ++touched) Touch(block, i);
        })
        .value();
    FreeAsync(block, stream_).value();
  }
  go.set_value();
  stream_.Synchronize().value();
  EXPECT_EQ(touched, 1510);
}

}  // namespace
}  // namespace usmm
