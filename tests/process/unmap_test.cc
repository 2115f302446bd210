// The CPU in a process that has as many mappings as it may. This program stands in for mmap and
// munmap, which then refuse to split one, so that the machine's own limit does not matter.

#include <dlfcn.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <optional>

#include "usmm/usmm.h"

namespace {

constinit thread_local bool t_at_limit = false;
constinit thread_local void* t_last_mapped = nullptr;

template <typename Function>
[[gnu::no_sanitize_thread, gnu::no_sanitize_address]] Function* Real(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

// A sanitizer may call these before it is ready for instrumented code.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
[[gnu::no_sanitize_thread, gnu::no_sanitize_address]] int munmap(void* address,
                                                                 std::size_t bytes) noexcept {
  if (t_at_limit) return errno = ENOMEM, -1;
  return Real<decltype(munmap)>("munmap")(address, bytes);
}

[[gnu::no_sanitize_thread, gnu::no_sanitize_address]] void* mmap(void* address, std::size_t bytes,
                                                                 int protection, int flags,
                                                                 int file, off_t offset) noexcept {
  if (t_at_limit && (flags & MAP_FIXED) != 0) return errno = ENOMEM, MAP_FAILED;
  return t_last_mapped =
             Real<decltype(mmap)>("mmap")(address, bytes, protection, flags, file, offset);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace usmm {
namespace {

constexpr std::size_t kBytes = 4 << 20;

template <typename Body>
void AtTheLimit(const Body& body) {
  t_at_limit = true;
  body();
  t_at_limit = false;
}

enum class Page { kUnmapped, kEmpty, kResident };

Page PageAt(void* address) {
  const auto page = reinterpret_cast<std::uintptr_t>(address) / getpagesize() * getpagesize();
  unsigned char resident = 0;
  if (mincore(reinterpret_cast<void*>(page), 1, &resident) != 0) return Page::kUnmapped;
  return (resident & 1) != 0 ? Page::kResident : Page::kEmpty;
}

class MappingLimit : public testing::Test {
 protected:
  Pool NewPool(Strategy strategy, Backing backing, bool shareable = false) const {
    PoolOptions options;
    options.strategy = strategy;
    options.backing = backing;
    options.shareable = shareable;
    return *device_.CreatePool(Kind::kDevice, options);
  }
  static void* Touched(const Pool& pool) { return std::memset(*pool.Allocate(kBytes), 1, kBytes); }
  void UnmapSomething() const {
    const Pool pool = NewPool(Strategy::kDriver, Backing::kAuto);
    FreeIdle(*pool.Allocate(1)).value();
    pool.Trim().value();
  }

  const Device device_ = *Device::Open("cpu");
};

TEST_F(MappingLimit, MemoryThatCannotBeUnmappedIsCountedAndGoesAtTheNextTrim) {
  for (const Strategy strategy : {Strategy::kArena, Strategy::kDriver}) {
    for (const bool shareable : {false, true}) {
      SCOPED_TRACE(testing::Message() << ToString(strategy) << ", shareable: " << shareable);
      const Pool pool = NewPool(strategy, Backing::kSlabs, shareable);
      void* block = Touched(pool);
      AtTheLimit([&] {
        EXPECT_TRUE(FreeIdle(block));
        const Result<std::size_t> released = pool.Trim();
        EXPECT_TRUE(!released || *released == 0);
      });
      EXPECT_EQ(pool.stats().live_bytes, 0U);
      EXPECT_GE(pool.stats().reserved_bytes, kBytes);
      EXPECT_TRUE(pool.Trim());
      EXPECT_EQ(pool.stats().reserved_bytes, 0U);
      EXPECT_EQ(PageAt(block), Page::kUnmapped);
    }
  }
}

TEST_F(MappingLimit, PagesGoBackAtOnceAndTheirAddressesLater) {
  std::optional<Pool> pool = NewPool(Strategy::kArena, Backing::kPages);
  void* block = Touched(*pool);
  FreeIdle(block).value();
  AtTheLimit([&] {
    EXPECT_TRUE(pool->Trim());
    EXPECT_EQ(pool->stats().reserved_bytes, 0U);
    pool.reset();
    EXPECT_TRUE(device_.Synchronize());
  });
  EXPECT_EQ(PageAt(block), Page::kEmpty);
  UnmapSomething();
  EXPECT_EQ(PageAt(block), Page::kUnmapped);
}

TEST_F(MappingLimit, ARequestWhosePaddingCannotBeCutOffLeavesNothingMapped) {
  const Pool pool = NewPool(Strategy::kDriver, Backing::kAuto);
  AtTheLimit([&] { EXPECT_EQ(pool.Allocate(kBytes).code(), ErrorCode::kOutOfMemory); });
  void* attempt = t_last_mapped;
  EXPECT_EQ(pool.stats().reserved_bytes, 0U);
  UnmapSomething();
  EXPECT_EQ(PageAt(attempt), Page::kUnmapped);
}

TEST_F(MappingLimit, AnImportThatCannotBeUnmappedGoesLater) {
  const Buffer<char> block =
      *Buffer<char>::Create(NewPool(Strategy::kArena, Backing::kSlabs, true), 100);
  void* view = *Import(device_, *Export(block.data()));
  AtTheLimit([&] { EXPECT_TRUE(CloseImport(view)); });
  EXPECT_FALSE(QueryPointer(view));
  EXPECT_NE(PageAt(view), Page::kUnmapped);
  device_.Synchronize().value();
  EXPECT_EQ(PageAt(view), Page::kUnmapped);
}

}  // namespace
}  // namespace usmm
