#include "lib/base/settings.h"

#include <gtest/gtest.h>

#include <array>
#include <string>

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

}  // namespace
}  // namespace usmm::internal
