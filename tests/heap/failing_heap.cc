#include "tests/heap/failing_heap.h"

#include <execinfo.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdlib>
#include <new>
#include <utility>

#include "tests/sim/sim.h"

namespace usmm::heap {
namespace {

constinit thread_local FailingHeap* t_innermost = nullptr;
constinit std::atomic<bool> g_down_for_all = false;
constinit std::atomic<std::uint64_t> g_failures = 0;

constinit thread_local std::array<void*, 40> t_frames = {};
constinit thread_local int t_depth = 0;

void* Allocate(std::size_t bytes, std::align_val_t alignment) noexcept {
  if (FailingHeap::Refuses()) return nullptr;
  const std::size_t unit = std::max(static_cast<std::size_t>(alignment), alignof(std::max_align_t));
  void* memory = nullptr;
  return posix_memalign(&memory, unit, std::max<std::size_t>(bytes, 1)) == 0 ? memory : nullptr;
}

void* AllocateOrThrow(std::size_t bytes, std::align_val_t alignment) {
  if (void* memory = Allocate(bytes, alignment)) return memory;
  throw std::bad_alloc();
}

}  // namespace

FailingHeap::FailingHeap(Countdown& countdown)
    : countdown_(countdown), outer_(std::exchange(t_innermost, this)) {}

FailingHeap::~FailingHeap() {
  t_innermost = outer_;
  if (failed_ && countdown_.outage == Outage::kAllThreads) g_down_for_all = false;
}

bool FailingHeap::Refuses() {
  FailingHeap* heap = t_innermost;
  if (heap == nullptr) return g_down_for_all && !sim::InsideDriver();
  Countdown& countdown = heap->countdown_;
  if (heap->failed_) return countdown.outage != Outage::kOnce && !sim::InsideDriver();
  if (countdown.left == 0 || sim::InsideDriver()) return false;
  if (--countdown.left > 0) return false;
  heap->failed_ = true;
  ++g_failures;
  if (countdown.outage == Outage::kAllThreads) g_down_for_all = true;
  t_depth = backtrace(t_frames.data(), t_frames.size());
  return true;
}

std::uint64_t Failures() { return g_failures; }

void PrintLastFailure() { backtrace_symbols_fd(t_frames.data(), t_depth, STDERR_FILENO); }

}  // namespace usmm::heap

// A sanitizer brings every form of its own, so none can be left to call another.
using std::align_val_t;
using std::nothrow_t;
using std::size_t;
using usmm::heap::Allocate;
using usmm::heap::AllocateOrThrow;

void* operator new(size_t bytes) { return AllocateOrThrow(bytes, {}); }
void* operator new[](size_t bytes) { return AllocateOrThrow(bytes, {}); }
void* operator new(size_t bytes, align_val_t unit) { return AllocateOrThrow(bytes, unit); }
void* operator new[](size_t bytes, align_val_t unit) { return AllocateOrThrow(bytes, unit); }
void* operator new(size_t bytes, const nothrow_t&) noexcept { return Allocate(bytes, {}); }
void* operator new[](size_t bytes, const nothrow_t&) noexcept { return Allocate(bytes, {}); }
void* operator new(size_t bytes, align_val_t unit, const nothrow_t&) noexcept {
  return Allocate(bytes, unit);
}
void* operator new[](size_t bytes, align_val_t unit, const nothrow_t&) noexcept {
  return Allocate(bytes, unit);
}

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete[](void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }
void operator delete[](void* memory, size_t) noexcept { std::free(memory); }
void operator delete(void* memory, align_val_t) noexcept { std::free(memory); }
void operator delete[](void* memory, align_val_t) noexcept { std::free(memory); }
void operator delete(void* memory, size_t, align_val_t) noexcept { std::free(memory); }
void operator delete[](void* memory, size_t, align_val_t) noexcept { std::free(memory); }
void operator delete(void* memory, const nothrow_t&) noexcept { std::free(memory); }
void operator delete[](void* memory, const nothrow_t&) noexcept { std::free(memory); }
void operator delete(void* memory, align_val_t, const nothrow_t&) noexcept { std::free(memory); }
void operator delete[](void* memory, align_val_t, const nothrow_t&) noexcept { std::free(memory); }
