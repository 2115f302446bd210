// The hook's table of blocks, by itself.
#include "python/src/block_map.h"

#include <gtest/gtest.h>

#include <map>
#include <optional>
#include <random>

namespace usmm {
namespace {

TEST(BlockMap, AgreesWithAStandardMap) {
  python::BlockMap<int> map;
  std::map<const void*, int> expected;
  std::mt19937 random(1);
  for (int step = 0; step < 100'000; ++step) {
    const void* block = reinterpret_cast<const void*>((random() % 4000 + 1) * 512);
    if (random() % 2 == 0) {
      map.Set(block, expected[block] = step);
    } else {
      const auto entry = expected.extract(block);
      ASSERT_EQ(map.Take(block), entry ? std::optional(entry.mapped()) : std::nullopt);
    }
    ASSERT_EQ(map.empty(), expected.empty());
  }
}

}  // namespace
}  // namespace usmm
