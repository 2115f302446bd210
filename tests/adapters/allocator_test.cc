#include "usmm/allocator.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <future>
#include <map>
#include <memory>
#include <numeric>
#include <string>
#include <vector>

#include "usmm/usmm.h"

namespace usmm {
namespace {

template <typename T>
using Vector = std::vector<T, Allocator<T>>;

class StdAdapters : public testing::Test {
 protected:
  void TearDown() override { EXPECT_EQ(pool_.stats().live_bytes, 0); }

  const Device device_ = *Device::Open("cpu");
  const Pool pool_ = *device_.CreatePool(Kind::kHost);
  const Stream stream_ = *device_.CreateStream();
};

TEST_F(StdAdapters, DefaultAllocatorGivesSharedMemoryOfTheBestDevice) {
  const Vector<int> numbers(100, 7);
  EXPECT_EQ(QueryPointer(&numbers[50])->pool, DefaultDevice().pool(Kind::kShared));
  EXPECT_EQ(DefaultDevice(), *Device::Open());
}

TEST_F(StdAdapters, ServeNodeContainersAndOverAlignedTypes) {
  struct alignas(8192) Wide {
    int value;
  };
  std::map<int, Wide, std::less<>, Allocator<std::pair<const int, Wide>>> wide(pool_);
  MemoryResource resource(pool_, stream_);
  std::pmr::map<int, std::pmr::string> words(&resource);
  for (int i = 0; i < 50; ++i) {
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(&wide[i]) % alignof(Wide), 0);
    EXPECT_EQ(QueryPointer(words[i].assign(100, 'x').data())->pool, pool_);
  }
  EXPECT_EQ(pool_.stats().live_blocks, 150);
  EXPECT_EQ(*std::allocate_shared<int>(Allocator<int>(pool_), 5), 5);
}

TEST_F(StdAdapters, RefuseDeviceMemory) {
  EXPECT_THROW(Allocator<int>{device_.pool(Kind::kDevice)}, Exception);
  EXPECT_THROW(MemoryResource{device_.pool(Kind::kDevice)}, Exception);
}

TEST_F(StdAdapters, ThrowBadAllocWithTheReason) {
  const auto throws = [](ErrorCode code) {
    return testing::Throws<BadAlloc>(
        testing::Property(&BadAlloc::error, testing::Field(&Error::code, code)));
  };
  MemoryResource resource(pool_);
  volatile std::size_t bad_alignment = 24;
  EXPECT_THAT([&] { return Allocator<int>(pool_).allocate(SIZE_MAX / 4 + 2); },
              throws(ErrorCode::kInvalidSize));
  EXPECT_THAT([&] { return resource.allocate(8, bad_alignment); },
              throws(ErrorCode::kInvalidAlignment));
  pool_.SetMaxSize(4 << 20).value();
  EXPECT_THAT([&] { return resource.allocate(8 << 20); }, throws(ErrorCode::kOutOfMemory));
  EXPECT_THROW(Vector<char>(8 << 20, pool_), std::bad_alloc);
}

TEST_F(StdAdapters, FollowTheirHostsConventionForNoBytes) {
  const Allocator<int> allocator(pool_);
  allocator.deallocate(allocator.allocate(0), 0);
  EXPECT_EQ(pool_.stats().allocations, 0);
  MemoryResource resource(pool_);
  void* block = resource.allocate(0);
  EXPECT_TRUE(QueryPointer(block));
  resource.deallocate(block, 0);
}

TEST_F(StdAdapters, AreEqualOnlyWithTheSamePoolAndStream) {
  EXPECT_EQ(Allocator<int>(pool_), Allocator<char>(pool_));
  EXPECT_NE(Allocator<int>(pool_), Allocator<int>(pool_, stream_));
  EXPECT_NE(Allocator<int>(pool_), Allocator<int>(device_.pool(Kind::kHost)));
  EXPECT_TRUE(MemoryResource(pool_) == MemoryResource(pool_));
  EXPECT_FALSE(MemoryResource(pool_) == MemoryResource(pool_, stream_));
  EXPECT_FALSE(MemoryResource(pool_) == *std::pmr::new_delete_resource());

  Vector<int> a(10, 1, pool_);
  Vector<int> b(10, 2, device_.pool(Kind::kShared));
  a.swap(b);
  EXPECT_EQ(QueryPointer(b.data())->pool, b.get_allocator().pool());
}

TEST_F(StdAdapters, KeepADeadContainersMemoryWhileWorkStillReadsIt) {
  for (const Allocator<int>& allocator : {Allocator<int>(pool_), Allocator<int>(pool_, stream_)}) {
    std::promise<void> go;
    int sum = 0;
    {
      const Vector<int> ones(1000, 1, allocator);
      const auto read = [&, data = ones.data()] {
        go.get_future().wait();
        sum = std::accumulate(data, data + 1000, 0);
      };
      stream_.Enqueue(read).value();
    }
    const Vector<int> twos(1000, 2, allocator);
    go.set_value();
    stream_.Synchronize().value();
    EXPECT_EQ(sum, 1000);
  }
}

TEST(CudaDevice, ThrowsForADeviceThatIsNotThere) {
  for (const int ordinal : {-1, 200, 256}) EXPECT_THROW(CudaDevice(ordinal), Exception);
}

}  // namespace
}  // namespace usmm
