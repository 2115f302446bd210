// The C library's malloc, or the one that plan.py preloads in its place; and no allocator at all.
#include <dlfcn.h>
#include <gnu/libc-version.h>

#include <cstddef>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <new>
#include <string>

#include "benchmarks/harness/player.h"

namespace usmm::bench {
namespace {

struct Malloc {
  explicit Malloc(const Setup& /*setup*/) {}

  static void* Allocate(std::size_t bytes, std::size_t /*stream*/) {
    void* block = std::malloc(bytes);
    if (block == nullptr) throw std::bad_alloc();
    return block;
  }
  static void Free(void* block, std::size_t /*bytes*/, std::size_t /*stream*/) { std::free(block); }
};

// Shows what the harness itself adds to every figure.
struct Nothing {
  explicit Nothing(const Setup& /*setup*/) {}

  static void* Allocate(std::size_t /*bytes*/, std::size_t /*stream*/) {
    thread_local char block;
    return &block;
  }
  static void Free(void* block, std::size_t /*bytes*/, std::size_t /*stream*/) {
    asm volatile("" : : "r"(block));  // Keeps the load that a real free needs.
  }
};

}  // namespace

std::unique_ptr<Player> MakePlayer(const Setup& setup) {
  if (setup.job.allocator == "harness") return std::make_unique<PlayerOf<Nothing>>(setup);
  return std::make_unique<PlayerOf<Malloc>>(setup);
}

// Names the library that really serves malloc, since the loader only warns of a failed preload.
std::string DescribeWorker(const std::string& /*device*/) {
  Dl_info library{};
  dladdr(dlsym(RTLD_DEFAULT, "malloc"), &library);
  const std::string name = std::filesystem::weakly_canonical(library.dli_fname).filename();
  return name.starts_with("libc.") ? std::string("glibc ") + gnu_get_libc_version() : name;
}

}  // namespace usmm::bench
