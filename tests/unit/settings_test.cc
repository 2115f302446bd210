#include "lib/base/settings.h"

#include <gtest/gtest.h>

#include <array>
#include <string>
#include <utility>

#include "lib/base/range.h"
#include "usmm/text.h"

namespace usmm::internal {
namespace {

Result<Settings> Parse(const char* entry) {
  const std::array<const char*, 3> environment = {"HOME=/", entry, nullptr};
  return ParseSettings(environment.data());
}

TEST(Sizes, ReadAsPeopleTypeThem) {
  for (const char* text : {"1610612736", "1.5g", "1.5GiB", " 1.5 GB ", "1536m", "1610612736b"}) {
    EXPECT_EQ(*ParseSize(text), 1536 * kMiB) << text;
  }
  EXPECT_EQ(*ParseSize(".5k"), 512U);
  EXPECT_EQ(*ParseSize("18446744073709551615"), SIZE_MAX);
  for (const char* text : {"", "-1", "abc", "1x", "1e9", "1,024", "1.024", "1.2.3g", ".", "g",
                           "0x10", "18446744073709551616", "16777216t"}) {
    EXPECT_EQ(ParseSize(text).code(), ErrorCode::kInvalidArgument) << text;
  }
}

TEST(Sizes, PrintWithAUnit) {
  EXPECT_EQ(FormatSize(0), "0 B");
  EXPECT_EQ(FormatSize(1000), "1000 B");
  EXPECT_EQ(FormatSize(232'448), "227 KiB");
  EXPECT_EQ(FormatSize(1536 * kMiB), "1.5 GiB");
  EXPECT_EQ(FormatSize(SIZE_MAX), "16 EiB");
}

TEST(Settings, TakeTheirDocumentedValues) {
  EXPECT_EQ(Parse("USMM_MAX_LOCAL_MEM_SIZE=64k")->max_local_mem_size, 64 * kKiB);
  EXPECT_EQ(Parse("USMM_STRATEGY=Driver")->strategy, Strategy::kDriver);
  EXPECT_EQ(Parse("USMM_TRACE=a=b.csv")->trace, "a=b.csv");
  EXPECT_TRUE(Parse("USMM_GUARD=true")->guard);
  EXPECT_EQ(*Parse("USMM_MAX_ALLOC_SIZE="), Settings());
}

TEST(Settings, AMistakeNamesTheVariableAndItsValue) {
  for (const char* entry :
       {"USMM_MAX_ALLOC_SIZE=-1", "USMM_MAX_ALLOC_SIZE=0", "USMM_MAX_SIZE=99999999999999999999",
        "USMM_MAX_LOCAL_MEM_SIZE=abc", "USMM_STRATEGY=fast", "USMM_GUARD=2", "USMM_MAX_SIZ=1g"}) {
    const Result<Settings> settings = Parse(entry);
    EXPECT_EQ(settings.code(), ErrorCode::kInvalidSetting) << entry;
    EXPECT_TRUE(settings.error().message.starts_with(entry)) << settings.error().message;
  }
}

TEST(Settings, TakeFlagsAsPeopleTypeThem) {
  EXPECT_TRUE(Parse("USMM_GUARD=ON")->guard);
  EXPECT_TRUE(Parse("USMM_GUARD=1\r")->guard);
  EXPECT_FALSE(Parse("USMM_GUARD= off")->guard);
  EXPECT_EQ(*Parse("USMM_MAX_SIZE= "), Settings());
}

TEST(Settings, IgnoreWhatModulesAndBuildsSet) {
  for (const std::string name : {"USMM",
                                 "USMM_",
                                 "USMM_ROOT",
                                 "USMM_DIR",
                                 "usmm_DIR",
                                 "USMM_HOME",
                                 "USMM_VERSION",
                                 "USMM_RELEASE",
                                 "USMM_INCLUDE_DIR",
                                 "USMM_LIB",
                                 "USMM_LIBS",
                                 "USMM_PATH",
                                 "USMM_PREFIX",
                                 "USMM_INC",
                                 "USMM_CFLAGS",
                                 "USMM_BASE",
                                 "USMM_CUDA",
                                 "USMM_HIP",
                                 "USMM_SHARED",
                                 "USMM_PEERS",
                                 "USMM_BUILD_TYPE",
                                 "USMM_SERVICE_HOST",
                                 "USMM_DEVICE_PLUGIN_SERVICE_HOST",
                                 "USMM_MEMCHECK",
                                 "USMM_TRACE_DIR",
                                 "USMMROOT"}) {
    const Result<Settings> settings = Parse((name + "=/opt/usmm").c_str());
    EXPECT_TRUE(settings && *settings == Settings()) << settings.error().message;
  }
}

TEST(Settings, ANearMissSuggestsTheRightName) {
  const std::pair<std::string, std::string> slips[] = {
      {"USMM_MAX_SIZ", "USMM_MAX_SIZE"},
      {"USMM_MAXSIZE", "USMM_MAX_SIZE"},
      {"USMMMAX_SIZE", "USMM_MAX_SIZE"},
      {"usmm_max_size", "USMM_MAX_SIZE"},
      {"USMM_SIZE_MAX", "USMM_MAX_SIZE"},
      {"USMM_MAX_POOL_SIZE", "USMM_MAX_SIZE"},
      {"USMM_MAXIMUM_SIZE", "USMM_MAX_SIZE"},
      {"USMM_MAX_MEMORY", "USMM_MAX_SIZE"},
      {"USMM_MEMORY_LIMIT", "USMM_MAX_SIZE"},
      {"USMM_MAX_SIZE_IN_MB", "USMM_MAX_SIZE"},
      {"USMM_MAX_ALLOCATION_SIZE", "USMM_MAX_ALLOC_SIZE"},
      {"USMM_MAX_LOCAL_MEMORY", "USMM_MAX_LOCAL_MEM_SIZE"},
      {"USMM_OVERSUBSCRIPTION", "USMM_OVERSUBSCRIBE"},
      {"USMM_LEAK_CHECK", "USMM_LEAKS"},
      {"USMM_TRACING", "USMM_TRACE"},
      {"USMM_GAURD", "USMM_GUARD"},
      {"USMM_LEAK", "USMM_LEAKS"},
      {"USMM_STRATEGIE", "USMM_STRATEGY"},
      {"USMM_SHARABLE", "USMM_SHAREABLE"},
      {"USMM_TRACE_FILE", "USMM_TRACE"},
      {"USMM_MAX_ALLOC", "USMM_MAX_ALLOC_SIZE"},
      {"USMM_LOCAL_MEM_SIZE", "USMM_MAX_LOCAL_MEM_SIZE"},
      {"USMM_MAX_LOCAL_MEMORY_SIZE", "USMM_MAX_LOCAL_MEM_SIZE"},
      {"USMM_THRESHOLD", "USMM_RELEASE_THRESHOLD"}};
  for (const auto& [slip, meant] : slips) {
    const Result<Settings> settings = Parse((slip + "=1").c_str());
    EXPECT_EQ(settings.code(), ErrorCode::kInvalidSetting) << slip;
    EXPECT_TRUE(settings.error().message.ends_with("did you mean " + meant + "?"))
        << settings.error().message;
  }
}

}  // namespace
}  // namespace usmm::internal
