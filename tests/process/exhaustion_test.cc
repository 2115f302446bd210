// A process that the system gives no more heap, or no more threads.

#include <dlfcn.h>
#include <gtest/gtest.h>
#include <pthread.h>

#include <cerrno>
#include <cstddef>
#include <new>
#include <thread>

#include "tests/sim/sim.h"
#include "usmm/usmm.h"

namespace {

constinit thread_local bool t_no_calloc = false;
constinit thread_local bool t_no_threads = false;

}  // namespace

// glibc calls calloc to register the destructor of a thread_local, and aborts if it fails. No
// replacement of operator new can show that.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name, bugprone-reserved-identifier)
extern "C" void* __libc_calloc(std::size_t count, std::size_t size);

void* calloc(std::size_t count, std::size_t size) noexcept {
  return t_no_calloc ? nullptr : __libc_calloc(count, size);
}

int pthread_create(pthread_t* thread, const pthread_attr_t* attributes, void* (*start)(void*),
                   void* argument) noexcept {
  if (t_no_threads && !sim::InsideDriver()) return EAGAIN;
  auto* real = reinterpret_cast<decltype(pthread_create)*>(dlsym(RTLD_NEXT, "pthread_create"));
  return real(thread, attributes, start, argument);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name, bugprone-reserved-identifier)

namespace usmm {
namespace {

TEST(NoHeap, AThreadsFirstTagDoesNotAbort) {
  std::thread([] {
    t_no_calloc = true;
    EXPECT_NO_THROW(PushTag("first"));
    PopTag();
    t_no_calloc = false;
  }).join();
}

TEST(NoHeap, AThreadsFirstFreeInsideWorkSucceeds) {
  const Device device = *Device::Open("cpu");
  const Stream stream = *device.CreateStream();
  void* block = *device.pool(Kind::kHost).Allocate(100);
  const auto work = [&] {
    t_no_calloc = true;
    EXPECT_TRUE(Free(block));
    t_no_calloc = false;
  };
  stream.Enqueue(work).value();
  stream.Synchronize().value();
  EXPECT_EQ(device.pool(Kind::kHost).stats().live_bytes, 0);
}

TEST(NoThreads, SlabsStillGoBack) {
  const Device device = *Device::Open();
  PoolOptions options;
  options.backing = Backing::kSlabs;
  const Pool pool = *device.CreatePool(Kind::kDevice, options);
  FreeIdle(*pool.Allocate(8 << 20)).value();
  t_no_threads = true;
  EXPECT_EQ(pool.Trim().error().message, "");
  t_no_threads = false;
  EXPECT_EQ(pool.stats().reserved_bytes, 0);
}

}  // namespace
}  // namespace usmm
