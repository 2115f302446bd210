#include "tools/replay/verifier.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstring>
#include <future>

namespace usmm::replay {
namespace {

using ::testing::HasSubstr;

// The tests play the allocator, and hand out parts of one CPU block rightly or wrongly.
class VerifierTest : public ::testing::Test {
 protected:
  static constexpr std::size_t kBytes = 4 << 20;

  Result<void> Mark(std::size_t offset, std::size_t bytes, std::uint32_t line) {
    return verifier_.Mark(memory_.data() + offset, bytes, 1, stream_, line);
  }
  Result<void> ReadBack(std::size_t offset, std::uint32_t line) {
    return verifier_.ReadBack(memory_.data() + offset, line);
  }
  void TearDown() override { device_.Synchronize().value(); }

  const Device device_ = Device::Open("cpu").value();
  const Stream stream_ = device_.CreateStream().value();
  Buffer<char> memory_ = Buffer<char>::Create(device_.pool(Kind::kDevice), kBytes).value();
  Verifier verifier_ = Verifier::Create(device_).value();
};

TEST_F(VerifierTest, AcceptsNeighboursOfEverySmallSizeAndReuse) {
  for (int round = 0; round < 200; ++round) {
    for (std::size_t n = 1; n < 40; ++n) ASSERT_TRUE(Mark(n * (n - 1) / 2, n, 1));
    for (std::size_t n = 1; n < 40; ++n) ASSERT_TRUE(ReadBack(n * (n - 1) / 2, 2));
  }
  EXPECT_TRUE(verifier_.Drain());
}

TEST_F(VerifierTest, FindsAnyOverlap) {
  ASSERT_TRUE(Mark(1000, 1000, 7));
  for (const auto& [offset, bytes] :
       {std::pair{1000, 1}, {1500, 10}, {1, 1000}, {1999, 9}, {0, 5000}}) {
    EXPECT_THAT(Mark(offset, bytes, 8).error().message,
                HasSubstr("overlaps the live block of line 7"));
  }
}

TEST_F(VerifierTest, FindsAMisalignedBlock) {
  EXPECT_THAT(verifier_.Mark(memory_.data() + 8, 8, 64, stream_, 3).error().message,
              HasSubstr("not aligned to 64"));
}

TEST_F(VerifierTest, FindsAChangeAtEitherEndOrAcrossTheMiddle) {
  for (const auto& [offset, bytes] :
       {std::pair<std::size_t, std::size_t>{0, 2}, {kBytes - 2, 2}, {8, kBytes - 16}}) {
    verifier_ = Verifier::Create(device_).value();
    ASSERT_TRUE(Mark(0, kBytes, 4));
    ASSERT_TRUE(verifier_.Drain());
    std::memset(memory_.data() + offset, 0, bytes);
    ASSERT_TRUE(ReadBack(0, 9));
    EXPECT_THAT(verifier_.Drain().error().message,
                HasSubstr("line 9: the block of line 4 was overwritten"));
  }
}

TEST_F(VerifierTest, FindsReuseAheadOfAStalledStream) {
  ASSERT_TRUE(Mark(0, 64, 1));
  ASSERT_TRUE(verifier_.Drain());
  std::promise<void> release;
  stream_.Enqueue([go = release.get_future().share()] { go.wait(); }).value();
  ASSERT_TRUE(ReadBack(0, 2));

  const Stream other = device_.CreateStream().value();
  ASSERT_TRUE(verifier_.Mark(memory_.data(), 64, 1, other, 3));
  other.Synchronize().value();
  release.set_value();
  EXPECT_EQ(verifier_.Drain().code(), ErrorCode::kCorruption);
}

}  // namespace
}  // namespace usmm::replay
