// This program does not link usmm: only its plug-ins bring the library in.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <cstddef>
#include <cstdlib>

namespace {

constexpr std::size_t kMiB = std::size_t{1} << 20;

struct Plugin {
  explicit Plugin(const char* path) : library(dlopen(path, RTLD_NOW | RTLD_LOCAL)) {}

  template <typename Function>
  Function* Find(const char* name) const {
    return reinterpret_cast<Function*>(dlsym(library, name));
  }
  void* Allocate(std::size_t bytes) const {
    return Find<void*(std::size_t)>("PluginAllocate")(bytes);
  }
  std::size_t Free(void* block) const { return Find<std::size_t(void*)>("PluginFree")(block); }

  void* library;
};

TEST(Plugins, ShareOneRegistryAndOneBudget) {
  setenv("USMM_MAX_SIZE", "64MiB", 1);
  const Plugin first(FIRST_PLUGIN);
  const Plugin second(SECOND_PLUGIN);
  ASSERT_TRUE(first.library && second.library) << dlerror();

  void* block = first.Allocate(40 * kMiB);
  ASSERT_NE(block, nullptr);
  EXPECT_EQ(second.Allocate(40 * kMiB), nullptr);
  dlclose(first.library);
  EXPECT_EQ(second.Free(block), 40 * kMiB);
  EXPECT_EQ(second.Free(second.Allocate(40 * kMiB)), 40 * kMiB);
}

}  // namespace
