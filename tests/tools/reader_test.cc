#include "tools/trace/reader.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <sstream>
#include <string>

namespace usmm::trace {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

const std::string kHeader = "op,id,bytes,stream\n";
const std::string kRecorded = "op,id,bytes,stream,tag,note\nstart,,,,,version 1\n";

Result<Trace> ParseText(const std::string& text) {
  std::istringstream input(text);
  return Parse(input);
}

// Such as "+1024@0 -1024@1 cut", or the error.
std::string Summary(const std::string& text) {
  const Result<Trace> trace = ParseText(text);
  if (!trace) return trace.error().message;
  std::string summary;
  for (const Event& event : trace->events) {
    summary += (event.op == Op::kAlloc ? "+" : "-") +
               std::to_string(trace->blocks[event.block].bytes) +
               (event.stream == kNoStream ? "" : "@" + std::to_string(event.stream)) + " ";
  }
  return summary + (trace->cut_short ? "cut" : "whole");
}

TEST(TraceReader, PairsFreesAndFindsThePeak) {
  const Trace trace = ParseText(kHeader +
                                "alloc,7,100,5\nalloc,9,50,8\nfree,7,100,8\n"
                                "alloc,7,20,\nfree,9,,5\n")
                          .value();
  EXPECT_EQ(trace.peak_live_bytes, 150);
  EXPECT_EQ(trace.peak_event, 1);
  EXPECT_EQ(trace.stream_count, 2);
  ASSERT_EQ(trace.blocks.size(), 3);
  EXPECT_EQ(trace.blocks[0].free_event, 2);
  EXPECT_EQ(trace.blocks[2].free_event, kNeverFreed);
  EXPECT_EQ(trace.events[3].stream, kNoStream);
  EXPECT_EQ(trace.events[4].line, 6);
}

TEST(TraceReader, ReadsOptionalColumnsByName) {
  const Trace trace =
      ParseText(
          "reserved,tag,stream,bytes,extra,id,op,alignment,kind,time,address,pool,note\n"
          "4096,\"'=a,\"\"b\"\"\",0,10,x,1,alloc,64,Host,5,0x1000,0,\n"
          ",big,0,99,x,,refused,,,6,,,too large\n"
          "8192,,0,20,x,2,alloc,,,7.5,0x9000,1,\n")
          .value();
  ASSERT_EQ(trace.blocks.size(), 2);
  EXPECT_EQ(trace.blocks[0].kind, Kind::kHost);
  EXPECT_EQ(trace.blocks[0].alignment, 64);
  EXPECT_EQ(trace.tags[trace.blocks[0].tag], "=a,\"b\"");
  EXPECT_THAT(trace.nanoseconds, ElementsAre(5, 7.5));
  EXPECT_THAT(trace.layout.addresses, ElementsAre(0x1000, 0x9000));
  EXPECT_THAT(trace.layout.reserved_bytes, ElementsAre(4096, 4096 + 8192));
  ASSERT_EQ(trace.refusals.size(), 1);
  EXPECT_EQ(trace.refusals[0].reason, "too large");
  EXPECT_EQ(trace.refusals[0].next_event, 1);
}

TEST(TraceReader, StopsCountingAPoolThatIsLeftEmpty) {
  const Trace trace = ParseText(
                          "op,id,bytes,stream,pool,address,reserved\n"
                          "alloc,0,8,0,0,64,100\nfree,0,8,0,0,64,100\nalloc,1,8,0,1,64,30\n")
                          .value();
  EXPECT_THAT(trace.layout.reserved_bytes, ElementsAre(100, 100, 30));
}

TEST(TraceReader, ReadsFilesAsPeopleSaveThem) {
  std::string utf16 = "\xff\xfe";
  for (const char c : kHeader + "alloc,1,1024,0\r\nfree,1,1024,0\r\n") utf16 += {c, '\0'};
  for (const std::string& text : std::initializer_list<std::string>{
           "\xef\xbb\xbfop,id,bytes,stream\r\nalloc,1,1024,0\r\nfree,1,1024,0\r\n",
           "op,id,bytes,stream\ralloc,1,1024,0\rfree,1,1024,0",
           "sep=;\nOP;Id;Bytes;Stream;\nAlloc;1,0;1.024;0;\n;;;;\nFREE;1;1,024E+03;0;\n",
           "op\tid\tbytes\tstream\nalloc\t1\t1\u00a0024\t0\n  \nfree\t1\t\t0\n",
           // NOLINTNEXTLINE(bugprone-suspicious-missing-comma): one file on two lines.
           "My \"run\", Monday\n\n\"op\", \"id\", bytes, stream\n alloc , 1, \"1,024\", 0\n"
           "# a remark\nfree,1.0,1KiB,0\n",
           utf16}) {
    EXPECT_EQ(Summary(text), "+1024@0 -1024@0 whole") << text;
  }
}

TEST(TraceReader, NamesTheLineAndTheCause) {
  for (const auto& [text, message] : std::initializer_list<std::pair<std::string, const char*>>{
           {"", "line 1: the file is empty"},
           {"hello\n", "line 1: no header found"},
           {"alloc,1,8,0\n" + kHeader, "line 1: no header above"},
           {"op,id,size,stream\nalloc,1,8,0\n", "line 1: the header has no column \"bytes\""},
           {"op,id,bytes,stream,id\n", "more than one column \"id\""},
           {kHeader + "grow,1,8,0\n", "line 2: op \"grow\" is not alloc or free"},
           {kHeader + "#REF!,1,8,0\n", "line 2: op \"#REF!\""},
           {kHeader + "alloc,1,NaN,0", "line 2: bytes \"NaN\" is not a number"},
           {kHeader + "\r\n\r\nalloc,1,-8,0\n", "line 4: bytes \"-8\" is negative"},
           {kHeader + "alloc,1,1.5,0\n", "is not a whole number"},
           {kHeader + "alloc,1,1.000,0\n", "a decimal or a thousands mark"},
           {kHeader + "alloc,1,18446744073709551616,0\n", "does not fit in 64 bits"},
           {kHeader + "alloc,1,,0\n", "line 2: bytes is empty"},
           {kHeader + "alloc,1,1,024,0\n", "line 2: the row has 5 cells"},
           {kHeader + "alloc,1,8\nalloc,2,8,0\n", "line 2: the row ends before stream"},
           {kHeader + "alloc,1,8,0\nalloc,1,8,0\n", "line 3: id \"1\" is still live from line 2"},
           {kHeader + "free,1,8,0\n", "line 2: id \"1\" is not live"},
           {kHeader + "alloc,1,8,0\nfree,1,9,0\n", "differs from the 8 allocated on line 2"},
           {kHeader + "alloc,1,\"8,0\nalloc,2,8,0\n", "line 2: a quote is never closed"},
           {kHeader + "alloc,1,8\",0\n", "line 2: a quote is out of place"},
           {kHeader + "\"" + std::string(2 << 20, 'x'), "line 2: the row is longer than 1 MiB"},
           {kRecorded + "alloc,1,8,0,\"a\nb\",\nfree,2,8,0,,\n", "line 5: id \"2\""},
           {"op,id,bytes,stream,note\nstart,,,,version 2\n",
            "line 2: the trace has format version 2"},
       }) {
    EXPECT_THAT(Summary(text), HasSubstr(message));
  }
  EXPECT_EQ(Read("no such file.csv").code(), ErrorCode::kIo);
  EXPECT_EQ(Read(".").code(), ErrorCode::kIo);
}

TEST(TraceReader, KeepsTheWholeRowsOfARecordingCutAnywhere) {
  const std::string first = kRecorded + "alloc,1,8,0,,\n";
  const std::string rest = "alloc,2,1024,12,\"a\nb\",";
  for (std::size_t size = 0; size <= rest.size(); ++size) {
    EXPECT_EQ(Summary(first + rest.substr(0, size)), "+8@0 cut") << size;
    EXPECT_EQ(Summary(first + rest.substr(0, size) + std::string(1 << 17, '\0')), "+8@0 cut");
  }
  EXPECT_EQ(Summary(first + "end,,,,,\n"), "+8@0 whole");
}

TEST(TraceReader, SeesACutInAPlainTrace) {
  const std::string first = kHeader + "alloc,1,8,0\n";
  for (const char* rest : {"al", "free,", "alloc,2,10", "alloc,2,1024,"}) {
    EXPECT_EQ(Summary(first + rest), "+8@0 cut") << rest;
  }
}

}  // namespace
}  // namespace usmm::trace
